"""Gradient rounds, which skew cannot derail. Local steps are what drifts, and these have none.

The cohort first sends the sums of its features, from which the gateway solves each tier's head. Then each device sends
one gradient of those heads' squared error. Both are sums, and so are the same however the data is split.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
from msgspec.structs import replace

from tierfed.card import Tier
from tierfed.heads.layout import HeadLayout
from tierfed.job import Job
from tierfed.protocol.messages import Task, rounded
from tierfed.submodels import slices
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation.muon import Muon
from tierfed_broker.aggregation.solved_heads import least_squares_head
from tierfed_broker.rounds.clipping import Clipping, GradientClipping
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.pass_uploads import PassReader
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.stage import Stage
from tierfed_broker.rounds.uploads import UpdateReader
from tierfed_broker.selection.candidate import Candidate, Demand, Pass
from tierfed_broker.selection.cohort import training_cohort
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.selection.schedules import SCHEDULES
from tierfed_broker.stages.blobs import offered
from tierfed_broker.stages.history import add_to_history
from tierfed_broker.stages.passes.base import QUICK_SAMPLES, held_norm
from tierfed_broker.stages.passes.census import choose_rounds, class_shares, note_classes
from tierfed_broker.stages.passes.heads import keep_solved
from tierfed_broker.state.device_registry import DeviceRegistry
from tierfed_broker.state.gateway_state import TierModel
from tierfed_broker.state.records import RunRecord

RATE = 0.05
USUAL_ROUNDS = 60
"""The first step of a job of so many rounds moves each tensor by `RATE` of its size. A shorter job's are longer."""
LARGEST_RATE = 0.1
PRETRAINED = 0.2
"""A trained model's features are worth keeping, so its steps are shorter by this factor."""
UNIT = 1e-3
"""A device multiplies its summed gradient by this, which keeps it within the range of a masked update."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _HalfOfRound(Stage):
    """Either half of a gradient round. Both have the same cohort, weights and samples."""

    phase = "training"
    calibrates = False

    def demand(self, context: RunContext) -> Demand:
        work = Pass(QUICK_SAMPLES, by_class=True, gradient=True, masked=context.summing.is_masked)
        return Demand("gradient", context.job.compress.density, one_pass=work)

    def devices_needed(self, job: Job) -> int:
        return job.round.quorum or 1

    def quorum(self, job: Job, chosen: int) -> int:
        return job.round.quorum or ceil(min(chosen, job.round.devices) / 2)

    def configure(self, round: Round, member: Candidate, task: Task) -> Task:
        plan = member.plan
        return replace(
            task,
            samples=ceil(QUICK_SAMPLES * plan.work),
            nested=",".join(tier.name for tier in plan.nested),
            norm=offered(round, [held_norm(round.context.state, tier) for tier in (plan.tier, *plan.nested)]),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Probe(_HalfOfRound):
    """The first half: each device sums the features of every tier that it holds."""

    task_kind = "sum"
    reader = PassReader
    precedes_round = True
    is_prelude = True

    def __str__(self) -> str:
        return "the sums for a round"

    def complete(self, record: RunRecord) -> None:
        """`probed` is all that the record needs."""

    def configure(self, round: Round, member: Candidate, task: Task) -> Task:
        return replace(super().configure(round, member, task), features=True)

    def commit(self, round: Round, registry: DeviceRegistry) -> None:
        context = round.context
        record = context.record
        note_cohort(round)
        for tier in context.model.tiers:
            sums = round.sums.features(tier.name)
            context.state.fitted.pop(f"round/{tier.name}", None)
            if not sums:
                continue
            context.state.fitted[f"round/{tier.name}"] = least_squares_head(sums).ravel()
            has_every_class = (sums.counts > 0)[class_shares(context) > 0].all()
            if has_every_class and record.rounds and context.wants_model(record.rounds):
                model = TierModel(
                    slices.placement(context.model, tier).take(round.sent), held_norm(context.state, tier)
                )
                keep_solved(context, tier, model, sums)


@dataclass(frozen=True, eq=False, kw_only=True)
class GradientRound(_HalfOfRound):
    """The second half, which counts as one of the job's rounds: each device sends a gradient, and the gateway steps."""

    task_kind = "gradient"
    reader = UpdateReader
    trains = True
    is_numbered = True

    def __str__(self) -> str:
        return "a round"

    def prelude(self) -> Stage:
        return Probe()

    def prepared(self, candidates: Sequence[Candidate], record: RunRecord) -> list[Candidate]:
        return [member for member in candidates if record.probed.get(member.device) == member.plan.tier.name]

    def draw(self, selection: SelectionContext, context: RunContext) -> list[Candidate]:
        return training_cohort(selection)

    def configure(self, round: Round, member: Candidate, task: Task) -> Task:
        plan = member.plan
        return replace(
            super().configure(round, member, task),
            head=offered(round, [_head_for_round(round.context, tier) for tier in (plan.tier, *plan.nested)]),
            lr=UNIT,
            density=rounded(plan.coding.density),
            bits=plan.coding.bits,
            codec="top-k" if task.table else plan.coding.codec,
        )

    def weighting(self, job: Job) -> str:
        return "equal"  # A gradient is a sum over its samples already.

    def clipping(self, context: RunContext) -> Clipping:
        return GradientClipping(context.record, context.job)

    def fail(self, record: RunRecord) -> None:
        record.probed = {}

    def commit(self, round: Round, registry: DeviceRegistry) -> None:
        context = round.context
        state = context.state
        step = Muon(context.model, state.weights, step_size(context.job, round.position), state.moments)
        state.weights = round.aggregator.merge(step)
        state.finishing = {}
        add_to_history(round, registry)
        registry.clipped(round.sums.clipping.excess)
        choose_rounds(context)


def note_cohort(round: Round) -> None:
    """Note which devices' sums are in a probe, and so who is asked for a gradient."""
    record = round.context.record
    record.probed = {name: assignment.task.tier for name, assignment in sorted(round.accepted.items())}
    for name, decoded in round.sums.uploads.items():
        # A child gateway's devices may all be narrower than its task's tier.
        fullest = max(decoded.features.values(), key=lambda sums: sums.samples, default=None)
        note_classes(record.devices[name], fullest.counts if fullest else np.zeros(0))
        if not fullest:
            del record.probed[name]


def step_size(job: Job, rounds_done: int) -> float:
    """Return the share of its own size by which each tensor moves in a round. It falls along a cosine."""
    first = min(LARGEST_RATE, RATE * (USUAL_ROUNDS / job.rounds) ** 0.5)
    if job.model.starts_trained:
        first *= PRETRAINED
    return float(first * SCHEDULES["cosine"](job.into_cycle(rounds_done) / job.rounds))


def _head_for_round(context: RunContext, tier: Tier) -> Floats:
    """Return the tier's least-squares head. If nobody sent sums for it, the head is zero and gives no gradient."""
    head = context.state.fitted.get(f"round/{tier.name}")
    return np.zeros(HeadLayout.of(context.model, tier).size, np.float32) if head is None else head
