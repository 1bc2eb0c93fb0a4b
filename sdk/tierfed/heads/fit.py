"""How well a head fits devices' samples: its right answers, and its cross-entropy with the logits at several scales."""

from dataclasses import dataclass

import numpy as np

from tierfed.errors import ProtocolError
from tierfed.util.arrays import Array

SCALES = 2.0 ** np.arange(1, -7, -1)
"""The factors on the logits at which the cross-entropy is taken, from 2 down to 1/64."""
LARGEST_LOSS = 10.0
"""One sample's cross-entropy counts up to this, so that a few wrong labels cannot set the scale."""
COLUMNS = 2 + len(SCALES)


@dataclass(frozen=True)
class FitSums:
    """A row for each class: its samples, those that the head gets right, and their summed loss at each scale."""

    rows: Array

    @classmethod
    def of(cls, logits: Array, labels: Array) -> "FitSums":
        logits = logits.astype(np.float64)
        below_top = logits - logits.max(axis=1, keepdims=True)
        own = below_top[np.arange(len(labels)), labels]
        losses = [np.log(np.exp(scale * below_top).sum(axis=1)) - scale * own for scale in SCALES]
        is_right = logits.argmax(axis=1) == labels
        rows = np.zeros((logits.shape[1], COLUMNS))
        np.add.at(rows, labels, np.column_stack([np.ones(len(labels)), is_right, *np.minimum(losses, LARGEST_LOSS)]))
        return cls(rows)

    @property
    def counts(self) -> Array:
        return self.rows[:, 0]

    @property
    def samples(self) -> float:
        return float(self.counts.sum())

    def accuracy(self, priors: Array) -> float:
        """Return the share of right answers, if the classes came in these proportions."""
        return float(self._means(priors)[1])

    def losses(self, priors: Array) -> Array:
        """Return the mean cross-entropy at each of `SCALES`, if the classes came in these proportions."""
        return self._means(priors)[2:]

    def __add__(self, other: "FitSums") -> "FitSums":
        return FitSums(self.rows + other.rows)

    def scaled(self, factor: float) -> "FitSums":
        return FitSums(factor * self.rows)

    def vector(self) -> Array:
        """Return the sums as numbers that add up over devices."""
        return self.rows.ravel()

    @classmethod
    def from_vector(cls, vector: Array) -> "FitSums":
        return cls(vector.reshape(-1, COLUMNS).astype(np.float64))

    def encode(self) -> bytes:
        return self.rows.astype("<f4").tobytes()

    @staticmethod
    def size(classes: int) -> int:
        return 4 * classes * COLUMNS

    @classmethod
    def decode(cls, section: bytes, classes: int) -> "FitSums":
        if len(section) != cls.size(classes):
            raise ProtocolError(f"the fit does not have {classes} classes")
        rows = np.frombuffer(section, "<f4").reshape(classes, COLUMNS).astype(np.float64)
        if not (np.isfinite(rows).all() and (rows[:, 0] >= 0).all()):
            raise ProtocolError("the fit is not finite, or has a negative count")
        most = rows[:, :1] * [1, 1, *[LARGEST_LOSS] * len(SCALES)]
        return cls(rows.clip(0, most))

    def _means(self, priors: Array) -> Array:
        seen = self.counts > 0
        means: Array = np.average(self.rows[seen] / self.counts[seen, None], axis=0, weights=priors[seen] + 1e-12)
        return means
