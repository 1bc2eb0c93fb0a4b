"""Whether a tier's newest model goes to the devices. It must beat a trivial answer, and match the model in use."""

from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from tierfed.card import MAIN, Card, Tier
from tierfed.heads.features import FeatureSums
from tierfed.job import Job
from tierfed.schema import Schema
from tierfed.scoring import Score
from tierfed.scoring.metric import Metric, is_telling, triviality
from tierfed_broker.state.gateway_state import GatewayState, TierModel
from tierfed_broker.status import Candidacy


class Evaluate(Protocol):
    """Scores a model on the gateway's test data, as that now stands."""

    path: str | None
    """Where its data lies."""

    def __call__(self, tier: Tier, model: TierModel) -> Score: ...

    def feature_sums(self, tier: Tier, model: TierModel) -> FeatureSums | None:
        """Sum the test samples' features at the input of the head, if they are finite."""


def meets_target(score: Score, job: Job, schema: Schema) -> bool:
    """Say whether a model ends the job. One that may be a trivial answer never does."""
    metric = Metric.of(job.metric, schema, score)
    value = metric.value(score)
    if not job.target or value is None or metric.name == "rmse":
        return False
    return value >= job.target and is_telling(score) and not triviality(score, metric, schema)


@dataclass(frozen=True)
class Promotion:
    """Compares each tier's newest model with the one in use, and promotes it or holds it back."""

    state: GatewayState
    job: Job
    card: Card
    evaluate: Evaluate | None

    def consider_all(self) -> dict[str, Candidacy]:
        """Promote each tier whose newest model deserves it, and say how each has fared."""
        tiers = self.card.models[MAIN].tiers
        return {tier.name: self._consider(tier) for tier in tiers if self.state.record.tiers[tier.name].version}

    def foreseen_objection(self, tier: Tier) -> str | None:
        """Return why the test data will keep a tier's newest model back, for child gateways to follow."""
        if not self.evaluate:
            return None
        _, objection, _ = self._judge(tier)
        return objection

    def note_rescoring(self, name: str, score: Score) -> None:
        """Take the promoted model's score on the present data. Its file keeps the threshold that it has."""
        known = self.state.record.tiers[name]
        if score != Score():
            known.promoted_score = replace(score, threshold=known.promoted_score.threshold)

    def _consider(self, tier: Tier) -> Candidacy:
        known = self.state.record.tiers[tier.name]
        score, objection, decline = self._judge(tier)
        objection = known.withheld or objection
        if not objection:
            promote(self.state, tier.name, self.state.usable[tier.name], known.version, score)
            known.decline = decline
        return Candidacy(round=known.version or 0, score=score.brief(), held_back=objection)

    def _judge(self, tier: Tier) -> tuple[Score, str | None, float]:
        """Return the newest model's score, the objection to it if there is one, and the decline that it would mean.

        Declines add up, or a slow one would pass step by step.
        """
        known = self.state.record.tiers[tier.name]
        if known.promoted == known.version:
            return known.promoted_score, None, known.decline
        score = self._score_newest(tier)
        schema = self.card.data
        if score == Score():
            return score, self._objection_to_no_score(known.promoted_score), known.decline
        metric = Metric.of(self.job.metric, schema, score)
        if reason := triviality(score, metric, schema):
            return score, reason, known.decline
        # The two models are compared by the first of these that both have a value for.
        for measure in (metric, Metric.of(None, schema, score), Metric("accuracy"), Metric("rmse")):
            value = measure.value(score)
            in_use = measure.value(known.promoted_score)
            if value is None or in_use is None:
                continue
            decline = max(0.0, known.decline + measure.loss(value, in_use))
            if decline <= self.job.versions.tolerance + 1e-9:
                return score, None, decline
            reason = f"its {measure.title} is {measure.show(value)}, and the model in use has {measure.show(in_use)}"
            if known.decline:
                reason += ", after earlier declines"
            return score, reason, decline
        return score, None, 0.0

    def _score_newest(self, tier: Tier) -> Score:
        """Return the newest model's score, which is empty if it has none.

        With test data, it and the promoted model are both scored now, so that they are compared on the same samples.
        """
        known = self.state.record.tiers[tier.name]
        if self.evaluate:
            has_promoted = known.promoted is not None
            if has_promoted:
                self.note_rescoring(tier.name, self.evaluate(tier, self.state.served[tier.name]))
            # A child gateway's newest model is its parent's, which takes the place of the one that it has scored.
            if has_promoted or known.scored != known.version or self.state.record.parent:
                known.score = self.evaluate(tier, self.state.usable[tier.name])
                known.scored = known.version
        return known.score if known.scored == known.version else Score()

    def _objection_to_no_score(self, in_use: Score) -> str | None:
        """Return why a model with no score is held back. It passes only where nothing is scored at all."""
        if self.evaluate:
            return "the test data gives it no score, so its outputs may not be finite"
        return None if in_use == Score() else "nobody measured it"


def promote(state: GatewayState, name: str, model: TierModel, round: int | None, score: Score) -> None:
    """Make a model the one that devices are offered."""
    known = state.record.tiers[name]
    state.served[name] = model
    known.promoted = round
    known.promoted_score = score
    known.decline = 0.0
