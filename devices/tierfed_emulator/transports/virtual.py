"""The virtual transport: the gateway and its devices in one thread, on a clock that jumps from event to event."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

from tierfed.job.tables.emulation import FaultTable
from tierfed.protocol.events import Connected, Event, Packet, Tick
from tierfed.protocol.messages import Chunk, Offline, Task
from tierfed.util.time_of_day import DAY
from tierfed_agent.client.machine import Sleep
from tierfed_agent.tasks.meter import AT_THE_RESERVE, Meter
from tierfed_agent.tasks.worker import Finished, Work
from tierfed_broker.gateway.gateway import Gateway
from tierfed_emulator.clients.agent import EmulatedDevice
from tierfed_emulator.transports.clock import Clock
from tierfed_emulator.transports.fault_injector import Absence, FaultInjector
from tierfed_emulator.transports.worker_pool import WorkerPool, least_operations

GATEWAY = ""
"""The gateway's name among the alarms, which no device can have."""
WILL_AFTER = 45.0
"""An MQTT server gives up on a silent client after one and a half keepalives."""


@dataclass(frozen=True)
class _Shift:
    """Work under way."""

    began: float
    meter: Meter
    outcome: Callable[[], Finished]


class VirtualNetwork:
    def __init__(
        self,
        gateway: Gateway,
        devices: Sequence[EmulatedDevice],
        faults: Sequence[FaultTable] = (),
        pool: WorkerPool | None = None,
        watch: Callable[[EmulatedDevice], None] = lambda _: None,
    ) -> None:
        """`watch` sees a device whenever something happens to it."""
        self.clock = Clock(gateway.status.seconds)
        self._gateway = gateway
        self._workshop = pool or WorkerPool()
        self._watch = watch
        self._devices = {device.id: device for device in devices}
        self._alarms: defaultdict[str, float] = defaultdict(lambda: inf)
        self._shifts: dict[str, _Shift] = {}
        self._connections = dict.fromkeys(self._devices, 0)
        """Counts each device's connections and disconnections, so that it is odd while the device is connected."""
        self.clock.at(self.now, self._feed_gateway, Connected())
        self._mishaps = FaultInjector(self, devices, faults, gateway.status.rounds)
        for device in devices:
            state = device.hardware.state
            for until in {self.now, state.off_until, state.asleep_until, state.cut_until}:
                self.clock.at(until, self._connect, device)

    @property
    def now(self) -> float:
        return self.clock.now

    def run(self) -> None:
        coordinator = self._gateway.coordinator
        while not coordinator.ended:
            self.step()
        while self.clock.next_at < coordinator.handout.busy_until:
            for _ in range(1 + len(self._devices) // 8):  # Asking takes a pass over the fleet.
                if self.clock.next_at < inf:
                    self.step()

    def step(self) -> None:
        self.clock.step()

    def transmit(self, packet: Packet, up: bool) -> None:
        device = self._devices[packet.device]
        if not self._connections[device.id] % 2:
            return
        if device.entry.rate_spread and packet.kind == Task.KIND:
            device.wire.redraw(device.entry.rate_spread, self._gateway.status.rounds)
        arrives, airtime = device.wire.send(len(packet.payload), up, self.now)
        device.hardware.carried(airtime, training=up and packet.kind == Chunk.KIND)
        self.clock.at(arrives, self._deliver, device, packet, up, self._connections[device.id])
        if cap := device.entry.data_cap:
            state = device.hardware.state
            (day, time) = divmod(device.hardware.start + self.now, DAY)
            state.day, state.bytes_that_day = int(day), len(packet.payload) + state.bytes_that_day * (state.day == day)
            if state.bytes_that_day > 1e6 * cap:
                self.interrupt(device, "cut", DAY - time)

    def interrupt(self, device: EmulatedDevice, absence: Absence, seconds: float) -> None:
        device.hardware.advance(self.now)
        state = device.hardware.state
        name = device.id
        connected = self._connections[device.id] % 2
        if absence == "asleep":
            self._feed(device, Sleep(seconds))
        elif absence == "off":
            device.hardware.working = False
            self._shifts.pop(name, None)
            device.reboot()
        setattr(state, f"{absence}_until", max(getattr(state, f"{absence}_until"), self.now + seconds))
        self.clock.at(self.now + seconds, self._connect, device)
        if connected and self._connections[name] % 2:
            self._connections[name] += 1
            device.wire.drop()
            if absence != "asleep":
                self.clock.at(self.now + WILL_AFTER, self._will, name, self._connections[name])

    def changed(self, device: EmulatedDevice) -> None:
        """Its battery or surroundings were set by hand: the agent notices at once."""
        shift = self._shifts.get(device.id)
        charge = device.hardware.state.charge
        if shift and charge is not None and charge <= shift.meter.floor:
            shift.meter.stopped = AT_THE_RESERVE
        self._feed(device, Connected() if device.reachable(self.now) else Tick())

    def _connect(self, device: EmulatedDevice) -> None:
        device.hardware.advance(self.now)
        if device.reachable(self.now) and not self._connections[device.id] % 2 and self._mishaps.can_boot(device):
            self._connections[device.id] += 1
            self._feed(device, Connected())

    def _will(self, name: str, connection: int) -> None:
        if self._connections[name] == connection:
            self._feed_gateway(Packet.of(name, Offline()))

    def _deliver(self, device: EmulatedDevice, packet: Packet, up: bool, connection: int) -> None:
        """What is on its way is lost with its connection, but a device goes to sleep only once it has said so."""
        if self._connections[device.id] == connection or (up and self.now < device.hardware.state.asleep_until):
            if up:
                self._feed_gateway(packet)
            else:
                self._feed(device, packet)

    def _set_alarm(self, name: str, at: float) -> None:
        if at < self._alarms[name]:
            self._alarms[name] = max(at, self.now)
            self.clock.at(at, self._ring, name)

    def _ring(self, name: str) -> None:
        if self._alarms[name] == self.now:  # Or else an earlier alarm has replaced this one.
            self._alarms[name] = inf
            if name == GATEWAY:
                self._feed_gateway(Tick())
            else:
                self._feed(self._devices[name], Tick())

    def _feed_gateway(self, event: Event) -> None:
        for packet in self._gateway.handle(event, self.now):
            self.transmit(packet, up=False)
        self._mishaps.after_rounds(self._gateway.status.rounds)
        self._set_alarm(GATEWAY, self._gateway.coordinator.wake_at)

    def _feed(self, device: EmulatedDevice, event: Event | Finished | Sleep) -> None:
        device.hardware.advance(self.now)
        self._watch(device)
        state = device.hardware.state
        if self.now < state.off_until or (self.now < state.asleep_until and not isinstance(event, Finished)):
            return
        if state.charge == 0:
            self._mishaps.ran_flat(device)
            return
        for action in device.handle(event, self.now):
            match action:
                case Packet():
                    self.transmit(action, up=True)
                case Work():
                    self._begin(device, action)
        if (shift := self._shifts.get(device.id)) and shift.meter.stopped:
            self._end(device, shift)
        self._set_alarm(device.id, device.wake_at)

    def _begin(self, device: EmulatedDevice, work: Work) -> None:
        """Nothing can depend on the outcome before the work could have ended, so others' work starts meanwhile."""
        hardware = device.hardware
        state = device.hardware.state
        board = device.hardware.board
        soonest = min(
            least_operations(device.worker, work) * state.slowdown / board.speed, max(0, work.meter.ends - self.now) / 2
        )
        if state.charge is not None and board.active_watts:
            spare = (state.charge - work.meter.floor) * 3600 * board.battery_wh
            soonest = min(soonest, spare / (2 * board.active_watts * max(1, device.entry.cost)))
        outcome = self._workshop.start(device.worker, device.ahead(work))
        self._shifts[device.id] = shift = _Shift(self.now, work.meter, outcome)
        hardware.working = True
        self.clock.at(self.now + soonest, self._collect, device, shift)
        if not work.paused:
            self._mishaps.began_task(device, work.task, soonest)

    def _collect(self, device: EmulatedDevice, shift: _Shift) -> None:
        if self._shifts.get(device.id) is shift:
            self.clock.at(shift.began + shift.outcome().usage.seconds, self._end, device, shift)

    def _end(self, device: EmulatedDevice, shift: _Shift) -> None:
        if self._shifts.get(device.id) is shift:
            del self._shifts[device.id]
            device.hardware.advance(self.now)
            device.hardware.working = False
            finished = shift.outcome()
            self._feed(device, Finished(shift.meter.stopped, finished.usage) if shift.meter.stopped else finished)
