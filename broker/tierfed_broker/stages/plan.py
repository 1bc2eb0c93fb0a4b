"""What the gateway does next. All of it follows from the saved status, so a restart picks up at the same stage.

A checkpoint is scored first, and then come the shared rounds.
Then each tier in turn is finished alone, measured for norm statistics, and evaluated.
"""

from dataclasses import dataclass, replace
from math import ceil, cos, pi

from tierfed.card import Model, Tier
from tierfed.job import Job
from tierfed_broker.state.gateway_state import GatewayState, TierModel
from tierfed_broker.status import Status

HOLDOUT = 0.1
ROUNDS_BETWEEN_DEVICE_SCORES = 10


@dataclass(frozen=True)
class Stage:
    kind: str
    """The kind of its tasks."""
    tier: Tier | None = None
    """None for a round of the shared model."""
    rate: float = 0.0
    """The share of `train.lr` at which a tier is finished."""
    closing: int = 0
    """Its number among the stages after the last shared round, from 1."""
    opening: int = 0
    """Its number among the stages before round 1, from 1."""
    in_use: bool = False
    """The model to evaluate is the tier's promoted one, and not its newest."""

    @property
    def shared(self) -> bool:
        """Whether it is one of the job's rounds."""
        return self.kind == "train" and not self.tier

    def __str__(self) -> str:
        if not self.tier:
            return {"train": "a round", "poll": "asking for losses"}.get(self.kind, "putting personal models together")
        verb = {"train": "finishing", "measure": "gathering norm statistics for", "evaluate": "scoring"}[self.kind]
        return f"{verb} {'the promoted ' if self.in_use else ''}{self.tier.name}"


IDLE = Stage("idle")
"""There is nothing to do until something changes."""


