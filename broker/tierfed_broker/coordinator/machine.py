"""The coordinator: a machine from (event, now) to actions. MQTT and the emulator drive the same one.

    wait for devices -> a round for each stage of the agenda -> keep a version -> hand out its models

A device's message can be refused, but can never stop the job.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from tierfed.card import MAIN, Card
from tierfed.errors import ProtocolError
from tierfed.job import Job
from tierfed.protocol import messages
from tierfed.protocol.events import Connected, Event, Packet
from tierfed.protocol.messages import (
    Chunk,
    Decline,
    Done,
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
from tierfed_broker.coordinator.commit import Ledger
from tierfed_broker.coordinator.options import Options
from tierfed_broker.coordinator.round_scheduler import Scheduler
from tierfed_broker.coordinator.static_blobs import StaticBlobs
from tierfed_broker.methods.announcing import with_protection
from tierfed_broker.methods.assembly import Rounds
from tierfed_broker.methods.dp.budget import Budget
from tierfed_broker.methods.hierarchy.as_child import Answer, ChildAgenda
from tierfed_broker.models.distribution import AvailableModels, ModelDistributor
from tierfed_broker.models.versions import add_version
from tierfed_broker.rounds.round import Round
from tierfed_broker.stages.forecast import forecast
from tierfed_broker.stages.plan import Agenda, PersonalAgenda
from tierfed_broker.state.device_registry import DeviceRegistry
from tierfed_broker.state.gateway_state import GatewayState
from tierfed_broker.status import OpenRound

FAILURES_TO_GIVE_UP = 5
CALLED_OFF = "the round closed without it"


@dataclass(frozen=True)
class Save:
    """Make the state durable before carrying out the actions that follow."""


@dataclass(frozen=True)
class Release:
    """Write each tier's promoted model, and the newest version if that is `new`."""

    new: bool


Action = Packet | Save | Release | Answer


