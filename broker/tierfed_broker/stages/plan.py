"""Which stage comes next. All of that follows from the saved record, so a restart picks up at the same stage.

score a checkpoint -> count the classes -> the job's rounds -> for each tier: finish its model, and evaluate it
"""

from dataclasses import dataclass, replace
from math import ceil, inf

from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.stage import Scoring, Stage
from tierfed_broker.stages.calibrate import Calibrate
from tierfed_broker.stages.evaluate import Evaluate, Rescore
from tierfed_broker.stages.forecast import forecast
from tierfed_broker.stages.interim import interim_stages, is_interim_due
from tierfed_broker.stages.passes.base import PassStage, most_can_sum
from tierfed_broker.stages.passes.census import Count, allows_gradient_rounds, end_gradient_rounds, fleet_size
from tierfed_broker.stages.passes.gradient import GradientRound
from tierfed_broker.stages.passes.heads import HeadPreview, JudgeHead, MakeModel, SolveHead, TryHead
from tierfed_broker.stages.passes.norms import ExactNorms, HoldNorms, RestateNorms
from tierfed_broker.stages.poll_loss import PollLoss
from tierfed_broker.stages.training import FineTune, Train
from tierfed_broker.status import Forecast

CLOSING_STAGES: list[type[Stage]] = [FineTune, Calibrate, ExactNorms, SolveHead, JudgeHead, Evaluate]
"""The kinds of stage that each tier goes through, in this order, after the job's last round."""
AFTER_GRADIENT_ROUNDS: list[type[Stage]] = [MakeModel, JudgeHead, RestateNorms, Evaluate]
"""These take their place if the rounds took gradients, and no local steps."""
ROUNDS_BETWEEN_MODELS = 5
"""In gradient rounds, the whole fleet makes a tier's model if the cohorts of so many rounds have lacked a class."""
ROUNDS_BETWEEN_DEVICE_SCORES = 10


@dataclass(frozen=True)
class Idle:
    """There is nothing to do until something changes."""

    reason: str


@dataclass(frozen=True)
class InterimVersion:
    """The models are ready to be considered for promotion, although the job goes on."""


