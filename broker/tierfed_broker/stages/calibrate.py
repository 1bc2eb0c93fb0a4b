"""Batch-norm calibration: gathering a tier's statistics at exactly the weights that will be kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tierfed.card import Tier
from tierfed.util.arrays import Floats
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.stage import Scoring, Stage
from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.stages.passes.base import has_met_target
from tierfed_broker.state.records import RunRecord


@dataclass(frozen=True, eq=False, kw_only=True)
class Calibrate(Stage):
    """A pass in which devices only gather statistics. They are committed like those that come with an update."""

    task_kind = "measure"
    tier: Tier

    def __str__(self) -> str:
        return f"gathering norm statistics for {self.tier.name}"

    @classmethod
    def at_end(cls, tier: Tier, context: RunContext, scoring: Scoring, rounds: int) -> list[Self]:
        return [cls(tier=tier)] if tier.norm_channels else []

    def is_needed(self, record: RunRecord) -> bool:
        """The model that met the target keeps the statistics that it was scored with."""
        return not has_met_target(record, self.tier)

    def as_sent(self, weights: Floats, context: RunContext) -> Floats:
        return context.tier_models.at_final_precision(weights)

    def calibrations(self, round: Round, cohort: Sequence[Candidate]) -> dict[str, list[str]]:
        return {member.device: [self.tier.name] for member in cohort}
