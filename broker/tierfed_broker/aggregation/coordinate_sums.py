"""A sum for each coordinate of the model, such as the total weight of the devices that hold it."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from tierfed.submodels.extraction import Submodel
from tierfed.submodels.placement import Placement
from tierfed.util.arrays import Array, Indices, blocks

_ROUNDING = 1e-12


class CoordinateSums:
    """Devices that hold one submodel share a term, so a sparse update costs little."""

    def __init__(self, length: int, placement: Callable[[Submodel], Placement]) -> None:
        self.used = False
        self._length = length
        self._placement = placement
        self._everywhere = 0.0
        self._by_submodel = defaultdict[Submodel, float](float)
        self._by_coordinate: Array | None = None
        self._rounding = 0.0
        """The most that may be left where all that was added has been taken away again, in another order."""

    def add(self, value: float, submodel: Submodel, absent: Indices | None = None) -> None:
        """Add one number at all of the submodel's coordinates, except at the positions in it that are `absent`."""
        self.used = True
        placement = self._placement(submodel)
        if placement.is_whole:
            self._everywhere += value
        else:
            self._by_submodel[submodel] += value
        if absent is not None:
            self._own_terms()[placement.locate(absent)] -= value
            self._rounding += _ROUNDING * abs(value)

    def add_each(self, values: Array, submodel: Submodel) -> None:
        """Add a number of its own at each of the submodel's coordinates."""
        self.used = True
        self._placement(submodel).add(self._own_terms(), values)

    def in_blocks(self) -> Iterator[Array]:
        """Yield the sums of each of the model's `blocks`, or one number for a block if it is the same for all."""
        terms = [(value, self._packed_mask(submodel)) for submodel, value in self._by_submodel.items()]
        for block in blocks(self._length):
            total = np.array(self._everywhere)
            for value, mask in terms:
                total = total + value * np.unpackbits(mask[block.start // 8 :], count=block.stop - block.start)
            if self._by_coordinate is not None and self._by_coordinate[block].any():
                total = total + self._by_coordinate[block]
                total[np.abs(total) <= self._rounding] = 0
            yield total

    def whole(self) -> Array:
        """Return every coordinate's sum."""
        total = np.empty(self._length)
        for block, sums in zip(blocks(self._length), self.in_blocks(), strict=True):
            total[block] = sums
        return total

    def _own_terms(self) -> Array:
        """Return each coordinate's own term. Pages that stay zero take no memory, so a few rows cost little."""
        if self._by_coordinate is None:
            self._by_coordinate = np.zeros(self._length)
        return self._by_coordinate

    def _packed_mask(self, submodel: Submodel) -> Array:
        """Mark the submodel's coordinates, with a bit for each."""
        return np.packbits(self._placement(submodel).mask())
