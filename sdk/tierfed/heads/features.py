"""Sums of the features at a head's input. Those of a fleet equal those of its pooled data, however that is split.

See Fed3R (Fanì et al., ICML 2024) and CCVR (Luo et al., NeurIPS 2021).
"""

import struct
from dataclasses import dataclass

import numpy as np

from tierfed.errors import ProtocolError
from tierfed.heads.layout import HeadLayout
from tierfed.heads.sampling import FEWEST_SUMMED
from tierfed.util.arrays import Array

LEVELS = 127
"""A correlation that travels in one byte is a multiple of one over this."""
_PRESENT = struct.Struct("<I")


@dataclass(frozen=True)
class FeatureSums:
    """Each class's count and mean features, and the scatter of all samples around their classes' means."""

    counts: Array
    means: Array
    """A row for each class, which is zero if it has no samples."""
    scatter: Array
    """The sum of `d dᵀ`, where `d` is a sample's features less the mean of its class."""

    @classmethod
    def of(cls, features: Array, labels: Array, classes: int) -> "FeatureSums":
        """Sum the folded features of some samples."""
        counts = np.bincount(labels, minlength=classes).astype(np.float64)
        totals = np.zeros((classes, features.shape[1]))
        np.add.at(totals, labels, features)
        means = _divided(totals, counts)
        return cls(counts, means, _gram(features - means[labels], np.ones(len(labels))))

    @property
    def samples(self) -> float:
        return float(self.counts.sum())

    @property
    def magnitude(self) -> float:
        """The root mean square of the length of a sample's features."""
        return float(np.sqrt((self.scatter.trace() + self.counts @ np.square(self.means).sum(axis=1)) / self.samples))

    def __add__(self, other: "FeatureSums") -> "FeatureSums":
        """Pool two sets of samples. The scatter includes the gap between the two means of each class."""
        counts = self.counts + other.counts
        gaps = other.means - self.means
        shares = _divided(other.counts[:, None], counts)
        scatter = self.scatter + other.scatter + _gram(gaps, self.counts * shares[:, 0])
        return FeatureSums(counts, self.means + shares * gaps, scatter)

    def scaled(self, factor: float) -> "FeatureSums":
        """Return the sums in which each sample counts so many times."""
        return FeatureSums(factor * self.counts, self.means, factor * self.scatter)

    def vector(self) -> Array:
        """Return numbers that add up over devices: the counts, each class's sums, and the lower half of `Σ f fᵀ`."""
        squares = self.scatter + _gram(self.means, self.counts)
        totals = self.counts[:, None] * self.means
        return np.concatenate([self.counts, totals.ravel(), squares[np.tril_indices(len(squares))]])

    @staticmethod
    def vector_length(layout: HeadLayout) -> int:
        return layout.size + layout.folded * (layout.folded + 1) // 2

    @classmethod
    def from_vector(cls, vector: Array, layout: HeadLayout) -> "FeatureSums":
        counts, totals, half = np.split(vector, [layout.classes, layout.size])
        means = _divided(totals.reshape(layout.classes, -1), counts)
        squares = np.zeros((layout.folded, layout.folded))
        squares[np.tril_indices(layout.folded)] = half
        return cls(counts, means, squares + np.tril(squares, -1).T - _gram(means, counts))

    def encode(self, brief: bool = False) -> bytes:
        """Encode the classes that have samples, the scatter's diagonal, and the correlations below it.

        If `brief`, each correlation takes one byte.
        """
        present = np.flatnonzero(self.counts)
        rows = np.column_stack([present, self.counts[present], self.means[present]])
        diagonal = np.maximum(self.scatter.diagonal(), 0)
        spreads = np.sqrt(np.where(diagonal > 0, diagonal, 1))
        correlations = (self.scatter / np.outer(spreads, spreads))[np.tril_indices(len(diagonal), -1)].clip(-1, 1)
        tail = np.rint(LEVELS * correlations).astype("i1") if brief else correlations.astype("<f4")
        return b"".join(
            [_PRESENT.pack(len(present)), np.append(rows, diagonal).astype("<f4").tobytes(), tail.tobytes()]
        )

    @staticmethod
    def size(layout: HeadLayout, classes: int, brief: bool = False) -> int:
        """Return the bytes of the sums of a device that has so many classes."""
        features = layout.folded
        pairs = features * (features - 1) // 2
        return _PRESENT.size + 4 * (classes * (2 + features) + features) + (pairs if brief else 4 * pairs)

    @classmethod
    def decode(cls, section: bytes, layout: HeadLayout, is_one_device: bool = True) -> "FeatureSums":
        """Decode and check the sums. The section's size tells how the correlations are written."""
        features = layout.folded
        (present,) = _PRESENT.unpack_from(section.ljust(_PRESENT.size, b"\xff"))
        brief = len(section) == cls.size(layout, present, brief=True)
        if len(section) != cls.size(layout, present, brief):
            raise ProtocolError(f"the feature sums are not those of {features} features")
        floats = np.frombuffer(section, "<f4", present * (2 + features) + features, _PRESENT.size)
        tail = np.frombuffer(section, "i1" if brief else "<f4", offset=_PRESENT.size + floats.nbytes)
        if not (np.isfinite(floats).all() and np.isfinite(tail).all()):
            raise ProtocolError("the feature sums are not finite")
        rows = floats[:-features].reshape(present, 2 + features).astype(np.float64)
        diagonal = floats[-features:].astype(np.float64)
        labels = rows[:, 0]
        has_labels = np.isin(labels, np.arange(layout.classes)).all() and (np.diff(labels) > 0).all()
        has_counts = (rows[:, 1] >= FEWEST_SUMMED if is_one_device else rows[:, 1] > 0).all()
        if not (has_labels and has_counts and (diagonal >= 0).all()):
            raise ProtocolError("the feature sums have a class, a count or a variance that is not possible")

        by_class = np.zeros((layout.classes, 1 + features))
        by_class[labels.astype(np.int64)] = rows[:, 1:]
        lower = np.zeros((features, features))
        lower[np.tril_indices(features, -1)] = (tail / LEVELS if brief else tail).clip(-1, 1)
        spreads = np.sqrt(diagonal)
        scatter = (np.eye(features) + lower + lower.T) * np.outer(spreads, spreads)
        return cls(by_class[:, 0], by_class[:, 1:], scatter)


def _divided(rows: Array, counts: Array) -> Array:
    """Divide each row by its count, and leave it as it is where that is zero."""
    quotients: Array = rows / np.where(counts > 0, counts, 1)[:, None]
    return quotients


def _gram(rows: Array, weights: Array) -> Array:
    """Return the weighted sum of each row's outer product. Unlike a matrix product, einsum starts no BLAS threads."""
    used = weights > 0
    gram: Array = np.einsum("ni,nj->ij", weights[used, None] * rows[used], rows[used])
    return gram
