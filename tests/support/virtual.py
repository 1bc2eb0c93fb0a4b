"""A fleet on the virtual clock, with a hand on every packet."""

from tierfed.boards import BOARDS
from tierfed.protocol import messages
from tierfed.protocol.events import Tick
from tierfed_broker.coordinator.options import Options
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.models.evaluation import Evaluator
from tierfed_emulator import emulate
from tierfed_emulator.fleet import build_fleet
from tierfed_emulator.transports.virtual import VirtualNetwork


def run(project, out, *settings, workers=1, **options):
    bundle = project.bundle(*settings)
    return emulate(bundle.job, out, bundle=bundle, workers=workers, report=False, **options)


class Rig(VirtualNetwork):
    def __init__(
        self, project, folder, *settings, boards=BOARDS, devices=None, chunk=messages.MAX_CHUNK, patience=300, test=True
    ):
        self.bundle = bundle = project.bundle(*settings)
        members = devices or build_fleet(bundle.job, project.train, boards)
        start = members[0].hardware.start
        evaluate = Evaluator(bundle, project.test) if test else None
        options = Options(wait_for=len(members), timeout=patience, evaluate=evaluate, clock=lambda now: start + now)
        self.gateway = Gateway(bundle, folder, options, chunk=chunk)
        self.devices = {device.id: device for device in members}
        self.sent = []
        self.copies = lambda packet, up: [packet]
        super().__init__(self.gateway, members, bundle.job.fault)

    @property
    def status(self):
        return self.gateway.status

    @property
    def record(self):
        return self.gateway.record

    @property
    def state(self):
        return self.gateway.state

    def order(self, order):
        said, packets = self.gateway.execute(order, self.now)
        for packet in packets:
            self.transmit(packet, False)
        self._feed_gateway(Tick())
        return said

    def transmit(self, packet, up):
        self.sent.append((packet, up))
        for copy in self.copies(packet, up):
            super().transmit(copy, up)

    def run_until(self, condition):
        while not condition():
            assert not self.gateway.coordinator.ended, self.status.note
            self.step()

    def finish(self):
        self.run()
        self.gateway.close()
        return self.status

    def messages(self, kind, device=None):
        return [
            messages.parse(messages.UP if up else messages.DOWN, kind, packet.payload)
            for packet, up in self.sent
            if packet.kind == kind and device in (None, packet.device)
        ]
