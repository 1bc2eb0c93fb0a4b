"""The mean and standard deviation of each column or channel, gathered file by file."""

from collections.abc import Sequence
from math import floor, log10, prod, sqrt

import numpy as np

from tierfed.data.lazy import Rows, blocks
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats

DIGITS = 6


def by_channel(x: Array, channels: int, channels_last: bool) -> Array:
    """Return the samples in the shape `[samples, channels, values]`."""
    values = prod(x.shape[1:]) // channels
    return x.reshape(len(x), values, channels).swapaxes(1, 2) if channels_last else x.reshape(len(x), channels, values)


def per_channel(values: Sequence[float], schema: Schema) -> Floats:
    """Shape one value for each channel, or one for all, so that it broadcasts over samples."""
    further_axes = 0 if schema.channels_last else len(schema.input) - 1
    return np.array(values, np.float32).reshape(-1, *[1] * further_axes)


def scaled_inputs(x: Floats, schema: Schema) -> Array:
    """Return the samples as the model sees them, in the shape `[samples, channels, values]`."""
    values = by_channel(x, schema.channels, schema.channels_last)
    scaled: Array = (values - np.array(schema.mean)[:, None]) / np.array(schema.std)[:, None]
    return scaled


class Moments:
    """The running mean and variance of each channel, leaving out NaN."""

    def __init__(self, channels: int) -> None:
        self._count = np.zeros(channels)
        self._sum = np.zeros(channels)
        self._squares = np.zeros(channels)  # about the mean, which keeps a large offset from cancelling

    @property
    def counts(self) -> Array:
        return self._count

    @property
    def means(self) -> Array:
        return self._sum / np.maximum(self._count, 1)

    @property
    def variances(self) -> Array:
        return self._squares / np.maximum(self._count, 1)

    def add(self, samples: Rows, channels_last: bool = False) -> None:
        channels = len(self._count)
        for block in blocks(samples):
            values = by_channel(block, channels, channels_last).swapaxes(0, 1).reshape(channels, -1).astype(np.float64)
            count = (~np.isnan(values)).sum(axis=1)
            total = np.nansum(values, axis=1)
            squares = np.nansum((values - (total / np.maximum(count, 1))[:, None]) ** 2, axis=1)
            self._merge(count, total, squares)

    def include(self, other: "Moments") -> None:
        self._merge(other._count, other._sum, other._squares)

    def _merge(self, count: Array, total: Array, squares: Array) -> None:
        shift = total / np.maximum(count, 1) - self.means
        self._squares += squares + shift**2 * count * self._count / np.maximum(count + self._count, 1)
        self._count += count
        self._sum += total

    def scaling(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the means and standard deviations, rounded so that the order of the rows does not show."""
        pairs = list(map(_rounded, self.means.tolist(), self.variances.tolist()))
        return tuple(mean for mean, _ in pairs), tuple(std for _, std in pairs)


def _rounded(mean: float, variance: float) -> tuple[float, float]:
    std = sqrt(variance)
    if std <= max(1e-12 * abs(mean), 1e-30):  # constant, but for float64's rounding
        return float(str(np.float32(mean))), 1.0
    # The mean keeps the same decimal places as the spread: what matters is its error after scaling.
    places = DIGITS - 1 - floor(log10(std))
    return round(mean, places) + 0.0, round(std, places)
