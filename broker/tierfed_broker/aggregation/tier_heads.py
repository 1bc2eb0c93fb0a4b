"""Per-tier adaptation: all tiers share the extractor, and each has a head that only its own devices train.

The common head is still averaged. A tier starts from that until one of its devices has trained.
"""

from collections.abc import Mapping

import numpy as np

from tierfed.card import Model, Tier
from tierfed.submodels import slices
from tierfed.submodels.extraction import Submodel
from tierfed.util.arrays import Floats, Indices
from tierfed_broker.aggregation import Optimizer, Update
from tierfed_broker.aggregation.broadcast import BroadcastWeights
from tierfed_broker.aggregation.heterofl import PartitionedAverage


def with_head(weights: Floats, model: Model, tier: Tier, kept: Mapping[str, Floats]) -> Floats:
    """Return the whole model's weights, with the tier's own head if it has one."""
    head = kept.get(f"head/{tier.name}")
    if head is not None:
        weights = weights.copy()
        weights[_head(model, tier)] = head
    return weights


def _head(model: Model, tier: Tier) -> Indices:
    """Return the coordinates of the tier's head in the whole model."""
    return slices.placement(model, tier).locate(np.flatnonzero(slices.shared(model, tier, "head")))


class TierHeads(PartitionedAverage):
    """An aggregator that averages the whole model, and also each tier's head over that tier's devices alone."""

    def __init__(
        self, model: Model, weights: Floats, shares: Mapping[str, float], sent: Floats, kept: dict[str, Floats]
    ) -> None:
        """Start a round from the tiers' heads in `kept`, which `merge` updates in place."""
        super().__init__(model, weights, shares, sent)
        self._kept = kept
        self._trained = set[str]()
        self._tiers = {
            tier.name: PartitionedAverage(
                model, with_head(weights, model, tier, kept), sent=with_head(sent, model, tier, kept)
            )
            for tier in model.tiers
        }

    def start(self, device: str, submodel: Submodel) -> BroadcastWeights:
        return self._tiers[submodel.tier].start(device, submodel)

    def add(self, update: Update) -> None:
        super().add(update)
        self._tiers[update.submodel.tier].add(update)
        self._trained.add(update.submodel.tier)

    def merge(self, optimizer: Optimizer | None = None) -> Floats:
        for name in self._trained:
            head = _head(self._model, self._model.tier(name))
            self._kept[f"head/{name}"] = self._tiers[name].merge()[head]
        return super().merge(optimizer)
