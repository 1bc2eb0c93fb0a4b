"""The stages that change weights: the job's rounds, and fine-tuning each narrow tier by itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, cos, pi
from typing import Self

import numpy as np
from msgspec.structs import replace

from tierfed.card import Tier
from tierfed.job import Job
from tierfed.protocol.messages import Task, rounded
from tierfed.submodels import slices
from tierfed.submodels.extraction import Submodel
from tierfed.util.arrays import Floats, Mask
from tierfed.workload import constants_lacking
from tierfed_broker.aggregation.fedopt import ServerOptimizer
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.stage import Scoring, Stage
from tierfed_broker.rounds.uploads import UpdateReader
from tierfed_broker.selection.candidate import Candidate, Demand
from tierfed_broker.selection.cohort import training_cohort
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.selection.schedules import device_factor, retained, round_density, share_of_lr
from tierfed_broker.stages.history import add_to_history
from tierfed_broker.stages.passes.census import choose_rounds
from tierfed_broker.state.device_registry import DeviceRegistry
from tierfed_broker.state.records import RunRecord


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingStage(Stage):
    """A stage in which devices take local steps and send their updates."""

    task_kind = "train"
    reader = UpdateReader
    trains = True
    takes_steps = True

    def lr_share(self, round: Round) -> float:
        """Return the share of `train.lr` at which the round trains."""
        raise NotImplementedError

    def density(self, round: Round) -> float:
        """Return the share of their updates that the round's devices send, before each gets its own."""
        return round.context.job.compress.density

    def draw(self, selection: SelectionContext, context: RunContext) -> list[Candidate]:
        return training_cohort(selection)

    def quorum(self, job: Job, chosen: int) -> int:
        return ceil(min(chosen, job.round.devices) / 2)

    def configure(self, round: Round, member: Candidate, task: Task) -> Task:
        job = round.context.job
        plan = member.plan
        lr_share = self.lr_share(round)
        if job.score.lr:
            lr_share *= 1 + max(member.score, job.score.floor)
        curved = []
        if job.compress.curvature and round.position and plan.coding.density < 1 and not task.table:
            curved = round.context.sketches.layers_to_curve(member.device, np.random.default_rng(task.seed))
        return replace(
            task,
            alone=self.tier is not None,
            epochs=plan.epochs,
            steps=plan.steps,
            lr=rounded(plan.lr * lr_share * device_factor(job, member.device, plan)),
            optimizer=plan.descent.optimizer,
            momentum=plan.descent.momentum,
            beta2=plan.descent.beta2,
            decay=job.train.weight_decay,
            clip=job.train.clip,
            proximal=plan.descent.proximal,
            nested=",".join(tier.name for tier in plan.nested),
            distil=bool(plan.nested) and job.slicing.distil,
            mask_loss=job.train.masked_loss,
            mask_rows=job.round.masked_rows,
            density=rounded(plan.coding.density),
            bits=plan.coding.bits,
            codec="top-k" if task.table else plan.coding.codec,
            feedback=rounded(retained(job, self.density(round))),
            curved=",".join(map(str, curved)),
        )

    def commit(self, round: Round, registry: DeviceRegistry) -> None:
        round.sums.clipping.remember()
        registry.clipped(round.sums.clipping.excess)


