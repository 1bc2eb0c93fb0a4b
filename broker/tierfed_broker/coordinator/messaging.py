"""The coordinator's conversation with each device: reading what it sends, and telling it what it has missed."""

from collections.abc import Callable

from msgspec.structs import replace

from tierfed.card import MAIN
from tierfed.errors import ProtocolError
from tierfed.protocol import messages
from tierfed.protocol.events import Packet
from tierfed.protocol.messages import (
    Chunk,
    Decline,
    Done,
    Drift,
    Hello,
    Message,
    Note,
    Offline,
    Ping,
    Pong,
    Pull,
    Report,
    Result,
    Verdict,
)
from tierfed.protocol.transfer import serve
from tierfed.util.joined import Joined
from tierfed_broker.methods.assembly import Setup
from tierfed_broker.models.distribution import AvailableModels, ModelDistributor
from tierfed_broker.models.static_blobs import StaticBlobs
from tierfed_broker.rounds.round import Round
from tierfed_broker.selection.eligibility import model_for
from tierfed_broker.selection.readiness import why_unready
from tierfed_broker.state.device_registry import DeviceRegistry


class Messaging:
    """Routes each device's messages to the open round, the registry or the distributor, and counts the bytes."""

    def __init__(
        self, setup: Setup, blobs: StaticBlobs, registry: DeviceRegistry, chunk: int, emit: Callable[[Packet], None]
    ) -> None:
        context = setup.context
        self.now = 0.0
        self.distributor = ModelDistributor(context.model, context.job, registry.clock)
        self.hello = Hello(
            run=context.record.token,
            card=blobs.cards[MAIN].digest,
            size=blobs.cards[MAIN].size,
            chunk=chunk,
            every=context.job.round.report_every,
            slowdown=context.job.round.report_slowdown,
            masked=False,
            drift=context.record.drift_window,
        )
        for method in setup.methods:
            self.hello = method.greet(self.hello)
        self._job = context.job
        self._record = context.record
        self._methods = setup.methods
        self._figures = setup.figures
        self._blobs = blobs
        self._registry = registry
        self._emit = emit

    def send(self, device: str, message: Message) -> None:
        packet = Packet.of(device, message)
        self._record.bytes_down += len(packet.payload)
        self._registry.count_bytes(device, len(packet.payload), self.now)
        self._emit(packet)

    def greet(self, device: str) -> None:
        """Send `hello`, which names the card for this device."""
        card = self._blobs.cards[model_for(device, self._methods)]
        self.send(device, replace(self.hello, card=card.digest, size=card.size))

    def send_verdict(self, device: str, task: str, reason: str = "its round has closed") -> None:
        """Tell a device whether that task's result is part of the saved state, and if not, why."""
        is_used = self._registry.devices[device].last_used == task
        self.send(device, Verdict(task=task, used=is_used, reason=None if is_used else messages.brief(reason)))

    def offer(self, models: AvailableModels) -> None:
        """Take new models to hand out, and offer each device its own."""
        self.distributor.replace_models_on_offer(models)
        for name in self._registry.devices:
            self.offer_to(name)

    def offer_to(self, name: str) -> bool:
        """Offer a device the model that it lacks, and say whether there is one."""
        offer = self.distributor.offer(name, self._registry.devices[name], self.now)
        if offer:
            self.send(name, offer)
        return offer is not None

    def receive(self, packet: Packet, round: Round | None) -> Message | None:
        """Deal with a packet, and return its message. One that breaks the protocol is counted, and gives None."""
        self._record.bytes_up += len(packet.payload)
        if packet.kind == Report.KIND:
            self._record.traffic.reports += len(packet.payload)
        message = None
        try:
            parsed = messages.parse(messages.UP, packet.kind, packet.payload)
            self._route(packet.device, parsed, round)
            message = parsed
        except ProtocolError as error:
            self._registry.refuse(packet.device, error)
        if packet.kind != Offline.KIND:
            self._registry.seen(packet.device)
        self._registry.count_bytes(packet.device, len(packet.payload), self.now)
        return message

    def _route(self, name: str, message: Message, round: Round | None) -> None:
        match message:
            case Report():
                self._answer_report(name, message, round)
            case Ping():
                self.send(name, Pong(message.data))
                self.greet(name)
            case _ if name not in self._registry.devices and not self._pulls_its_card(name, message):
                raise ProtocolError("a device must report before anything else")
            case Note() | Chunk() | Pull() if round and round.converse(name, message, self.now):
                pass
            case Pull():
                self._serve(name, message, round)
            case Result() if round and round.holds(name, message.task):
                round.announce(name, message, self.now)
            case Result():
                self.send_verdict(name, message.task)
                was_called_off = self._registry.called_off.get(name) == message.task
                if not (was_called_off or self._registry.is_of_earlier_start(message.task)):
                    raise ProtocolError(f"a stale result, for task {message.task}")
            case Chunk() if round:
                round.receive(name, message, self.now)
            case Decline() if round and round.holds(name, message.task):
                round.fail(name, f"declined: {message.reason}")
            case Decline() if message.task in self.distributor.blobs:
                self.distributor.declined(name, message)
                self._registry.note_error(name, f"declined its model: {message.reason}")
            case Drift():
                self._figures.told_drift(name, message)
            case Offline():
                was_online = self._registry.devices[name].online
                self._registry.went_offline(name, self.now)
                self.distributor.forget(name)
                if not self._record.has_ended and (was_online or not self._registry.devices[name].wakes):
                    self.greet(name)  # A last will can come late, from a connection that has since been replaced.

    def _pulls_its_card(self, name: str, message: Message) -> bool:
        return isinstance(message, Pull) and message.blob == self._blobs.cards[model_for(name, self._methods)].digest

    def _answer_report(self, name: str, report: Report, round: Round | None) -> None:
        """Send whatever the report shows that the device has missed. This heals any lost message."""
        is_new = self._registry.is_new(name)
        model = model_for(name, self._methods)
        device = self._registry.reported(name, report, None if model == MAIN else model, self.now)
        self.distributor.reported(name, device)
        self._figures.reported(name)
        has_joined = report.run == self._record.token
        clock = self._registry.clock(self.now)
        # Until it has joined, it may not have read its data.
        device.unready = why_unready(device, self._job, clock) if has_joined else report.problem
        if is_new or not has_joined:
            self.greet(name)
        if has_joined and report.task and not (round and round.holds(name, report.task)):
            self.send_verdict(name, report.task)
        # In a short wake-up a task comes first, so such a device is offered its model when it is about to rest.
        if has_joined and not report.wakes and (self._record.has_ended or not report.period):
            self.offer_to(name)
        if has_joined and self._record.has_ended:
            self.send(name, Done(rounds=self._record.rounds))

    def _serve(self, name: str, pull: Pull, round: Round | None) -> None:
        contents: bytes | Joined
        if round and pull.blob in round.blobs:
            part = "weights"
            contents = round.blobs[pull.blob]
        elif pull.blob in self.distributor.blobs:
            part = "models"
            contents = self.distributor.blobs[pull.blob]
            self.distributor.pulled(name, self.now)
        else:
            part = "graphs"
            contents = self._blobs.blobs.get(pull.blob, b"")
        traffic = self._record.traffic
        for chunk in serve(contents, pull, self.hello.chunk):
            self.send(name, chunk)
            setattr(traffic, part, getattr(traffic, part) + len(chunk.data))
