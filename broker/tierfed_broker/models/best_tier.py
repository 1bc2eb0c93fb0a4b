"""Which of the tiers that a device can run scores best. The wider tier stands unless a narrower one is shown better."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isclose, sqrt

from tierfed.job import Job
from tierfed.schema import Schema
from tierfed.scoring import Score
from tierfed.scoring.metric import FEWEST_SAMPLES, STANDARD_ERRORS, Metric
from tierfed_broker.state.records import RunRecord, TierRecord
from tierfed_broker.status import TierStatus


@dataclass(frozen=True)
class PromotedScores:
    """The scores of the tiers' promoted models, and how far they can be trusted to rank them."""

    scores: Mapping[str, Score] = field(default_factory=dict)
    rounds: Mapping[str, int] = field(default_factory=dict)
    """The round of the model that each score is of."""
    metric: Metric = field(default_factory=lambda: Metric("accuracy"))
    on_test_data: bool = False

    @staticmethod
    def of(tiers: Mapping[str, TierRecord | TierStatus], metric: Metric, on_test_data: bool) -> "PromotedScores":
        """Collect the scores of those tiers that have a promoted model."""
        rounds = {name: tier.promoted for name, tier in tiers.items() if tier.promoted is not None}
        scores = {name: tiers[name].promoted_score for name in rounds}
        return PromotedScores(scores, rounds, metric, on_test_data)

    def best(self, tiers: Sequence[str]) -> str:
        """Return the best of these tiers, which are listed from the widest."""
        widest = tiers[0]
        best = widest
        for tier in tiers[1:]:
            if self._beats(tier, widest) and self._lead(tier, best) > 0:
                best = tier
        return best

    def _beats(self, narrow: str, wide: str) -> bool:
        """Say whether the scores show that the narrow tier is the better one."""
        if narrow not in self.scores or wide not in self.scores:
            return False
        if not _are_on_the_same_samples(self.scores[narrow], self.scores[wide]):
            return False
        lead = self._lead(narrow, wide)
        return lead > 0 and (self.on_test_data or self._is_beyond_chance(lead, self.scores[wide]))

    def _lead(self, tier: str, rival: str) -> float:
        """Return how much better a tier scores than its rival, or 0 if either lacks the metric."""
        value = self.metric.value(self.scores[tier])
        rival_value = self.metric.value(self.scores[rival])
        if value is None or rival_value is None or isclose(value, rival_value):
            return 0.0
        return self.metric.loss(rival_value, value)

    def _is_beyond_chance(self, lead: float, wide: Score) -> bool:
        """Test a lead as the difference of two proportions. Devices hold out few samples, so a small one is noise."""
        samples = _samples_behind(wide, self.metric)
        value = self.metric.value(wide)
        if value is None or samples < FEWEST_SAMPLES:
            return False
        mean = value + lead / 2
        return lead > STANDARD_ERRORS * sqrt(2 * mean * (1 - mean) / samples)


def promoted_scores(record: RunRecord, job: Job, schema: Schema) -> PromotedScores:
    """Collect a run's promoted scores, under its job's metric."""
    # The narrowest tier is scored by the most devices, so its samples say best which metric suits the data.
    scores = [tier.promoted_score for tier in record.tiers.values() if tier.promoted_score != Score()]
    metric = Metric.of(job.metric, schema, scores[-1] if scores else Score())
    return PromotedScores.of(record.tiers, metric, on_test_data=record.scored_by == "gateway")


def _are_on_the_same_samples(first: Score, second: Score) -> bool:
    """Say whether two scores agree in every figure that depends on the samples alone.

    Narrow devices cannot score a wide tier. If their samples are easier, the narrow tier leads although it is no
    better, and no number of samples mends that. Test data can change between two scores too.
    """
    return (
        first.class_sizes() == second.class_sizes()
        and isclose(first.baseline or 0, second.baseline or 0)
        and isclose(first.baseline_rmse or 0, second.baseline_rmse or 0)
    )


def _samples_behind(score: Score, metric: Metric) -> float:
    """Count the samples that a metric rests on. A score with no counts by class does not say, and gives 0."""
    sizes = score.class_sizes()
    if not any(sizes) or metric.name == "rmse":
        return 0
    if metric.label is not None:
        return sizes[metric.label]
    if metric.name == "accuracy":
        return score.count_samples()
    # A mean over the classes is as uncertain as a plain share of this many samples. The rare classes dominate it.
    present = [size for size in sizes if size]
    return len(present) ** 2 / sum(1 / size for size in present)