@dataclass(frozen=True, eq=False, kw_only=True)
class Train(TrainingStage):
    """One of the job's rounds, in which devices of all tiers train the shared model."""

    phase = "training"
    is_numbered = True

    def __str__(self) -> str:
        return "a round"

    def lr_share(self, round: Round) -> float:
        return share_of_lr(round.context.job, round.position)

    def density(self, round: Round) -> float:
        return round_density(round.context.job, round.position)

    def demand(self, context: RunContext) -> Demand:
        return Demand(self.task_kind, round_density(context.job, context.record.rounds))

    def devices_needed(self, job: Job) -> int:
        return job.round.quorum or 1

    def draw(self, selection: SelectionContext, context: RunContext) -> list[Candidate]:
        draws_tiers = context.job.slicing.assignment == "per-round"
        return training_cohort(selection, context.model if draws_tiers else None)

    def quorum(self, job: Job, chosen: int) -> int:
        return job.round.quorum or super().quorum(job, chosen)

    def submodel(self, round: Round, member: Candidate) -> Submodel:
        tier = member.plan.tier
        slicing = round.context.job.slicing
        is_whole = tier == round.context.model.tiers[0]
        if slicing.units == "prefix" or is_whole or member.report.runs_tables or tier.cut:
            return Submodel(tier.name)
        key = round.position * slicing.stride if slicing.units == "rolling" else round.seed_for(member.device)
        return Submodel(tier.name, slicing.units, key % 2**32)

    def calibrations(self, round: Round, cohort: Sequence[Candidate]) -> dict[str, list[str]]:
        """Have each member calibrate its own tier, and the next wider members a tier that has nobody in the cohort.

        Batch-norm statistics belong to one width, and need a device that holds its prefix. The C client can cover only
        its own tier. A device that runs only the first layers covers none, since that would double its exchanges.
        """
        if not (round.position and round.context.wants_model(round.position)):
            return {}
        able = [
            member for member in cohort if self.submodel(round, member).rule == "prefix" and not member.plan.tier.cut
        ]
        duties: dict[str, list[str]] = {member.device: [] for member in able}
        for tier in round.context.model.tiers:
            holders = [member for member in able if tier.norm_channels and _can_calibrate(member, tier)]
            narrowest = min((member.plan.tier.width for member in holders), default=None)
            for member in holders:
                if member.plan.tier.width == narrowest:
                    duties[member.device].append(tier.name)
        return duties

    def takes_effect(self, record: RunRecord) -> bool:
        """Leave the updates out if the weights that were sent have met the target, so that the job ends with those."""
        return not record.reached

    def commit(self, round: Round, registry: DeviceRegistry) -> None:
        context = round.context
        state = context.state

        def server_step(change: Floats, active: Mask) -> None:
            context.sketches.follow(change, active)
            ServerOptimizer(context.job.server, state.moments)(change, active)

        state.weights = round.aggregator.merge(server_step)
        state.traces |= round.sums.sketched
        state.finishing = {}
        add_to_history(round, registry)
        if context.wants_model(state.record.rounds):
            context.tier_models.make_from_shared()
        choose_rounds(context)
        super().commit(round, registry)


@dataclass(frozen=True, eq=False, kw_only=True)
class FineTune(TrainingStage):
    """A round in which one narrow tier trains by itself, on its own copy of its weights."""

    phase = "finishing"
    tier: Tier
    rate: float
    """The share of `train.lr` at which it trains."""

    def __str__(self) -> str:
        return f"finishing {self.tier.name}"

    @classmethod
    def at_end(cls, tier: Tier, context: RunContext, scoring: Scoring, rounds: int) -> list[Self]:
        if tier == context.model.tiers[0]:
            return []
        slicing = context.job.slicing
        count = ceil(round(slicing.finish * rounds, 6))
        return [cls(tier=tier, rate=slicing.finish_lr * (1 + cos(pi * step / count)) / 2) for step in range(count)]

    def lr_share(self, round: Round) -> float:
        return self.rate

    def as_sent(self, weights: Floats, context: RunContext) -> Floats:
        """Keep only the tier's slice, among zeros. Pages that are never written take no memory."""
        placement = slices.placement(context.model, self.tier)
        sent = np.zeros(len(weights), np.float32)
        placement.put(sent, placement.take(super().as_sent(weights, context)))
        return sent

    def commit(self, round: Round, registry: DeviceRegistry) -> None:
        context = round.context
        merged = round.aggregator.merge()
        own = slices.placement(context.model, self.tier).take(merged)
        context.state.finishing[self.tier.name] = own
        if not self.tier.norm_channels:
            models = context.tier_models
            final = models.at_final_precision(merged, in_place=own is not merged)
            models.make_usable(self.tier, final, context.record.rounds, None)
        super().commit(round, registry)


def _can_calibrate(member: Candidate, tier: Tier) -> bool:
    own = member.plan.tier
    if member.report.runs_tables or own.name == tier.name:
        return own.name == tier.name
    return own.width >= tier.width and constants_lacking(tier, member.report) <= member.room
