"""A child gateway's side of the hierarchy. Each of its parent's tasks is a round of its own fleet.

The child keeps every change that it merges as an unsent delta, until the parent says that it has used it. This is error
feedback: what compression left out, what came too late, and what was learnt in an outage all go up with a later round,
and none goes up twice.

A gradient is no such change: it holds only at the weights where it was taken, and is never kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

import numpy as np

from tierfed.compression import codec
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.job.compatibility import CAPABILITIES, SITES, reason_against
from tierfed.protocol import upload
from tierfed.protocol.messages import Task
from tierfed.submodels import slices
from tierfed.util.arrays import Array
from tierfed_broker.aggregation.heterofl import combined
from tierfed_broker.aggregation.staleness import discount
from tierfed_broker.methods.hierarchy.events import ParentNews, ParentReply, ParentTask, ParentTaskDropped
from tierfed_broker.methods.hierarchy.passes import DrawCohort, RelayCount, RelayPass, half_of_round, pooled_sections
from tierfed_broker.methods.method import Method, MethodAction, MethodEvent, Outcome
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.stage import Scoring, Stage
from tierfed_broker.stages.calibrate import Calibrate
from tierfed_broker.stages.evaluate import Evaluate, Rescore, ScoringStage
from tierfed_broker.stages.plan import Idle, StagePlan
from tierfed_broker.stages.training import FineTune, Train
from tierfed_broker.state.gateway_state import TierModel
from tierfed_broker.state.records import ParentRecord


def check_child(job: Job) -> None:
    """Refuse a job that cannot run under a parent."""
    for feature in CAPABILITIES:
        if feature.used(job) and (reason := reason_against(feature, SITES)):
            raise UsageError(f"a job with {feature.keys} cannot run under a parent: {reason}")


def as_child(job: Job) -> Job:
    """Return the job without its target, server optimizer and asynchrony, which are the parent's business."""
    server = job.server.model_copy(update={"mode": "sync", "optimizer": "sgd", "lr": None})
    return job.model_copy(update={"server": server, "target": None})


class ChildPlan(StagePlan):
    """A plan whose stages are the parent's tasks. While the parent is cut off, it goes on with any local steps."""

    def __init__(self, context: RunContext, scoring: Scoring, parent: ParentRecord) -> None:
        super().__init__(context, scoring)
        self.parent = parent
        self.cut_off = False
        self.replies: list[ParentReply] = []
        self._task: ParentTask | None = None
        self._stage: Stage | None = None
        """The stage for that task, once the state has been set up for it."""

    @property
    def holdout(self) -> float:
        return self.parent.holdout

    @property
    def position(self) -> int:
        return self._task.task.version if self._task else self._position_alone

    @property
    def gathering_seconds(self) -> float:
        return self.job.round.deadline / 4

    @property
    def rounds_are_over(self) -> bool:
        return self.parent.done

    @property
    def starts_again(self) -> bool:
        return False

    @property
    def round_ends_by(self) -> float:
        return self._task.ends if self._task else inf

    def task_seconds(self, now: float) -> float:
        deadline = self.job.round.deadline
        return max(0.1, min(deadline, round(self._task.ends - now, 2))) if self._task else deadline

    def forecast(self) -> None:
        return None

    def next(self) -> Stage | Idle | None:
        if self._task:
            self._stage = self._stage or self._take_up(self._task)
            if self._stage:
                return self._stage
            self.reply(ParentReply(self._task.task.id, failure="it no longer knows which devices sent the sums"))
        if self.parent.done:
            return None
        has_rounds_left = self.job.forever or self._position_alone < self.job.rounds
        trains_alone = self.cut_off and has_rounds_left and not self.parent.takes_gradients
        return Train() if trains_alone else Idle("waiting for the parent")

    def complete(self, stage: Stage) -> None:
        """The parent keeps count of the stages."""

    def give_up(self, stage: Stage) -> None:
        if task := self.task_behind(stage):
            self.reply(ParentReply(task.id, failure=f"none of its devices is ready for {stage}"))

    def ends_version(self, stage: Stage) -> bool:
        """The parent's models are complete once it has had its narrowest tier evaluated for the last time."""
        return isinstance(stage, Evaluate) and bool(stage.closing) and stage.tier == self.context.model.tiers[-1]

    def follow(self, task: ParentTask | None) -> None:
        """Take a task from the parent in place of any earlier one, or drop that."""
        self._task = task
        self._stage = None
        if task:
            self.parent.done = False

    def task_behind(self, stage: Stage) -> Task | None:
        """Return the parent's task for which this stage runs, if the parent still waits for it."""
        running = self._stage.probe if isinstance(self._stage, DrawCohort) else self._stage
        return self._task.task if self._task and stage is running else None

    def reply(self, reply: ParentReply) -> None:
        self.replies.append(reply)
        self.follow(None)

    @property
    def _scores_checkpoint(self) -> bool:
        return False

    @property
    def _position_alone(self) -> int:
        return self.parent.alone + (0 if self.parent.version is None else self.parent.version + 1)

    def _take_up(self, given: ParentTask) -> Stage | None:
        """Put the parent's weights into the state, and return the stage that works on them, if any can."""
        state = self.context.state
        task = given.task
        tier = self.context.model.tier(task.tier)
        self._settle(given)
        if task.probe or task.kind == "gradient":
            self._forget_local_steps(given)
            return half_of_round(given, self.context)
        if task.kind == RelayCount.task_kind:
            return RelayCount(tier=tier)
        if task.kind == RelayPass.task_kind:
            return RelayPass(tier=tier, given=given)
        if task.in_use:
            return Rescore(tier=tier, in_use=TierModel(given.weights, given.norm))
        if task.kind == Evaluate.task_kind:
            state.usable[tier.name] = TierModel(given.weights, given.norm)
            self.record.tiers[tier.name].version = self.record.rounds
            self.record.tiers[tier.name].withheld = task.withheld
            is_last = bool(task.samples)  # The parent asks for ranges only when its job ends.
            return Evaluate(tier=tier, closing=int(is_last), wants_ranges=is_last)
        if task.kind == Calibrate.task_kind or task.alone:
            state.finishing[tier.name] = given.weights
            number = 1 + task.seed % 2**16  # It only has to differ from stage to stage, for the tasks' seeds.
            if task.alone:
                return FineTune(tier=tier, closing=number, rate=task.lr / self.job.train.lr)
            return Calibrate(tier=tier, closing=number)
        self._start_from(given)
        return Train()

    def _start_from(self, given: ParentTask) -> None:
        """Go on from the parent's weights and the unsent delta, which is worth less the more rounds it has missed."""
        state = self.context.state
        last_version = -1 if self.parent.version is None else self.parent.version
        missed = max(0, given.task.version - 1 - last_version)
        state.owed = {group: discount(missed, self.job.server) * delta for group, delta in state.owed.items()}
        state.weights = given.weights.copy()
        if state.owed:
            partials = {group: (delta, delta != 0) for group, delta in state.owed.items()}
            unsent, _ = combined(partials, self.job.round.shares)
            state.weights += unsent
        self.parent.version = given.task.version
        self.parent.alone = 0
        self.parent.takes_gradients = False

    def _forget_local_steps(self, given: ParentTask) -> None:
        """Drop the unsent delta. Local steps drift under skew, and were taken with a head that the parent has left."""
        self.context.state.owed = {}
        self.parent.version = given.task.version
        self.parent.alone = 0
        self.parent.takes_gradients = True

    def _settle(self, given: ParentTask) -> None:
        """Take what the parent has used off the unsent delta."""
        state = self.context.state
        parent = self.parent
        if parent.token not in (None, given.token):  # The parent has rolled back, or runs another job.
            state.owed = {}
        elif parent.awaited and parent.awaited == given.task.used:
            state.owed |= {group: state.owed[group] - sent for group, sent in state.sent.items()}
        state.sent = {}
        parent.awaited = None
        parent.token = given.token
        parent.holdout = given.task.holdout


