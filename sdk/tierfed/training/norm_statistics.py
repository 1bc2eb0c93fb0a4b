"""Batch-norm statistics and activation ranges, pooled over batches on a device and over devices on the gateway."""

from dataclasses import dataclass

import numpy as np

from tierfed.util.arrays import Array, Floats

FEWEST_MEASURED = 3
"""A mean and a variance would give away the values of fewer samples, so those are never sent unmasked."""


@dataclass(frozen=True)
class NormStatistics:
    """The mean and variance at the inputs of a model's batch norms, over some number of samples."""

    samples: int
    moments: Array
    """Each channel's mean in row 0, and its biased variance in row 1."""

    def pooled(self, other: "NormStatistics | None") -> "NormStatistics":
        """Return the statistics of both sets of samples together.

        The variance includes the gap between the two means.
        """
        if other is None:
            return self
        samples = self.samples + other.samples
        share = other.samples / samples
        change = other.moments.astype(np.float64) - self.moments
        moments = self.moments + share * change
        moments[1] += share * (1 - share) * change[0] ** 2
        return NormStatistics(samples, moments)


def pool_ranges(ranges: Floats, other: Floats | None) -> Floats:
    """Return the activation ranges that cover both. Row 0 has the least values, and row 1 the greatest."""
    return ranges if other is None else np.stack([np.fmin(ranges[0], other[0]), np.fmax(ranges[1], other[1])])
