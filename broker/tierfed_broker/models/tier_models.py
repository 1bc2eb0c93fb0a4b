"""Each tier's newest usable model: making it from the shared weights, and keeping its score."""

from dataclasses import dataclass

from tierfed.card import MAIN, Card, Model, Tier
from tierfed.compression.quantization import FINAL_BITS, quantize
from tierfed.job import Job
from tierfed.scoring import Score
from tierfed.scoring.metric import Metric, class_names
from tierfed.submodels import slices
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation.tier_heads import with_head
from tierfed_broker.models.promotion import Evaluate, meets_target
from tierfed_broker.state.gateway_state import GatewayState, TierModel
from tierfed_broker.status.tiers import Head


@dataclass(frozen=True)
class TierModels:
    """A view of the gateway's state, through which the tiers' models and scores are changed."""

    state: GatewayState
    job: Job
    card: Card
    evaluate: Evaluate | None

    @property
    def model(self) -> Model:
        return self.card.models[MAIN]

    def at_final_precision(self, weights: Floats, in_place: bool = False) -> Floats:
        """Quantize the whole model as it is kept and handed out."""
        return quantize(weights, self.model, max(FINAL_BITS, self.job.compress.weight_bits), in_place)

    def with_tier(self, tier: Tier, own: Floats) -> Floats:
        """Return the whole model, with a tier's own weights in place of its slice. For the widest, that is `own`."""
        placement = slices.placement(self.model, tier)
        if placement.is_whole:
            return own
        weights = self.state.weights.copy()
        placement.put(weights, own)
        return weights

    def newest_weights(self, tier: Tier) -> Floats:
        """Return the tier's fine-tuned weights, or else its slice of the shared model."""
        state = self.state
        if tier.name in state.finishing:
            return state.finishing[tier.name]
        return slices.placement(self.model, tier).take(with_head(state.weights, self.model, tier, state.personal))

    def make_from_shared(self) -> None:
        """Make a model from the shared weights, for each tier that needs no batch-norm calibration."""
        state = self.state
        tiers = [tier for tier in self.model.tiers if not tier.norm_channels]
        if state.record.personal or not tiers:
            return
        for tier in tiers:
            state.usable.pop(tier.name, None)  # The new models take the memory of the old.
        common = self.at_final_precision(state.weights)
        for tier in tiers:
            own = with_head(state.weights, self.model, tier, state.personal)
            weights = common if own is state.weights else self.at_final_precision(own)
            self.make_usable(tier, weights, state.record.rounds, None)

    def make_usable(self, tier: Tier, weights: Floats, version: int, norm: Floats | None) -> None:
        """Keep a tier's slice of these weights as its newest model, and score it if the gateway has test data."""
        self.keep(tier, TierModel(slices.placement(self.model, tier).take(weights), norm), version, "trained")

    def keep(self, tier: Tier, usable: TierModel, version: int, head: Head) -> None:
        """Make this the tier's newest model, and score it if the gateway has test data."""
        known = self.state.record.tiers[tier.name]
        self.state.usable[tier.name] = usable
        known.version = version
        known.head = head
        if self.evaluate:
            self.add_score(tier, self.evaluate(tier, usable))

    def add_score(self, tier: Tier, score: Score) -> None:
        """Enter the score of a tier's newest model, and note whether it meets the job's target."""
        record = self.state.record
        known = record.tiers[tier.name]
        version = known.version or record.rounds
        metric = Metric.of(self.job.metric, self.card.data, score)
        names = class_names(self.card.data) if score.recall else ()
        known.score = score
        known.scored = known.version
        record.scored_by = "gateway" if self.evaluate else "devices"
        record.metric = metric.name
        record.classes = names if len(names) == len(score.recall or ()) else ()  # A group may have other classes.
        record.accuracy[tier.name] = score.accuracy
        record.rmse[tier.name] = score.rmse
        if not version:
            known.first_score = score
            return
        if entry := record.entry(version):
            entry.accuracy[tier.name] = score.accuracy
            entry.rmse[tier.name] = score.rmse
            if metric.name not in ("accuracy", "rmse"):
                entry.metric = entry.metric | {tier.name: metric.value(score)}
            self.state.changed_rounds.add(version)
        if tier == self.model.tiers[0] and meets_target(score, self.job, self.card.data):
            record.reached = record.reached or version
