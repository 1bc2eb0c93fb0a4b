"""Where a slice lies in a wider vector of weights, kept axis by axis.

A list of coordinates takes eight bytes for each weight, which is twice the weights themselves. This takes a few numbers
for each tensor, and moves most tensors as strided views.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from tierfed.util.arrays import Array, Indices, Mask


@dataclass(frozen=True)
class Block:
    """The part of one tensor that a slice keeps."""

    shape: tuple[int, ...]
    """The tensor's shape in the wider vector."""
    kept: tuple[Indices | range, ...]
    """For each axis, the positions that are kept, in ascending order. A range is the whole axis."""

    @property
    def kept_shape(self) -> tuple[int, ...]:
        return tuple(len(positions) for positions in self.kept)

    @cached_property
    def index(self) -> Any:
        """The index that picks the part out of the tensor. If each axis keeps its first positions, it gives a view."""
        if all(not len(positions) or positions[-1] == len(positions) - 1 for positions in self.kept):
            return (*map(slice, self.kept_shape), ...)
        return np.ix_(*self.kept)

    def locate(self, positions: Indices) -> Indices:
        """Return the places in the tensor of these positions in the part."""
        places = np.zeros_like(positions)
        stride = 1
        for length, kept in zip(self.shape[::-1], self.kept[::-1], strict=True):
            positions, along = np.divmod(positions, len(kept))
            places += (along if isinstance(kept, range) else kept[along]) * stride
            stride *= length
        return places


class Placement:
    """A placement moves values between a slice's vector and a wider one that holds it."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self._starts = np.cumsum([0, *(prod(block.kept_shape) for block in blocks)])
        self._wide_starts = np.cumsum([0, *(prod(block.shape) for block in blocks)])
        self.length = int(self._starts[-1])
        """The number of weights in the slice."""
        self.is_whole = self.length == self._wide_starts[-1]

    def take(self, wide: Array) -> Array:
        """Return the slice's values. A slice that is the whole is not copied: it is then `wide` itself."""
        if self.is_whole:
            return wide
        values = np.empty(self.length, wide.dtype)
        for (tensor, index), part in zip(self._tensors(wide), self._parts(values), strict=True):
            part[...] = tensor[index]
        return values

    def put(self, wide: Array, values: Array) -> None:
        """Write the slice's values into the wider vector."""
        for (tensor, index), part in zip(self._tensors(wide), self._parts(values), strict=True):
            tensor[index] = part

    def add(self, wide: Array, values: Array | float) -> None:
        """Add the slice's values to the wider vector, or add one number throughout the slice."""
        parts = self._parts(np.broadcast_to(values, self.length))
        for (tensor, index), part in zip(self._tensors(wide), parts, strict=True):
            tensor[index] += part

    def mask(self) -> Mask:
        """Mark the slice's weights in the wider vector."""
        is_held = np.zeros(self._wide_starts[-1], bool)
        self.add(is_held, True)
        return is_held

    def locate(self, positions: Indices) -> Indices:
        """Return the places in the wider vector of these ascending positions in the slice."""
        if self.is_whole:
            return positions
        places = np.empty_like(positions)
        borders = np.searchsorted(positions, self._starts)
        for number, block in enumerate(self._blocks):
            within = slice(borders[number], borders[number + 1])
            places[within] = block.locate(positions[within] - self._starts[number]) + self._wide_starts[number]
        return places

    def _tensors(self, wide: Array) -> Iterator[tuple[Array, Any]]:
        for block, start, end in zip(self._blocks, self._wide_starts, self._wide_starts[1:], strict=False):
            yield wide[start:end].reshape(block.shape), block.index

    def _parts(self, values: Array) -> Iterator[Array]:
        for block, start, end in zip(self._blocks, self._starts, self._starts[1:], strict=False):
            yield values[start:end].reshape(block.kept_shape)
