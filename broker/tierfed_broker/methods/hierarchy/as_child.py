"""A child gateway's agenda: each of its parent's tasks is a round of its own fleet, and it trains on when cut off.

Every change that it merges is owed to the parent until the parent says that it has used it. So what compression left
out, what came too late, and what was learnt in an outage all go up with a later round, and none goes up twice.
"""

from dataclasses import dataclass, field

import numpy as np

from tierfed.card import Tier
from tierfed.compression import codec
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.job.compatibility import CAPABILITIES, SITES, reason_against
from tierfed.protocol import upload
from tierfed.protocol.messages import Task
from tierfed.submodels import slices
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation.heterofl import combined
from tierfed_broker.aggregation.staleness import discount
from tierfed_broker.rounds.round import Round
from tierfed_broker.stages.plan import IDLE, Agenda, Stage
from tierfed_broker.state.gateway_state import GatewayState, TierModel
from tierfed_broker.status import Parent, Status


@dataclass(frozen=True)
class Errand:
    """A task from the parent, with all that it names."""

    token: str
    task: Task
    weights: Floats
    norm: Floats | None
    ends: float


@dataclass(frozen=True)
class Answer:
    """An action: give this to the parent."""

    task: str
    upload: bytes = b""
    samples: int = 0
    loss: float | None = None
    failure: str | None = None


def check_child(job: Job) -> None:
    for feature in CAPABILITIES:
        if feature.used(job) and (reason := reason_against(feature, SITES)):
            raise UsageError(f"a job with {feature.keys} cannot run under a parent: {reason}")


def as_child(job: Job) -> Job:
    """The target, the server optimizer and asynchrony are the parent's business."""
    server = job.server.model_copy(update={"mode": "sync", "optimizer": "sgd", "lr": None})
    return job.model_copy(update={"server": server, "target": None})