@dataclass
class ChildGateway(Method):
    """Hands the parent's tasks to the plan, and turns each closed round into a reply."""

    plan: ChildPlan
    _partials: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    """The mean changes and the divisors of the round that is being closed."""

    def hear(self, event: MethodEvent) -> None:
        plan = self.plan
        match event:
            case ParentTask():
                plan.follow(event)
            case ParentTaskDropped():
                plan.follow(None)
            case ParentNews():
                plan.cut_off = event.cut_off
                plan.parent.online = event.online
                plan.parent.done = plan.parent.done or event.done

    def closing(self, round: Round) -> None:
        self._partials = round.aggregator.partials() if round.stage.trains and round.accepted else {}

    def closed(self, round: Round, outcome: Outcome) -> None:
        plan = self.plan
        task = plan.task_behind(round.stage)
        if outcome == "committed" and isinstance(round.stage, Train):
            owed = plan.context.state.owed
            for group, (mean, _) in self._partials.items():
                owed[group] = (owed.get(group, 0) + mean).astype(np.float32)
            if not task:
                plan.parent.alone += 1
        if task and task.probe and outcome == "committed" and not plan.record.probed:
            plan.reply(ParentReply(task.id, failure="none of its cohort had enough samples of a class to sum"))
        elif task and outcome == "committed" and round.accepted:
            plan.reply(self._result(round, task))
        elif task:
            plan.reply(ParentReply(task.id, failure="too few of its devices answered"))
        self._partials = {}

    def take_actions(self) -> Sequence[MethodAction]:
        replies = self.plan.replies
        self.plan.replies = []
        return replies

    def _result(self, round: Round, task: Task) -> ParentReply:
        results = [assignment.result for assignment in round.accepted.values() if assignment.result]
        samples = sum(result.samples for result in results)
        losses = [result.loss / samples * result.samples for result in results if result.loss is not None]
        sections = {
            upload.norm_section(tier): upload.encode_norm(statistics)
            for (_, tier), (statistics, _) in round.sums.norms.items()
            if tier in task.measured_tiers or task.moments
        }
        sections |= pooled_sections(round, task)
        if isinstance(round.stage, ScoringStage):
            sections |= upload.encode_tally(round.sums.tally(), task.classes)
        if (ranges := round.sums.ranges()) is not None:
            sections[upload.RANGES] = upload.encode_ranges(ranges)
        if round.stage.trains:
            sections |= self._sum_sections(round, task)
        return ParentReply(task.id, upload.pack(sections), samples, sum(losses) if losses else None)

    def _sum_sections(self, round: Round, task: Task) -> dict[str, bytes]:
        state = round.context.state
        model = round.context.model
        placement = slices.placement(model, model.tier(task.tier))
        is_owed = isinstance(round.stage, Train)
        sections = {}
        for group, (mean, divisors) in self._partials.items():
            change = placement.take(np.where(divisors > 0, state.owed[group] if is_owed else mean, 0)).astype(
                np.float32
            )
            mean_name, divisors_name = upload.sum_sections(group)
            sections[mean_name] = task.coding.encode(change)
            sections[divisors_name] = upload.encode_divisors(placement.take(divisors))
            if is_owed:
                state.sent[group] = np.where(divisors > 0, codec.decode(sections[mean_name], len(change)).dense(), 0)
                self.plan.parent.awaited = task.id
        return sections
