"""Which units a narrow tier trains in one task: the first (HeteroFL), a rolling window (FedRolex), or a random set
(federated dropout). docs/protocol.md specifies each rule for other clients.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tierfed.card import Model, Tier
from tierfed.submodels import slices
from tierfed.submodels.placement import Placement
from tierfed.util.arrays import Array, Indices, Mask


def mix(numbers: Array) -> Array:
    """Hash numbers with MurmurHash3's finalizer. It is one-to-one on uint32, so that no two units tie."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        numbers = (numbers ^ (numbers >> np.uint32(shift))) * np.uint32(factor)
    return numbers


RULES: dict[str, Callable[[Indices, int, int], Array]] = {
    "prefix": lambda units, key, group: units,
    "rolling": lambda units, key, group: (units + key) % len(units),
    "random": lambda units, key, group: mix(mix(np.array([key ^ group], np.uint32)) ^ units.astype(np.uint32)),
}
"""Each rule ranks a group's units, given a key and the group's place in the card. A tier keeps the lowest ranks."""


class Submodel(NamedTuple):
    """The part of the model that one task trains: a tier, and the rule and key that pick its units."""

    tier: str
    rule: str = "prefix"
    key: int = 0

    def units(self, model: Model) -> dict[str, Indices]:
        """Return the units that the submodel keeps of each group, in ascending order."""
        kept = model.tier(self.tier).groups
        units = {}
        for place, (group, size) in enumerate(model.groups.items()):
            ranks = RULES[self.rule](np.arange(size), self.key, place)
            units[group] = np.sort(np.argsort(ranks)[: kept[group]])
        return units

    def placement(self, model: Model) -> Placement:
        """Return where the submodel lies in the whole model."""
        if self.rule == "prefix":
            return slices.placement(model, model.tier(self.tier))
        return slices.placement_of_units(model, self.units(model))

    def coordinates(self, model: Model) -> Indices:
        """Return, for each weight of the tier, its place in the whole model."""
        if self.rule == "prefix":
            return slices.prefix(model, model.tier(self.tier))
        return slices.coordinates(model, self.units(model))


def frozen(model: Model, tier: Tier) -> Mask | None:
    """Mark the tier's weights that training leaves as they are. Return None if there are none."""
    roles = [tensor.role == "frozen" for tensor in model.tensors]
    if not any(roles):
        return None
    return np.repeat(roles, slices.sizes(model, tier))
