"""The coordinator: a machine from an event and the time to actions. MQTT and the emulator drive the same one.

    wait for devices -> a round for each stage of the plan -> keep a version -> hand out its models

A device's message can be refused, but can never stop the job.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from tierfed.protocol.events import Connected, Event, Packet, Tick
from tierfed.protocol.messages import Done, Offline, Report
from tierfed_broker.coordinator.commit import commit
from tierfed_broker.coordinator.dispatch import Dispatcher
from tierfed_broker.coordinator.messaging import Messaging
from tierfed_broker.coordinator.options import Options
from tierfed_broker.coordinator.orders import RecordOrder, apply_order
from tierfed_broker.coordinator.round_scheduler import (
    SHORTEST_RETRY,
    End,
    Keep,
    Open,
    Refill,
    RoundScheduler,
    Skip,
    Wait,
)
from tierfed_broker.coordinator.wake_ups import WakeUps
from tierfed_broker.methods.assembly import Setup
from tierfed_broker.methods.method import MethodAction, MethodEvent, Outcome, Save
from tierfed_broker.models.distribution import AvailableModels
from tierfed_broker.models.static_blobs import StaticBlobs
from tierfed_broker.models.versions import add_version
from tierfed_broker.orders import Exclude
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.round import Round
from tierfed_broker.state import exclusions
from tierfed_broker.state.device_registry import DeviceRegistry
from tierfed_broker.status import OpenRound, Phase

FAILURES_TO_GIVE_UP = 5
MOST_NAMED = 5
CALLED_OFF = "the round closed without it"


@dataclass(frozen=True)
class KeepVersion:
    """An action: write the newest version and each tier's model to disk, save the state, and offer the models."""


@dataclass(frozen=True)
class Reply:
    """An action: tell the operator what their order did."""

    text: str


CoordinatorEvent = Event | RecordOrder | MethodEvent | AvailableModels
Action = Packet | Save | KeepVersion | Reply | MethodAction