@dataclass
class ChildAgenda(Agenda):
    state: GatewayState
    parent: Parent
    answers: list[Answer] = field(default_factory=list)
    _errand: Errand | None = None
    _stage: Stage | None = None
    """The errand's, once the state has been set up for it."""
    _parents_model: TierModel | None = None
    cut_off: bool = False

    @property
    def holdout(self) -> float:
        return self.parent.holdout

    @property
    def scores_checkpoint(self) -> bool:
        return False

    def in_use(self, state: GatewayState, tier: Tier) -> TierModel:
        assert self._parents_model
        return self._parents_model

    def lead(self, errand: Errand | None) -> None:
        """In place of any earlier one. A round that is open for that runs on, and its change is owed."""
        self._errand = errand
        self._stage = None
        self.parent.done = self.parent.done and not errand

    def rounds_are_over(self, status: Status) -> bool:
        return self.parent.done

    def position(self, status: Status) -> int:
        return self._errand.task.version if self._errand else self._alone_at

    def seconds(self, now: float) -> float:
        deadline = self.job.round.deadline
        return max(0.1, min(deadline, round(self._errand.ends - now, 2))) if self._errand else deadline

    def next(self, status: Status) -> Stage | None:
        if self._errand:
            self._stage = self._stage or self._take_up(self._errand)
            return self._stage
        if self.parent.done:
            return None
        return Stage("train") if self.cut_off and (self.job.forever or self._alone_at < self.job.rounds) else IDLE

    def tick_off(self, status: Status, stage: Stage, whole_tier: bool = False) -> None:
        if self._errand and stage is self._stage:
            self._answer(Answer(self._errand.task.id, failure=f"none of its devices is ready for {stage}"))

    def closed(self, closed: Round, merged: bool) -> None:
        errand = self._errand if closed.stage is self._stage else None
        if merged and closed.stage.shared:
            self.parent.alone += not errand
            for group, (mean, _) in closed.aggregator.partials().items():
                self.state.owed[group] = (self.state.owed.get(group, 0) + mean).astype(np.float32)
        if errand and merged and closed.accepted:
            results = [one.result for one in closed.accepted.values() if one.result]
            samples = sum(one.samples for one in results)
            losses = [one for one in results if one.loss is not None]
            loss = sum((one.loss or 0) / samples * one.samples for one in losses) if losses else None
            self._answer(Answer(errand.task.id, upload.pack(self._sections(closed, errand.task)), samples, loss))
        elif errand:
            self._answer(Answer(errand.task.id, failure="too few of its devices answered"))

    def is_last(self, stage: Stage) -> bool:
        """Whether the parent's models are complete with this stage."""
        return stage.kind == "evaluate" and bool(stage.closing) and stage.tier == self.model.tiers[-1]

    @property
    def _alone_at(self) -> int:
        return self.parent.alone + (0 if self.parent.version is None else self.parent.version + 1)

    def _answer(self, answer: Answer) -> None:
        self.answers.append(answer)
        self._errand = self._stage = None

    def _take_up(self, errand: Errand) -> Stage:
        state = self.state
        task = errand.task
        tier = self.model.tier(errand.task.tier)
        self._settle(errand)
        if task.in_use:
            self._parents_model = TierModel(errand.weights, errand.norm)
            return Stage("evaluate", tier, in_use=True)
        if task.kind == "evaluate":
            state.status.tiers[tier.name].withheld = task.withheld
            state.usable[tier.name] = TierModel(errand.weights, errand.norm)
            state.status.tiers[tier.name].version = state.status.rounds
            return Stage("evaluate", tier, closing=bool(task.samples))
        if task.kind == "measure" or task.alone:
            state.finishing[tier.name] = errand.weights
            return Stage(task.kind, tier, task.lr / self.job.train.lr, closing=1 + task.seed % 2**16)
        # What is owed is worth less the further the parent has gone without it. The fleet goes on from there.
        missed = max(0, task.version - 1 - (-1 if self.parent.version is None else self.parent.version))
        state.owed = {group: discount(missed, self.job.server) * one for group, one in state.owed.items()}
        state.weights = errand.weights.copy()
        if state.owed:
            state.weights += combined({key: (one, one != 0) for key, one in state.owed.items()}, self.job.round.shares)[
                0
            ]
        self.parent.version = task.version
        self.parent.alone = 0
        return Stage("train")

    def _settle(self, errand: Errand) -> None:
        state = self.state
        parent = self.parent
        if parent.token not in (None, errand.token):  # The parent has rolled back, or runs another job.
            state.owed = {}
        elif parent.awaited and parent.awaited == errand.task.used:
            state.owed |= {group: state.owed[group] - sent for group, sent in state.sent.items()}
        state.sent = {}
        parent.awaited = None
        parent.token = errand.token
        parent.holdout = errand.task.holdout

    def _sections(self, closed: Round, task: Task) -> dict[str, bytes]:
        state = self.state
        sections: dict[str, bytes] = {}
        for (_, tier), (statistics, _) in closed.norms.items():
            if tier in task.measured_tiers:
                sections[upload.norm_section(tier)] = upload.encode_norm(statistics)
        if task.kind == "evaluate":
            sections |= upload.encode_tally(closed.tally, task.classes)
        if closed.ranges is not None:
            sections[upload.RANGES] = upload.encode_ranges(closed.ranges)
        own = slices.prefix(self.model, self.model.tier(task.tier))
        for group, (mean, divisors) in closed.aggregator.partials().items() if task.kind == "train" else ():
            change = np.where(divisors > 0, mean if task.alone else state.owed[group], 0)[own].astype(np.float32)
            names = upload.sum_sections(group)
            coded = task.coding.encode(change)
            sections |= {names[0]: coded, names[1]: upload.encode_divisors(divisors[own])}
            if not task.alone:
                sent = codec.decode(coded, len(change)).dense() * (divisors > 0)
                state.sent[group] = sent
                self.parent.awaited = task.id
        return sections
