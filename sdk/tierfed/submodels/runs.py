"""A slice's coordinates as runs, which take no memory for each weight: the widest tier is one run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from math import prod

import numpy as np

from tierfed.card import Model, Tensor
from tierfed.submodels.slices import kept_positions
from tierfed.util.arrays import Array, Indices, Mask

EDGE = np.dtype("<u4")


@dataclass(frozen=True, eq=False)
class Runs:
    """Ascending coordinates of a model's flat vector, as runs of consecutive ones."""

    edges: Array = field(default_factory=lambda: np.zeros(0, EDGE))
    """Where each run starts, and then where it stops. No run is empty, and no two touch."""

    @staticmethod
    def of(coordinates: Array) -> "Runs":
        """Describe these ascending coordinates."""
        if not len(coordinates):
            return Runs()
        lasts = np.flatnonzero(np.diff(coordinates) != 1)
        starts = coordinates[np.append(0, lasts + 1)]
        stops = coordinates[np.append(lasts, -1)] + 1
        return Runs(np.column_stack([starts, stops]).astype(EDGE).ravel())

    @staticmethod
    def of_slice(model: Model, units: Mapping[str, Indices], tensors: Collection[Tensor] | None = None) -> "Runs":
        """Describe the slice that keeps these units of each group, or only its part in some `tensors`."""
        parts = [np.zeros(0, EDGE)]
        start = 0
        for tensor in model.tensors:
            if tensors is None or tensor in tensors:
                parts.append(_edges_within(tensor.shape, kept_positions(model, tensor, units)) + EDGE.type(start))
            start += tensor.size
        edges = np.concatenate(parts)
        touching = np.flatnonzero(edges[1:] == edges[:-1])
        return Runs(np.delete(edges, np.concatenate([touching, touching + 1])))

    def __len__(self) -> int:
        return int(self._lengths.sum())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Runs) and np.array_equal(self.edges, other.edges)

    def __or__(self, other: "Runs") -> "Runs":
        edges = np.union1d(self.edges, other.edges)
        is_covered = self._has(edges) | other._has(edges)
        return Runs(edges[np.diff(is_covered, prepend=False)])

    def coordinates(self) -> Indices:
        """Return every coordinate."""
        lengths = self._lengths
        skipped = self.edges[::2].astype(np.int64) - (np.cumsum(lengths) - lengths)
        coordinates: Indices = np.repeat(skipped, lengths)
        coordinates += np.arange(len(coordinates))
        return coordinates

    def among(self, other: "Runs") -> Mask:
        """Mark those of these coordinates that the other runs also have."""
        edges = np.union1d(self.edges, other.edges)
        starts = edges[:-1]
        is_own = self._has(starts)
        return np.repeat(other._has(starts[is_own]), np.diff(edges)[is_own].astype(np.intp))

    @property
    def _lengths(self) -> Array:
        lengths: Array = (self.edges[1::2] - self.edges[::2]).astype(np.intp)
        return lengths

    def _has(self, coordinates: Array) -> Mask:
        """A coordinate lies within a run if an odd number of edges are at or before it."""
        return (np.searchsorted(self.edges, coordinates, side="right") & 1).astype(bool)


def _edges_within(shape: tuple[int, ...], kept: list[Indices]) -> Array:
    """Return the edges of the runs in one tensor, which keeps these positions along each axis."""
    narrowed = [axis for axis, positions in enumerate(kept) if len(positions) < shape[axis]]
    if not narrowed:
        return np.array([0, prod(shape)] if prod(shape) else [], EDGE)
    last = narrowed[-1]
    rows = np.zeros(1, EDGE)
    for length, positions in zip(shape[:last], kept, strict=False):
        rows = (rows[:, None] * length + positions.astype(EDGE)).ravel()
    edges: Array = (rows[:, None] * shape[last] + Runs.of(kept[last]).edges) * prod(shape[last + 1 :])
    return edges.astype(EDGE, copy=False).ravel()