class Coordinator:
    def __init__(
        self,
        job: Job,
        card: Card,
        graphs: Mapping[str, bytes],
        state: GatewayState,
        options: Options,
        chunk: int,
    ) -> None:
        self.state = state
        self._status = status = state.status
        self._options = options
        model = card.models[MAIN]
        self._fleet = DeviceRegistry(state, job, options.clock or float)
        self.child = ChildAgenda(job, model, bool(options.evaluate), state, status.parent) if status.parent else None
        self._agenda = self.child or (PersonalAgenda if job.is_personal else Agenda)(job, model, bool(options.evaluate))
        budget = Budget(status, job) if job.privacy.epsilon else None
        self._ledger = Ledger(state, self._agenda, card, options.evaluate, budget)
        self._scheduler = Scheduler(
            self._ledger, Rounds(self._ledger, graphs, self._send), self._fleet, options, chunk, self._send
        )
        self.handout = ModelDistributor(model, job, self._fleet.clock)
        self._library = StaticBlobs(card, graphs, job.is_personal)
        self.hello = Hello(
            run=status.token,
            card=self._library.cards[MAIN].digest,
            size=self._library.cards[MAIN].size,
            chunk=chunk,
            every=job.round.report_every,
            slowdown=job.round.report_slowdown,
        )
        self._started: float | None = None
        self._now = 0.0
        self._vacancies = 0
        self._actions: list[Action] = []
        status.starts += 1
        status.test = options.evaluate.path if options.evaluate else status.test
        reached = status.entry(status.reached or 0)
        has_other_metric = job.metric not in (None, status.metric)
        if reached and (has_other_metric or not job.target or (reached.merit(model.tiers[0].name) or 0) < job.target):
            status.reached = None  # The target has been raised or dropped.
        if self._agenda.scores_checkpoint and not (status.rounds or state.usable):
            self._ledger.make_models()
        self._agenda.plan(status)
        if status.phase != "done" or not self._agenda.rounds_are_over(status):
            status.phase = "waiting"
            status.note = "waiting for devices"
        if state.served or status.versions:
            self._actions += [Release(new=False), Save()]
        self._show_pause()

    @property
    def wake_at(self) -> float:
        return min(self._scheduler.look_at, self._round.alarms.first() if self._round else inf)

    @property
    def ended(self) -> bool:
        return self._status.phase in ("done", "failed")

    @property
    def _round(self) -> Round | None:
        return self._scheduler.round

    def handle(self, event: Event, now: float) -> list[Action]:
        self._now = now
        if self._started is None:
            self._started = now - self._status.seconds
        if not self.ended:
            self._status.seconds = now - self._started
        if isinstance(event, Packet):
            self._status.bytes_up += len(event.payload)
            self._status.traffic.reports += len(event.payload) if event.kind == Report.KIND else 0
            try:
                self._receive(event.device, messages.parse(messages.UP, event.kind, event.payload), now)
            except ProtocolError as error:
                self._fleet.refuse(event.device, error)
            self._fleet.carried(event.device, len(event.payload), now)
            if self._round:
                self._round.alarms.watch(event.device)
        elif isinstance(event, Connected):
            for name in self._fleet.devices:
                self._greet(name)
            if self._options.patience < inf and not self.ended:
                self._scheduler.nudge(now)  # Even a fleet that never reports must end.
        else:
            if self._round:
                self._round.tick(now)
            if now >= self._scheduler.look_at and (end := self._scheduler.look(now)):
                self._end(end.failure)
        if self._scheduler.charged:
            self._scheduler.charged = False
            self._actions.insert(0, Save())
        if self._round:
            self._round.advance(now)
        if self._round and self._round.complete:
            self._close(self._round, now)
        elif self._round and self._round.vacancies > self._vacancies:
            self._scheduler.nudge(now)
        self._vacancies = self._round.vacancies if self._round else 0
        while self.child and self.child.answers:
            self._actions.append(self.child.answers.pop(0))
        actions = self._actions
        self._actions = []
        return actions

    def describe_round(self, now: float) -> OpenRound | None:
        return self._round.describe(now) if self._round else None

    def reconsider(self, now: float) -> None:
        """An order or the parent has changed what may be done."""
        if self.ended and self.child and not self.child.parent.done:
            self._status.phase = "waiting"
        if self._round:
            for name in [name for name in self._round.open if self._fleet.devices[name].excluded]:
                self._round.fail(name, "excluded by an order")
        self._show_pause()
        if not self.ended:
            self._scheduler.nudge(now, at_once=True)

    def _show_pause(self) -> None:
        status = self._status
        if status.paused and not (self._round or self.ended):
            status.phase = "paused"
            status.note = "paused by an order"
        elif status.phase == "paused":
            status.phase = "waiting"
            status.note = "waiting for devices"

    def restock(self, stock: AvailableModels, now: float) -> list[Packet]:
        """Take new models to hand out, and return the offers to send."""
        self._now = now
        self.handout.restock(stock)
        offers = {name: self.handout.offer(name, device, now) for name, device in self._fleet.devices.items()}
        return [self._packet(name, offer) for name, offer in offers.items() if offer]

    def _packet(self, device: str, message: Message) -> Packet:
        packet = Packet.of(device, message)
        self._status.bytes_down += len(packet.payload)
        self._fleet.carried(device, len(packet.payload), self._now)
        return packet

    def _send(self, device: str, message: Message) -> None:
        self._actions.append(self._packet(device, message))

    def _greet(self, device: str) -> None:
        """With the card of the device's group."""
        card = self._library.cards[self._agenda.job.group_of(device)]
        hello = replace(self.hello, card=card.digest, size=card.size)
        self._send(device, with_protection(hello, self._agenda.job))

    def _receive(self, name: str, message: Message, now: float) -> None:
        if isinstance(message, Report):
            self._answer_report(name, message, now)
            return
        if isinstance(message, Ping):
            self._send(name, Pong(message.data))
            self._greet(name)
            return
        if name not in self._fleet.devices:
            card = self._library.cards[self._agenda.job.group_of(name)]
            if not (isinstance(message, Pull) and message.blob == card.digest):
                raise ProtocolError("a device must report before anything else")
        match message:
            case Note() | Chunk() | Pull() if self._round and self._round.converse(name, message, now):
                pass
            case Pull():
                self._serve(name, message, now)
            case Result() if self._round and self._round.holds(name, message.task):
                self._round.announce(name, message, now)
            case Result():
                self._send(name, self._verdict(name, message.task))
                if self._fleet.called_off.get(name) != message.task:
                    raise ProtocolError(f"a stale result, for task {message.task}")
            case Chunk() if self._round:
                self._round.receive(name, message, now)
            case Decline() if self._round and self._round.holds(name, message.task):
                self._round.fail(name, f"declined: {message.reason}")
            case Decline() if message.task in self.handout.blobs:
                self.handout.declined(name, self._fleet.devices[name], message)
            case Offline():
                self._fleet.devices[name].online = False
                self.handout.forget(name)
                if self._round:
                    self._round.went_offline(name, now)
                if not self.ended:
                    self._greet(name)  # A will can come late, from a connection since replaced.

    def _answer_report(self, name: str, report: Report, now: float) -> None:
        new = self._fleet.is_new(name)
        device = self._fleet.reported(name, report, now)
        self.handout.reported(name, device)
        joined = report.run == self._status.token
        if new or not joined:
            self._greet(name)
        if joined and report.task and not (self._round and self._round.holds(name, report.task)):
            self._send(name, self._verdict(name, report.task))
        if joined and not report.wakes and (offer := self.handout.offer(name, device, now)):
            self._send(name, offer)
        if self.ended:
            if joined:
                self._send(name, Done(rounds=self._status.rounds))
            return
        self._scheduler.nudge(now)
        if self._round and report.wakes:
            self._round.fail(name, "went to sleep during its task")
        elif self._round and joined:
            self._round.reported(name, report.task, report.busy, now)

    def _verdict(self, name: str, task: str, reason: str | None = None) -> Verdict:
        used = self._fleet.devices[name].last_used == task
        return Verdict(task=task, used=used, reason=None if used else messages.brief(reason or "its round has closed"))

    def _serve(self, name: str, pull: Pull, now: float) -> None:
        sources = {"weights": self._round.blobs if self._round else {}, "models": self.handout.blobs}
        part, blobs = next((one for one in sources.items() if pull.blob in one[1]), ("graphs", self._library.blobs))
        if part == "models":
            self.handout.pulled(name, now)
        for chunk in serve(blobs.get(pull.blob, b""), pull, self.hello.chunk):
            self._send(name, chunk)
            setattr(self._status.traffic, part, getattr(self._status.traffic, part) + len(chunk.data))

    def _close(self, closed: Round, now: float) -> None:
        status = self._status
        scheduler = self._scheduler
        status.joules, status.battery_joules = self._options.energy()
        closed.close()
        self.state.touched.update(closed.assignments)
        failures = {name: one.failure for name, one in closed.assignments.items() if one.failure}
        for name, failure in failures.items():
            self._fleet.blame(name, failure)
        if merged := len(closed.accepted) >= closed.quorum:
            self._ledger.enter(closed)
        else:
            status.rounds_failed += 1
        for name, one in closed.assignments.items():
            if one.bad or (one.accepted and closed.stage.kind == "train"):
                self._fleet.judge(name, one.bad)
        if self.child:
            self.child.closed(closed, merged)
        if not closed.stage.shared:
            self._agenda.tick_off(status, closed.stage)
        elif not merged:
            name, failure = next(iter(failures.items()), ("the cohort", "too small"))
            got = f"{len(closed.accepted)} of {closed.quorum}"
            status.phase = "waiting"
            status.note = f"round {status.rounds + 1} got {got} updates needed ({name}: {failure})"
        status.forecast = forecast(status, self._agenda)
        self._actions.append(Save())
        unused = "the job had reached its target" if merged else "the round had no quorum"
        for name, one in scheduler.closed(closed, merged, now).items():
            if one.accepted:
                self._fleet.rest(name)
            elif one.open:
                self._fleet.call_off(name, one.task.id, CALLED_OFF)
            reason = one.failure or (CALLED_OFF if one.open else unused)
            self._send(name, self._verdict(name, one.task.id, reason))
        if scheduler.failures >= FAILURES_TO_GIVE_UP and self._options.patience < inf:
            self._end(status.note)
        elif self.child and self.child.is_last(closed.stage):
            self._keep_version()
        self._show_pause()

    def _keep_version(self) -> None:
        if (tiers := self._ledger.promotion.consider_all()) or self._status.forever:
            add_version(self.state, self._agenda.job.versions, tiers)
            self._actions.append(Release(new=True))
        self._agenda.plan(self._status)
        self._actions.append(Save())

    def _end(self, failure: str | None) -> None:
        status = self._status
        self._keep_version()
        spent = "the privacy budget is spent" if status.privacy and status.privacy.exhausted else None
        if status.forever and not (failure or spent or self.child):
            self._scheduler.nudge(self._now, at_once=True)
            return
        status.phase = "failed" if failure else "done"
        status.note = failure or spent
        status.forecast = None
        status.joules, status.battery_joules = self._options.energy()
        self._scheduler.look_at = inf
        for name, device in self._fleet.devices.items():
            if device.online:
                self._send(name, Done(rounds=status.rounds))
