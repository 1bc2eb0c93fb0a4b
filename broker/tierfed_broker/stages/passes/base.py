"""What the stages share in which every device that can run a tier forward goes once over its samples."""

from dataclasses import dataclass
from math import ceil
from typing import ClassVar

from msgspec.structs import replace

from tierfed.card import Tier
from tierfed.protocol.messages import Task
from tierfed.submodels import slices
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation.exact_norms import plain_norms
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.pass_uploads import PassReader
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.stage import Stage
from tierfed_broker.rounds.uploads import UploadReader
from tierfed_broker.selection.candidate import Candidate, Demand, Pass
from tierfed_broker.selection.cohort import summing_cohort
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.stages.blobs import offered
from tierfed_broker.state.gateway_state import GatewayState, TierModel
from tierfed_broker.state.records import RunRecord

SUMMING_COHORT = 64
"""So many devices are asked for their sums, unless a round's cohort is larger."""
QUICK_SAMPLES = 64
"""The samples that a device takes for a gradient round, and for the passes between rounds."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PassStage(Stage):
    """A pass over one tier as the shared model has it, with the statistics that gradient rounds hold."""

    task_kind = "sum"
    reader: ClassVar[type[UploadReader]] = PassReader
    calibrates = False
    tier: Tier

    def work(self, context: RunContext) -> Pass:
        return Pass(self.samples(context))

    def samples(self, context: RunContext) -> int:
        return context.job.train.norm_samples if self.closing else QUICK_SAMPLES

    def norm(self, context: RunContext) -> Floats | None:
        """Return the batch-norm statistics to run with."""
        return held_norm(context.state, self.tier)

    def demand(self, context: RunContext) -> Demand:
        return Demand(self.task_kind, context.job.compress.density, self.tier, one_pass=self.work(context))

    def draw(self, selection: SelectionContext, context: RunContext) -> list[Candidate]:
        return summing_cohort(selection, SUMMING_COHORT)

    def as_sent(self, weights: Floats, context: RunContext) -> Floats:
        if self.closing:
            return context.tier_models.at_final_precision(weights)
        return super().as_sent(weights, context)

    def configure(self, round: Round, member: Candidate, task: Task) -> Task:
        samples = ceil(self.samples(round.context) * member.plan.work)
        return replace(task, samples=samples, norm=offered(round, [self.norm(round.context)]))

    def model_sent(self, round: Round) -> TierModel:
        """Return the tier's model as the round's devices ran it."""
        return TierModel(slices.placement(round.context.model, self.tier).take(round.sent), self.norm(round.context))


@dataclass(frozen=True, eq=False, kw_only=True)
class FinishedPassStage(PassStage):
    """A pass over a tier's newest usable model."""

    def is_needed(self, record: RunRecord) -> bool:
        return record.tiers[self.tier.name].version == record.rounds > 0 and most_can_sum(record)

    def norm(self, context: RunContext) -> Floats | None:
        return context.state.usable[self.tier.name].norm

    def weights(self, context: RunContext) -> Floats:
        return context.tier_models.with_tier(self.tier, context.state.usable[self.tier.name].weights)

    def as_sent(self, weights: Floats, context: RunContext) -> Floats:
        return weights  # A finished model is quantized already.


def most_can_sum(record: RunRecord) -> bool:
    """Say whether most samples lie on devices whose clients send sums. Otherwise those would not be the fleet's."""
    reports = [device.report for device in record.devices.values() if not device.excluded]
    able = sum(report.samples for report in reports if report.knows("sum"))
    return 2 * able > sum(report.samples for report in reports)


def all_can_sum(record: RunRecord) -> bool:
    """Say whether every device with samples, online or asleep, runs whole tiers in a client that sends sums."""
    devices = record.devices.values()
    present = (device for device in devices if (device.online or device.sleeps) and not device.excluded)
    return all(device.report.knows("sum") and not device.split for device in present if device.report.samples)


def has_met_target(record: RunRecord, tier: Tier) -> bool:
    """Say whether this tier's newest model is the one that met the job's target, whose answers must now stay."""
    is_widest = tier.width == max(known.width for known in record.tiers.values())
    return is_widest and record.reached == record.rounds


def held_norm(state: GatewayState, tier: Tier) -> Floats | None:
    """Return the batch-norm statistics with which gradient rounds run a tier."""
    if not tier.norm_channels:
        return None
    return state.fitted.get(f"norm/{tier.name}", plain_norms(tier)).reshape(2, -1)
