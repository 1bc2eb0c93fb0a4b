"""QSGD (Alistarh et al., 2017): each entry, as a share of its bucket's norm, rounded up or down at random."""

from math import sqrt

import numpy as np

from tierfed.compression import bitstream
from tierfed.util.arrays import Array, Floats, Indices

BUCKET = 512


def levels_of(bits: int) -> int:
    """Return the levels above zero that so many bits give, after one for the sign."""
    return max(1, (1 << (min(bits, 8) - 1)) - 1)


def encode(vector: Floats, bits: int, rng: np.random.Generator, shrink: bool) -> bytes:
    """Encode a vector with stochastic rounding.

    The result is unbiased, unless it is to `shrink` by its variance bound, which keeps error feedback's residual from
    growing.
    """
    levels = levels_of(bits)
    size = min(BUCKET, len(vector))
    buckets = np.pad(np.abs(vector), (0, -len(vector) % BUCKET)).reshape(-1, BUCKET)
    units: Array = np.sqrt(np.einsum("ij,ij->i", buckets, buckets, dtype=np.float64)) / levels
    shares = (buckets / np.where(units > 0, units, 1)[:, None]).ravel()[: len(vector)]
    rounded = np.minimum(shares + rng.random(len(vector)), levels).astype(np.int64)
    chosen = rounded > 0
    if shrink:
        units /= 1 + min(size / levels**2, sqrt(size) / levels)
    codes = bitstream.signed_list(np.where(vector[chosen] < 0, -rounded[chosen], rounded[chosen]))
    return bitstream.position_set(chosen) + units.astype("<f4").tobytes() + codes


def decode(reader: bitstream.Reader, count: int, positions: Indices | slice, length: int) -> Floats:
    """Read the values at `positions`: each bucket's unit, and then each entry's signed level."""
    units = reader.array(_buckets(length), "<f4")
    places = np.arange(length) if isinstance(positions, slice) else positions
    values: Floats = reader.signed_list(count) * units[places // BUCKET]
    return values


def expected_count(length: int, bits: int) -> int:
    """Estimate how many entries do not round to zero, if they are Gaussian."""
    typical = levels_of(bits) / sqrt(min(BUCKET, length))
    return max(1, int(length * 0.8 * typical / sqrt(1 + 0.64 * typical**2)))


def values_size(length: int, count: int, bits_each: float) -> int:
    return 4 * _buckets(length) + 3 + bitstream.whole_bytes(int(count * bits_each))


def _buckets(length: int) -> int:
    return -(-length // BUCKET)
