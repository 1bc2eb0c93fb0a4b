"""Which units a narrow tier trains in one task: the first (HeteroFL), a rolling window (FedRolex), or a random set
(federated dropout). docs/protocol.md specifies each rule for other clients.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tierfed.card import Model, Tier
from tierfed.submodels import slices
from tierfed.util.arrays import Array, Indices, Mask


def mix(numbers: Array) -> Array:
    """MurmurHash3's finalizer: one-to-one on uint32, so that no two units tie."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        numbers = (numbers ^ (numbers >> np.uint32(shift))) * np.uint32(factor)
    return numbers


RULES: dict[str, Callable[[Indices, int, int], Array]] = {
    "prefix": lambda units, key, group: units,
    "rolling": lambda units, key, group: (units + key) % len(units),
    "random": lambda units, key, group: mix(mix(np.array([key ^ group], np.uint32)) ^ units.astype(np.uint32)),
}
"""From a group's units, a key and the group's place in the card to ranks. A tier keeps the lowest."""


class Submodel(NamedTuple):
    tier: str
    rule: str = "prefix"
    key: int = 0

    def units(self, model: Model) -> dict[str, Indices]:
        kept = model.tier(self.tier).groups
        return {
            group: np.sort(np.argsort(RULES[self.rule](np.arange(size), self.key, place))[: kept[group]])
            for place, (group, size) in enumerate(model.groups.items())
        }

    def coordinates(self, model: Model) -> Indices:
        """For each weight of the tier, its place in the whole model."""
        if self.rule == "prefix":
            return slices.prefix(model, model.tier(self.tier))
        return slices.coordinates(model, self.units(model))


def frozen(model: Model, tier: Tier) -> Mask | None:
    """The tier's weights that training leaves as they are, if there are any."""
    roles = [tensor.role == "frozen" for tensor in model.tensors]
    if not any(roles):
        return None
    return np.repeat(roles, slices.sizes(model, tier))
