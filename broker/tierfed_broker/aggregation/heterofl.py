"""HeteroFL's partitioned average (Diao, Ding and Tarokh, ICLR 2021), as running sums.

Each coordinate moves by the weighted mean change of the devices that hold it. The divisor counts holders, not
senders: a value that compression left out comes later by error feedback, and would otherwise count many times over.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from tierfed.card import Model
from tierfed.submodels import slices
from tierfed.submodels.extraction import Submodel, frozen
from tierfed.util.arrays import Array, Floats, Indices, Mask
from tierfed_broker.aggregation import Optimizer, Partial, Update
from tierfed_broker.aggregation.broadcast import BroadcastWeights

_BLOCK = 1 << 16
"""So many values stay in the processor's cache from one operation to the next."""


class PartitionedAverage:
    """The default aggregator, which averages each coordinate over the devices that hold it."""

    def __init__(
        self, model: Model, weights: Floats, shares: Mapping[str, float] | None = None, sent: Floats | None = None
    ) -> None:
        """Start a round's sums at zero.

        With `shares`, each tier is averaged alone, and a coordinate's tiers then count in those proportions.
        Devices start from `sent`, if they get a quantized copy of the weights.
        """
        self._model = model
        self._weights = weights
        self._sent = weights if sent is None else sent
        self._shares = shares or {}
        self._coordinates = cache(lambda submodel: submodel.coordinates(model))
        self._starts: dict[Submodel, BroadcastWeights] = {}
        self._groups = defaultdict[str, _GroupSums](lambda: _GroupSums(len(weights)))

    def start(self, device: str, submodel: Submodel) -> BroadcastWeights:
        if submodel not in self._starts:
            sizes = slices.sizes(self._model, self._model.tier(submodel.tier))
            self._starts[submodel] = BroadcastWeights(self._sent[self._coordinates(submodel)], sizes)
        return self._starts[submodel]

    def add(self, update: Update) -> None:
        change = update.change
        tier = update.submodel.tier
        is_whole_model = change.length == len(self._weights)
        submodel = None if is_whole_model else update.submodel
        sums = self._groups[tier if self._shares else ""]
        factor = update.weight * update.scale
        held_coordinates = None
        if update.labels is not None:
            held = slices.held(self._model, self._model.tier(tier), update.labels)
            change = replace(change, values=change.values * held[change.positions])
            held_coordinates = self._coordinates(update.submodel)[held]
        places = self._coordinates(submodel)[change.positions] if submodel else change.positions
        _add_scaled(sums.changes, places, change.values, np.float32(factor))
        sums.holders.add(update.weight, submodel, held_coordinates)
        if update.stretch != 1:
            sums.stretches.add(update.weight * (update.stretch - 1), submodel, held_coordinates)
        sums.weight += update.weight
        sums.l2_norms[tier] += abs(factor) * change.magnitude * update.stretch

    def add_partial(self, partial: Partial, weight: float, scale: float) -> None:
        sums = self._groups[partial.group if self._shares else ""]
        coordinates = self._coordinates(partial.submodel)
        divisors = weight * partial.divisors
        values = scale * divisors * partial.mean.dense()
        sums.changes[coordinates] += values
        sums.holders.add(divisors, partial.submodel, coordinates)
        sums.weight += float(divisors.max())
        sums.l2_norms[partial.group or partial.submodel.tier] += float(np.linalg.norm(values))

    def partials(self) -> dict[str, tuple[Array, Array]]:
        return {name: sums.mean(self._coordinates) for name, sums in sorted(self._groups.items())}

    def close(self) -> Mapping[str, str]:
        return {}

    def merge(self, optimizer: Optimizer | None = None) -> Floats:
        change, active = combined(self.partials(), self._shares)
        fixed = frozen(self._model, self._model.tiers[0])
        if fixed is not None:
            active = active & ~fixed
        if active.all():
            step = optimizer(change, active) if optimizer else change
            return np.add(self._weights, step, out=change).astype(np.float32, copy=False)
        weights = self._weights.copy()
        weights[active] += optimizer(change[active], active) if optimizer else change[active]
        return weights

    def influence(self) -> dict[str, float]:
        total = sum(self._shares.get(name, 1.0) for name in self._groups)
        return {
            tier: l2_norm / sums.weight * self._shares.get(name, 1.0) / total
            for name, sums in self._groups.items()
            for tier, l2_norm in sums.l2_norms.items()
        }


def _add_scaled(total: Floats, places: Indices | slice, values: Floats, factor: np.float32) -> None:
    """Add `factor * values` to `total` at those places. A slice stands for every place."""
    if isinstance(places, slice):
        for start in range(0, len(values), _BLOCK):
            total[start : start + _BLOCK] += factor * values[start : start + _BLOCK]
    else:
        np.add.at(total, places, factor * values)


def combined(partials: Mapping[str, tuple[Array, Array]], shares: Mapping[str, float]) -> tuple[Array, Mask]:
    """Return each coordinate's mean change over the groups, and whether anyone held it."""
    (mean, divisors), *others = partials.values()
    if not others:
        return mean, divisors > 0
    change, total = np.zeros((2, len(mean)))
    for name, (mean, divisors) in partials.items():
        share = shares.get(name, 1.0)
        change += share * mean
        total += np.where(divisors > 0, share, 0.0)
    held = total > 0
    return change / np.where(held, total, 1), held


class _CoordinateSums:
    """A sum for each coordinate. Devices that hold one submodel share a term, so a sparse update costs little."""

    def __init__(self, length: int) -> None:
        self.used = False
        self._length = length
        self._everywhere = 0.0
        self._by_coordinate: Array | None = None
        self._by_submodel = defaultdict[Submodel, float](float)

    def add(self, value: float | Array, submodel: Submodel | None, only: Indices | None) -> None:
        """Add a value at the coordinates `only`, or else at all of the submodel's, or else everywhere."""
        self.used = True
        if only is not None:
            if self._by_coordinate is None:
                self._by_coordinate = np.zeros(self._length)
            self._by_coordinate[only] += value
        elif submodel:
            self._by_submodel[submodel] += float(value)
        else:
            self._everywhere += float(value)

    def total(self, coordinates: Callable[[Submodel], Indices]) -> Array:
        """Return each coordinate's sum, or one number if it is the same for all."""
        if self._by_coordinate is not None:
            total = self._by_coordinate + self._everywhere
        elif self._by_submodel:
            total = np.full(self._length, self._everywhere)
        else:
            return np.array(self._everywhere)
        for submodel, value in self._by_submodel.items():
            total[coordinates(submodel)] += value
        return total


class _GroupSums:
    """The running sums of one group of devices that is averaged alone."""

    def __init__(self, length: int) -> None:
        self.changes = np.full(length, 0, np.float32)  # Pages that are first read, and then written, fault twice.
        self.holders = _CoordinateSums(length)
        self.stretches = _CoordinateSums(length)
        self.weight = 0.0
        self.l2_norms = defaultdict[str, float](float)
        """For each tier, the weighted sum of its updates' L2 norms."""

    def mean(self, coordinates: Callable[[Submodel], Indices]) -> tuple[Array, Array]:
        """Return each coordinate's mean change, and the total weight of its holders."""
        holders = self.holders.total(coordinates)
        divisors = np.where(holders > 0, holders, 1).astype(np.float32)
        mean = self.changes / divisors
        if self.stretches.used:
            mean *= 1 + self.stretches.total(coordinates) / divisors
        return mean, np.broadcast_to(holders, len(mean))
