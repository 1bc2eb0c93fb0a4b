"""HeteroFL's partitioned average (Diao, Ding and Tarokh, ICLR 2021), as running sums.

Each coordinate moves by the weighted mean change of the devices that hold it. The divisor counts holders, not
senders: a value that compression left out comes later by error feedback, and would otherwise count many times over.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from itertools import repeat

import numpy as np

from tierfed.card import Model
from tierfed.submodels import slices
from tierfed.submodels.extraction import Submodel, frozen
from tierfed.submodels.placement import Placement
from tierfed.util.arrays import Array, Floats, Indices, Mask, blocks
from tierfed_broker.aggregation import Optimizer, Partial, Update
from tierfed_broker.aggregation.broadcast import BroadcastWeights
from tierfed_broker.aggregation.coordinate_sums import CoordinateSums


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
        self._placement = placement = cache(lambda submodel: submodel.placement(model))
        self._starts: dict[Submodel, BroadcastWeights] = {}
        self._groups = defaultdict[str, _GroupSums](lambda: _GroupSums(len(weights), placement))

    def start(self, device: str, submodel: Submodel) -> BroadcastWeights:
        if submodel not in self._starts:
            sizes = slices.sizes(self._model, self._model.tier(submodel.tier))
            self._starts[submodel] = BroadcastWeights(self._placement(submodel).take(self._sent), sizes)
        return self._starts[submodel]

    def add(self, update: Update) -> None:
        change = update.change
        tier = update.submodel.tier
        sums = self._groups[tier if self._shares else ""]
        factor = update.weight * update.scale
        absent = None
        if update.labels is not None:
            held = slices.held(self._model, self._model.tier(tier), update.labels)
            change = change.with_values(change.values * held[change.positions])
            absent = np.flatnonzero(~held)
        _add_scaled(sums.changes, self._placement(update.submodel), change.positions, change.values, np.float32(factor))
        sums.holders.add(update.weight, update.submodel, absent)
        if update.stretch != 1:
            sums.stretches.add(update.weight * (update.stretch - 1), update.submodel, absent)
        sums.weight += update.weight
        sums.l2_norms[tier] += abs(factor) * change.magnitude * update.stretch

    def add_partial(self, partial: Partial, weight: float, scale: float) -> None:
        sums = self._groups[partial.group if self._shares else ""]
        divisors = weight * partial.divisors
        values = scale * divisors * partial.mean.dense()
        self._placement(partial.submodel).add(sums.changes, values)
        sums.holders.add_each(divisors, partial.submodel)
        sums.weight += float(divisors.max())
        sums.l2_norms[partial.group or partial.submodel.tier] += float(np.linalg.norm(values))

    def partials(self) -> dict[str, tuple[Array, Array]]:
        means = {}
        for name, sums in sorted(self._groups.items()):
            mean = sums.changes.copy()
            sums.divide(mean)
            means[name] = (mean, sums.holders.whole())
        return means

    def close(self) -> Mapping[str, str]:
        return {}

    def merge(self, optimizer: Optimizer | None = None) -> Floats:
        change, active = self._mean_change()
        fixed = frozen(self._model, self._model.tiers[0])
        if fixed is not None:
            active &= ~fixed
        if optimizer:
            optimizer(change, active)
        for block in blocks(len(change)):
            change[block] += self._weights[block]
            if not active[block].all():
                np.copyto(change[block], self._weights[block], where=~active[block])
        return change

    def _mean_change(self) -> tuple[Floats, Mask]:
        """Return each coordinate's mean change, and whether anyone held it. The mean may take the place of the sums."""
        if len(self._groups) > 1:
            return combined(self.partials(), self._shares)
        (sums,) = self._groups.values()
        mean = sums.changes
        del sums.changes
        return mean, sums.divide(mean)

    def influence(self) -> dict[str, float]:
        total = sum(self._shares.get(name, 1.0) for name in self._groups)
        return {
            tier: l2_norm / sums.weight * self._shares.get(name, 1.0) / total
            for name, sums in self._groups.items()
            for tier, l2_norm in sums.l2_norms.items()
        }


def _add_scaled(
    total: Floats, placement: Placement, positions: Indices | slice, values: Floats, factor: np.float32
) -> None:
    """Add `factor * values` to `total`, at these positions of a slice. Python's `slice` stands for all of them."""
    if not isinstance(positions, slice):
        np.add.at(total, placement.locate(positions), factor * values)
    elif placement.is_whole:
        for block in blocks(len(values)):
            part = total[block]
            part += factor * values[block]
    else:
        placement.add(total, factor * values)


def combined(partials: Mapping[str, tuple[Array, Array]], shares: Mapping[str, float]) -> tuple[Floats, Mask]:
    """Return each coordinate's mean change over the groups, and whether anyone held it."""
    (first, divisors), *others = partials.values()
    if not others:
        return first, divisors > 0
    change = np.empty(len(first), np.float32)
    held = np.empty(len(first), bool)
    for block in blocks(len(first)):
        weighted, total = np.zeros((2, block.stop - block.start))
        for name, (mean, divisors) in partials.items():
            share = shares.get(name, 1.0)
            weighted += share * mean[block]
            total += np.where(divisors[block] > 0, share, 0.0)
        held[block] = total > 0
        change[block] = weighted / np.where(held[block], total, 1)
    return change, held


class _GroupSums:
    """The running sums of one group of devices that is averaged alone."""

    def __init__(self, length: int, placement: Callable[[Submodel], Placement]) -> None:
        self.changes = np.full(length, 0, np.float32)  # Pages that are first read, and then written, fault twice.
        self.holders = CoordinateSums(length, placement)
        self.stretches = CoordinateSums(length, placement)
        self.weight = 0.0
        self.l2_norms = defaultdict[str, float](float)
        """For each tier, the weighted sum of its updates' L2 norms."""

    def divide(self, changes: Floats) -> Mask:
        """Turn the summed changes into their mean, in place. Return the coordinates that anyone held."""
        held = np.empty(len(changes), bool)
        stretches = self.stretches.in_blocks() if self.stretches.used else repeat(None)
        for block, holders, stretch in zip(blocks(len(changes)), self.holders.in_blocks(), stretches, strict=False):
            held[block] = holders > 0
            divisors = np.where(holders > 0, holders, 1).astype(np.float32)
            changes[block] /= divisors
            if stretch is not None:
                changes[block] *= 1 + stretch / divisors
        return held