class StagePlan:
    """The order of a plain job's stages."""

    def __init__(self, context: RunContext, scoring: Scoring) -> None:
        self.context = context
        self.job = context.job
        self.record = context.record
        self.scoring = scoring
        self._preview = HeadPreview(context)

    @property
    def holdout(self) -> float:
        """The share of its samples that each device keeps out of training."""
        return self.scoring.holdout

    @property
    def position(self) -> int:
        """The rounds done, as the schedules and the tasks' seeds count them."""
        return self.record.rounds

    @property
    def gathering_seconds(self) -> float:
        """How long the first round waits for a full cohort."""
        return self.job.round.deadline

    @property
    def rounds_are_over(self) -> bool:
        record = self.record
        return record.rounds >= record.rounds_planned or record.reached is not None or self.reason_to_stop is not None

    @property
    def reason_to_stop(self) -> str | None:
        """Why the job must end before its rounds are done, if it must."""
        ledger = self.record.privacy
        return "the privacy budget is spent" if ledger and ledger.exhausted else None

    @property
    def starts_again(self) -> bool:
        """Whether another cycle follows the last stage."""
        return self.job.forever and not self.reason_to_stop

    @property
    def round_ends_by(self) -> float:
        """The time after which the open round waits for no sleeper."""
        return inf

    def task_seconds(self, now: float) -> float:
        """Return the time allowed for a task that is given now."""
        return self.job.round.deadline

    def forecast(self) -> Forecast | None:
        return forecast(self.context, self.closing, self.rounds_are_over)

    def resume(self) -> None:
        """Bring the record in line with the job, whose rounds or target may have changed since it was saved."""
        record = self.record
        if self._target_has_changed():
            record.reached = None
        if self._scores_checkpoint and not (record.rounds or self.context.state.usable):
            self.context.tier_models.make_from_shared()
        if record.growth and not record.rounds:
            self._score_carried_models()
        self.plan_cycle()
        record.probed = {}
        may_go_on = self.context.summing.is_allowed and (self.rounds_are_over or allows_gradient_rounds(self.context))
        if not may_go_on:
            end_gradient_rounds(record)
        if record.phase != "done" or not self.rounds_are_over:
            record.phase = "waiting"
            record.note = "waiting for devices"

    def _score_carried_models(self) -> None:
        """Score on the test data, which may have the new classes, the models that came over from the run before."""
        context = self.context
        if context.evaluate:
            for name, model in context.state.usable.items():
                tier = context.model.tier(name)
                context.tier_models.add_score(tier, context.evaluate(tier, model))
        self._note_carried_scores()

    def _note_carried_scores(self) -> None:
        """The version of round 0 came with scores on the old classes alone. Replace them by any on the present data."""
        for name, candidacy in self.record.versions[0].tiers.items() if self.record.versions else ():
            if score := self.record.tiers[name].first_score:
                self.context.promotion.note_rescoring(name, score)
                candidacy.score = score.brief()

    def plan_cycle(self) -> None:
        """Settle the round after which the job, or its present cycle, ends."""
        job = self.job
        record = self.record
        record.forever = job.forever
        record.rounds_planned = max(job.rounds, record.rounds)
        if job.forever:
            is_between_cycles = not record.rounds or any(kept.round == record.rounds for kept in record.versions)
            round_in_cycle = record.rounds + 1 if is_between_cycles else record.rounds
            record.rounds_planned = ceil(round_in_cycle / job.rounds) * job.rounds
        if not self.rounds_are_over:
            record.closing = 0

    def next(self) -> Stage | Idle | InterimVersion | None:
        """Return the stage to run now, or None if the job or its cycle is over."""
        record = self.record
        if self.rounds_are_over:
            stage = self._first_needed(self.closing(record.rounds)[record.closing :])
            return self._rescoring_before(stage) or stage
        if not record.rounds and (stage := self._first_needed(self.opening()[record.opening :])):
            return stage
        if stage := self._first_needed(self.between()[record.between :]):
            return stage
        if is_interim_due(self.context):
            return InterimVersion()
        if self._devices_score:
            every = self.job.round.evaluate_every or ROUNDS_BETWEEN_DEVICE_SCORES
            for tier in self.context.model.tiers:
                known = record.tiers[tier.name]
                if (known.version or 0) >= known.evaluated + every:
                    return Evaluate(tier=tier)
        if record.gradient_rounds:
            return GradientRound()
        return PollLoss() if self.job.score.poll and record.polled <= record.rounds else Train()

    def complete(self, stage: Stage) -> None:
        """Note that a stage has had its one attempt, so that absent devices cannot hold up the job."""
        stage.complete(self.record)
        if stage.opening and self.record.growth:
            self._note_carried_scores()

    def give_up(self, stage: Stage) -> None:
        """Note that no device came for a stage. At the job's end, the rest of that tier's stages go with it."""
        self.complete(stage)
        if stage.closing and self.record.closing == stage.closing:
            stages = [later for later in self.closing(self.record.rounds) if later.tier == stage.tier]
            if isinstance(stage, PassStage):  # Older clients may still come for the others.
                stages = [later for later in stages if isinstance(later, PassStage)]
            self.record.closing = max(later.closing for later in stages)

    def ends_version(self, stage: Stage) -> bool:
        """Say whether a version is kept after this stage, although `next` may have more."""
        return False

    def opening(self) -> list[Stage]:
        """Return the stages that score a checkpoint, or models that were carried over, before round 1."""
        is_carried = self.record.growth is not None
        if not (self._scores_checkpoint or is_carried):
            return []
        stages: list[Stage] = []
        for tier in self.context.model.tiers:
            if tier.norm_channels and not is_carried:
                stages.append(Calibrate(tier=tier))
            if self._devices_score:
                stages.append(Evaluate(tier=tier))
        return [replace(stage, opening=number) for number, stage in enumerate(stages, 1)]

    def between(self) -> list[Stage]:
        """Return the stages that may come before the next round."""
        stages = self._passes_between_rounds()
        if is_interim_due(self.context):
            stages += interim_stages(self.context, self._devices_score)
        return [replace(stage, between=number) for number, stage in enumerate(stages, 1)]

    def _passes_between_rounds(self) -> list[Stage]:
        context = self.context
        train = self.job.train
        tiers = context.model.tiers
        if not (context.summing.is_allowed and context.model.head and (train.refit or train.gradient_rounds)):
            return []
        stages: list[Stage] = [Count(tier=tiers[-1], fleet=fleet_size(self.record))]
        if self.record.gradient_rounds:
            stages += [stage for tier in tiers for stage in HoldNorms.each(tier)]
            stages += self._models_between_gradient_rounds()
        elif self._tries_solved_head:
            stages += Calibrate.at_end(tiers[0], context, self.scoring, 0)
            stages.append(TryHead(tier=tiers[0], preview=self._preview))
        return stages

    def _models_between_gradient_rounds(self) -> list[Stage]:
        if not (self.context.evaluate or self.holdout):
            return []
        tiers = self.context.model.tiers
        every = dict.fromkeys((tier.name for tier in tiers), ROUNDS_BETWEEN_MODELS)
        if self.job.target:
            every[tiers[0].name] = 1
        return [MakeModel(tier=tier, every=self.job.round.evaluate_every or every[tier.name]) for tier in tiers]

    @property
    def _tries_solved_head(self) -> bool:
        """A job with a target tries one after rounds 1, 2, 4, 8 and so on, unless its preview rules that out."""
        job = self.job
        is_due = self.record.rounds.bit_count() == 1 and self.context.summing.may_pause_rounds
        return bool(job.target and job.train.refit and self.context.evaluate and is_due and most_can_sum(self.record))

    def closing(self, rounds: int) -> list[Stage]:
        """Return the stages that follow so many rounds."""
        length = self.job.rounds if self.job.forever else rounds
        kinds = AFTER_GRADIENT_ROUNDS if self.record.gradient_rounds else CLOSING_STAGES
        stages = [
            stage
            for tier in self.context.model.tiers
            for kind in kinds
            for stage in kind.at_end(tier, self.context, self.scoring, length)
        ]
        return [replace(stage, closing=number) for number, stage in enumerate(stages, 1)]

    @property
    def _devices_score(self) -> bool:
        return bool(self.holdout) and not self.context.evaluate

    @property
    def _scores_checkpoint(self) -> bool:
        return bool(self.job.model.starts_trained and (self.context.evaluate or self.holdout))

    def _first_needed(self, stages: list[Stage]) -> Stage | None:
        return next((stage for stage in stages if stage.is_needed(self.record)), None)

    def _rescoring_before(self, stage: Stage | None) -> Stage | None:
        """The devices that are about to score a candidate first score the model in use, on the same samples."""
        if not (isinstance(stage, Evaluate) and self._devices_score):
            return None
        known = self.record.tiers[stage.tier.name]
        if known.promoted in (None, known.version) or known.rescored == self.record.rounds:
            return None
        return Rescore(tier=stage.tier, closing=stage.closing, in_use=self.context.state.served[stage.tier.name])

    def _target_has_changed(self) -> bool:
        job = self.job
        reached = self.record.entry(self.record.reached or 0)
        if not reached:
            return False
        if not job.target or job.metric not in (None, self.record.metric):
            return True
        return (reached.merit(self.context.model.tiers[0].name) or 0) < job.target
