"""Norm statistics and activation ranges, pooled over batches on a device and over devices on the gateway."""

from dataclasses import dataclass

import numpy as np

from tierfed.util.arrays import Array, Floats


@dataclass(frozen=True)
class NormStatistics:
    samples: int
    moments: Array
    """Each channel's mean in row 0, and its biased variance in row 1."""

    def pooled(self, other: "NormStatistics | None") -> "NormStatistics":
        """Those of both sets of samples together. The variance includes the gap between the two means."""
        if other is None:
            return self
        samples = self.samples + other.samples
        share = other.samples / samples
        change = other.moments.astype(np.float64) - self.moments
        moments = self.moments + share * change
        moments[1] += share * (1 - share) * change[0] ** 2
        return NormStatistics(samples, moments)


def pool_ranges(one: Floats, other: Floats | None) -> Floats:
    return one if other is None else np.stack([np.fmin(one[0], other[0]), np.fmax(one[1], other[1])])