@dataclass
class Agenda:
    job: Job
    model: Model
    has_test: bool

    @property
    def holdout(self) -> float:
        return (
            HOLDOUT * (not self.has_test and not self.job.privacy.epsilon)
            if self.job.data.holdout is None
            else self.job.data.holdout
        )

    @property
    def wants_ranges(self) -> bool:
        """They are one device's extremes, and cannot be summed."""
        return not (self.job.privacy.epsilon or self.job.privacy.secure_aggregation)

    def wants_model(self, version: int) -> bool:
        """Whether each tier's model is put together after so many rounds, which costs the devices a pass."""
        job = self.job
        last = version % job.rounds == 0 if job.forever else version >= job.rounds
        return version % (job.round.evaluate_every or 1) == 0 or last

    def rounds_are_over(self, status: Status) -> bool:
        exhausted = status.privacy is not None and status.privacy.exhausted
        return status.rounds >= status.rounds_planned or status.reached is not None or exhausted

    def plan(self, status: Status) -> None:
        """Settle the round after which the job, or its present cycle, ends."""
        job = self.job
        rounds = status.rounds
        status.forever = job.forever
        status.rounds_planned = max(job.rounds, rounds)
        if job.forever:
            closed = not rounds or any(one.round == rounds for one in status.versions)
            status.rounds_planned = ceil((rounds + closed) / job.rounds) * job.rounds
        if not self.rounds_are_over(status):
            status.closing = 0

    def position(self, status: Status) -> int:
        """The rounds done, as the schedules and the tasks' seeds count them."""
        return status.rounds

    def in_use(self, state: GatewayState, tier: Tier) -> TierModel:
        """Return the model that a candidate must be as good as."""
        return state.served[tier.name]

    def seconds(self, now: float) -> float:
        """For a task that is given now."""
        return self.job.round.deadline

    def next(self, status: Status) -> Stage | None:
        if self.rounds_are_over(status):
            ahead = self.closing(status.rounds)[status.closing :]
            stage = next((stage for stage in ahead if self._is_needed(stage, status)), None)
            return replace(stage, in_use=True) if stage and self._must_rescore(stage, status) else stage
        for stage in self.opening()[status.opening :] if not status.rounds else ():
            if stage.kind == "measure" or (stage.tier and stage.tier.name in self._usable_tiers(status)):
                return stage
        if self.holdout and not self.has_test:
            every = self.job.round.evaluate_every or ROUNDS_BETWEEN_DEVICE_SCORES
            for tier in self.model.tiers:
                if _version(status, tier) >= status.tiers[tier.name].evaluated + every:
                    return Stage("evaluate", tier)
        return Stage("poll" if self.job.score.poll and status.polled <= status.rounds else "train")

    def _usable_tiers(self, status: Status) -> set[str]:
        return {name for name, tier in status.tiers.items() if tier.version is not None}

    def _must_rescore(self, stage: Stage, status: Status) -> bool:
        """The devices that are about to score a candidate first score the model in use, on the same samples."""
        if stage.kind != "evaluate" or not stage.tier or self.has_test or not self.holdout:
            return False
        tier = status.tiers[stage.tier.name]
        return tier.promoted not in (None, tier.version) and tier.rescored != status.rounds

    def _is_needed(self, stage: Stage, status: Status) -> bool:
        """The model that met the target keeps the norm statistics that it was scored with."""
        if stage.kind == "measure" and stage.tier == self.model.tiers[0]:
            return status.reached != status.rounds
        return stage.kind != "evaluate" or bool(_version(status, stage.tier))

    def tick_off(self, status: Status, stage: Stage, whole_tier: bool = False) -> None:
        """All but the shared rounds get one attempt each, so that absent devices cannot hold up the job."""
        if not stage.tier:
            status.polled = status.rounds + 1
            return
        if stage.in_use:
            status.tiers[stage.tier.name].rescored = status.rounds
            return
        if stage.opening:
            status.opening = stage.opening
            return
        if stage.kind == "evaluate":
            status.tiers[stage.tier.name].evaluated = _version(status, stage.tier)
        status.closing = stage.closing
        if stage.closing and whole_tier:
            status.closing = max(one.closing for one in self.closing(status.rounds) if one.tier == stage.tier)

    @property
    def scores_checkpoint(self) -> bool:
        return bool(self.job.model.checkpoint and (self.has_test or self.holdout) and not self.job.is_personal)

    def opening(self) -> list[Stage]:
        """Return the stages that score a checkpoint before it is trained."""
        stages = []
        for tier in self.model.tiers if self.scores_checkpoint else ():
            if tier.norm_channels:
                stages.append(Stage("measure", tier))
            if not self.has_test:
                stages.append(Stage("evaluate", tier))
        return [replace(stage, opening=number) for number, stage in enumerate(stages, 1)]

    def closing(self, rounds: int) -> list[Stage]:
        steps = []
        slicing = self.job.slicing
        rounds = self.job.rounds if self.job.forever else rounds
        for tier in self.model.tiers:
            alone = ceil(round(slicing.finish * rounds, 6)) * (tier != self.model.tiers[0])
            steps += [("train", tier, slicing.finish_lr * (1 + cos(pi * step / alone)) / 2) for step in range(alone)]
            steps += [("measure", tier, 0.0)] * bool(tier.norm_channels)
            steps += [("evaluate", tier, 0.0)] * bool(self.holdout or self.wants_ranges)
        return [Stage(*step, closing=number) for number, step in enumerate(steps, 1)]


class PersonalAgenda(Agenda):
    """Now and then, and at the end, every device puts its own model together, keeps it and scores it."""

    def wants_model(self, version: int) -> bool:
        return False

    def next(self, status: Status) -> Stage | None:
        over = self.rounds_are_over(status)
        every = self.job.round.evaluate_every or ROUNDS_BETWEEN_DEVICE_SCORES
        if status.rounds >= status.kept + (1 if over else every):
            return Stage("keep", closing=over)
        return super().next(status)

    def tick_off(self, status: Status, stage: Stage, whole_tier: bool = False) -> None:
        if stage.kind == "keep":
            status.kept = status.rounds
        else:
            super().tick_off(status, stage)

    def closing(self, rounds: int) -> list[Stage]:
        return []


def _version(status: Status, tier: Tier | None) -> int:
    return status.tiers[tier.name].version or 0 if tier else 0