class Coordinator:
    """Runs one job. It owns the open round, and is the only part that opens or closes one."""

    def __init__(self, setup: Setup, graphs: Mapping[str, bytes], options: Options, chunk: int) -> None:
        """`chunk` is the largest piece of a blob that the MQTT broker carries."""
        context = setup.context
        self._context = context
        self._record = context.record
        self._plan = setup.plan
        self._methods = setup.methods
        self._options = options
        self._actions: list[Action] = []
        self._round: Round | None = None
        self._started_at: float | None = None
        self._registry = DeviceRegistry(context.state, context.job, options.clock or float, options.date)
        blobs = StaticBlobs(context.card, graphs, setup.device_graphs)
        self.messaging = Messaging(setup, blobs, self._registry, chunk, self._actions.append)
        self.dispatcher = Dispatcher(setup, self._registry, chunk, self.messaging.send)
        self._scheduler = RoundScheduler(setup, self._registry, options)
        self._wake_ups = WakeUps(setup, self._registry, self.messaging)
        self._record.starts += 1
        self._record.rests_until = None
        self._record.devices_awaited = options.wait_for or context.job.round.devices
        self._plan.resume()

    @property
    def wake_at(self) -> float:
        """When the coordinator needs a tick, if nothing else happens first."""
        return min(self._scheduler.retry_at, self._round.alarms.first() if self._round else inf)

    @property
    def ended(self) -> bool:
        return self._record.has_ended

    @property
    def hands_out_until(self) -> float:
        """When the last device that may still come for a finished model is given up on."""
        return max(self.messaging.distributor.busy_until, self._wake_ups.last_farewell_at())

    def describe_round(self, now: float) -> OpenRound | None:
        return self._round.describe(now) if self._round else None

    def handle(self, event: CoordinatorEvent, now: float) -> list[Action]:
        """Take one event, and return what must be done about it, in order."""
        self._follow_clock(now)
        if isinstance(event, AvailableModels):
            self.messaging.offer(event)
            return self._take_actions()
        vacancies = self._round.vacancies if self._round else 0
        match event:
            case Packet():
                self._on_packet(event, now)
            case Connected():
                self._on_connected(now)
            case Tick():
                self._on_tick(now)
            case MethodEvent():
                self._on_method_event(event, now)
            case _:
                self._on_order(event, now)
        if round := self._round:
            round.advance(now)
            if round.is_complete:
                self._close_round(round, now)
            elif round.vacancies > vacancies:
                self._schedule_retry(now)
        if self._scheduler.retry_at > now + SHORTEST_RETRY:  # A draw that is about to be made may have work for them.
            self._wake_ups.dismiss(self._round, self._scheduler.next_draw_at, now)
        for method in self._methods:
            self._actions += method.take_actions()
        return self._take_actions()

    # Events.

    def _on_packet(self, packet: Packet, now: float) -> None:
        message = self.messaging.receive(packet, self._round)
        if isinstance(message, Report):
            self._wake_ups.reported(packet.device, message, self._round, now)
            self._schedule_retry(now, at_once=bool(message.period) and not self._scheduler.is_resting(now))
        elif isinstance(message, Offline):
            self._wake_ups.went_offline(packet.device, self._round, now)
        if self._round:
            self._round.alarms.watch(packet.device)

    def _on_connected(self, now: float) -> None:
        for name in self._registry.devices:
            self.messaging.greet(name)
        if self._options.timeout < inf:
            self._schedule_retry(now)  # Even a fleet that never reports must end.

    def _on_tick(self, now: float) -> None:
        if self._round:
            self._wake_ups.tick(self._round, now)
            self._round.tick(now)
        if now >= self._scheduler.retry_at:
            self._try_open_round(now)

    def _on_method_event(self, event: MethodEvent, now: float) -> None:
        for method in self._methods:
            method.hear(event)
        if self.ended and not self._plan.rounds_are_over:
            self._show("waiting", "waiting for devices")
        self._schedule_retry(now, at_once=True)

    def _on_order(self, order: RecordOrder, now: float) -> None:
        said = apply_order(order, self._record, has_open_round=self._round is not None)
        if round := self._round:
            for name in [name for name in round.open if self._registry.devices[name].excluded]:
                round.fail(name, exclusions.BY_ORDER)
            if isinstance(order, Exclude) and order.device in round.accepted:
                said += ", but the open round has taken its upload already"
        elif not self.ended:
            self._show("waiting", "waiting for devices")
        self._schedule_retry(now, at_once=True)
        self._actions += [Save(thorough=True), Reply(said)]

    # Opening and closing rounds.

    def _schedule_retry(self, now: float, at_once: bool = False) -> None:
        has_room = not self._round or self._round.vacancies > 0
        if has_room and not self.ended:
            self._scheduler.schedule_retry(now, at_once)

    def _try_open_round(self, now: float) -> None:
        while isinstance(decision := self._scheduler.decide(self._round, now), Skip):
            self._plan.give_up(decision.stage)
        match decision:
            case Open():
                self._open_round(decision, now)
            case Refill() if self._round:
                self._show(self._round.stage.phase, None)
                self._send_tasks(self._round, self.dispatcher.assign(self._round, decision.cohort, now), now)
            case Wait():
                self._show("waiting", decision.reason, decision.rest)
            case Keep():
                self._record.interim = self._record.rounds
                self._keep_version()
                self._schedule_retry(now, at_once=True)
            case End():
                self._end(decision.failure, now)
            case None if self._round:
                self._round.leave_seats_empty()

    def _open_round(self, decision: Open, now: float) -> None:
        stage = decision.stage
        round = self.dispatcher.new_round(stage, decision.candidates, decision.cohort)
        self._round = round
        assignments = self.dispatcher.assign(round, decision.cohort, now)
        self._show(stage.phase, None if stage.is_numbered or stage.precedes_round else str(stage))
        self._registry.mark_for_saving(round.assignments)
        for method in self._methods:
            self._actions += method.opened(round)
        self._send_tasks(round, assignments, now)

    def _send_tasks(self, round: Round, assignments: list[Assignment], now: float) -> None:
        for assignment in assignments:
            self._wake_ups.give(round, assignment, now)

    def _close_round(self, round: Round, now: float) -> None:
        """Close the round, commit it, save, and only then tell its devices."""
        record = self._record
        stage = round.stage
        record.joules, record.battery_joules = self._options.energy()
        self._round = None
        round.close()
        for method in self._methods:
            method.closing(round)
        outcome = commit(round, self._registry)
        for method in self._methods:
            method.closed(round, outcome)
        if not stage.is_numbered:
            self._plan.complete(stage)
        record.forecast = self._plan.forecast()
        if stage.is_numbered and outcome == "committed":
            record.history[-1].forecast = record.forecast
        elif (stage.is_numbered or stage.is_prelude) and outcome == "failed":
            self._show("waiting", _why_no_quorum(round))
        self._actions.append(Save())

        self._scheduler.round_closed(stage, outcome != "failed", now)
        carried = {} if self._plan.rounds_are_over else round.carried_over()
        if carried:
            self._round = self.dispatcher.new_round(stage, (), ())
            for name, assignment in carried.items():
                self._round.adopt(name, assignment)
        for name, assignment in round.assignments.items():
            if name not in carried:
                self._end_task(name, assignment, outcome)

        if self._scheduler.failures >= FAILURES_TO_GIVE_UP and self._options.timeout < inf:
            self._end(record.note, now)
        elif self._plan.ends_version(stage):
            self._keep_version()

    def _end_task(self, name: str, assignment: Assignment, outcome: Outcome) -> None:
        reason = "the round had no quorum" if outcome == "failed" else "the job had reached its target"
        if assignment.accepted:
            self._registry.finished_task(name)
        elif assignment.open:
            reason = CALLED_OFF
            self._registry.call_off(name, assignment.task.id, CALLED_OFF)
        if self._registry.devices[name].wakes is None:  # A sleeper asks for its verdict when it wakes.
            self.messaging.send_verdict(name, assignment.task.id, assignment.failure or reason)

    # The end of a job, or of one of its cycles.

    def _keep_version(self) -> None:
        tiers = self._context.promotion.consider_all()
        if tiers or self._record.forever:
            add_version(self._context.state, self._context.job.versions, tiers)
            self._actions.append(KeepVersion())
        else:
            self._actions.append(Save(thorough=True))
        self._plan.plan_cycle()

    def _end(self, failure: str | None, now: float) -> None:
        record = self._record
        self._keep_version()
        if self._plan.starts_again and not failure:
            self._schedule_retry(now, at_once=True)
            return
        self._show("failed" if failure else "done", failure or self._plan.reason_to_stop or self._who_slept_through())
        record.forecast = None
        record.joules, record.battery_joules = self._options.energy()
        self._scheduler.retry_at = inf
        for name, device in self._registry.devices.items():
            if device.online:
                self.messaging.send(name, Done(rounds=record.rounds))

    def _who_slept_through(self) -> str | None:
        """Name the sleepers that have samples, and none of whose updates is in the model."""
        devices = self._registry.devices
        sleepers = (name for name, device in devices.items() if device.sleeps or device.report.period)
        names = sorted(name for name in sleepers if devices[name].report.samples and not devices[name].updates)
        if not names:
            return None
        more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
        return f"of the devices that sleep, {', '.join(names[:MOST_NAMED])}{more} never trained"

    def _show(self, phase: Phase, note: str | None, rest: float | None = None) -> None:
        self._record.phase = phase
        self._record.note = note
        self._record.rests_until = None if rest is None else self._record.seconds + rest

    def _follow_clock(self, now: float) -> None:
        self.messaging.now = now
        if self._started_at is None:
            self._started_at = now - self._record.seconds
            self._registry.resume(now)
        if not self.ended:
            self._record.seconds = now - self._started_at

    def _take_actions(self) -> list[Action]:
        actions = self._actions.copy()
        self._actions.clear()
        return actions


def _why_no_quorum(round: Round) -> str:
    failures = (f"{name}: {assignment.failure}" for name, assignment in round.assignments.items() if assignment.failure)
    example = next(failures, "the cohort: too small")
    return f"round {round.version + 1} got {len(round.accepted)} of {round.quorum} updates needed ({example})"
