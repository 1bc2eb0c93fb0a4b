"""Top-k: the entries that rank highest, as float32 or rounded to evenly spaced levels."""

from struct import Struct

import numpy as np

from tierfed.compression import bitstream
from tierfed.errors import ProtocolError
from tierfed.util.arrays import Array, Floats, Indices, Mask

FLOAT_BITS = 32
_FEW_BITS = 3
"""With so few levels, spacing them up to the largest magnitude would round nearly all others down to the least."""
_HEADER = Struct("<Bff")  # bits, lowest magnitude, step


def kept(length: int, density: float) -> int:
    """Return how many entries a vector may send."""
    return max(1, int(length * density))


def top(ranks: Floats, count: int) -> Mask:
    """Mark the `count` largest. The lowest index wins a tie, and zeros are never worth sending."""
    threshold = np.partition(ranks, -count)[-count]
    chosen: Mask = ranks > threshold
    if threshold > 0:
        chosen[np.flatnonzero(ranks == threshold)[: count - np.count_nonzero(chosen)]] = True
    return chosen


def encode(vector: Floats, density: float, bits: int, ranks: Floats | None) -> bytes:
    """Encode the positions of the entries that rank highest, and then their values in `bits` each."""
    count = kept(len(vector), density)
    if count == len(vector) and bits == FLOAT_BITS:
        chosen = np.ones(count, bool)
        values = vector
    else:
        chosen = top(np.abs(vector) if ranks is None else ranks, count)
        values = vector[chosen]
    if bits == FLOAT_BITS:
        return bitstream.position_set(chosen) + _HEADER.pack(bits, 0, 0) + values.astype("<f4", copy=False).tobytes()
    lowest, step, levels = _quantize(np.abs(values), bits)
    codes = bitstream.planes(levels | ((values < 0).astype(np.uint8) << (bits - 1)), bits)
    return bitstream.position_set(chosen) + _HEADER.pack(bits, lowest, step) + codes


def decode(reader: bitstream.Reader, count: int, positions: Indices | slice, length: int) -> Floats:
    bits, lowest, step = reader.fields(_HEADER)
    if bits == FLOAT_BITS:
        return reader.array(count, "<f4").copy()  # In the blob they are not aligned, which makes arithmetic slow.
    if not 1 <= bits <= 8:
        raise ProtocolError(f"the vector has values of {bits} bits")
    magnitudes = np.float32(lowest) + np.arange(1 << (bits - 1), dtype=np.float32) * np.float32(step)
    return np.concatenate([magnitudes, -magnitudes]).take(reader.planes(count, bits), mode="clip")


def values_size(count: int, bits: int) -> int:
    return _HEADER.size + bitstream.whole_bytes(count * bits)


def _quantize(magnitudes: Floats, bits: int) -> tuple[float, float, Array]:
    """Return the lowest magnitude, the step between levels, and each magnitude's level."""
    levels = np.zeros(len(magnitudes), np.uint8)
    if not len(magnitudes):
        return 0.0, 0.0, levels
    highest = (1 << (bits - 1)) - 1
    lowest = magnitudes.min()
    if bits <= _FEW_BITS:
        width = np.float32(_total(magnitudes) / len(magnitudes)) - lowest
        if width > 0:
            with np.errstate(over="ignore"):
                levels = np.minimum((magnitudes - lowest) / width, highest).astype(np.uint8)
        return *_fitted(magnitudes, levels), levels
    step = (magnitudes.max() - lowest) / np.float32(highest)
    if step > 0:
        levels = np.minimum((magnitudes - lowest) / step + np.float32(0.5), highest).astype(np.uint8)
    return float(lowest), float(step), levels


def _fitted(magnitudes: Floats, levels: Array) -> tuple[float, float]:
    """Return the intercept and slope of the least-squares line from levels to magnitudes."""
    numbers = levels.astype(np.float64)
    count = len(levels)
    total = _total(magnitudes)
    level_sum = float(numbers.sum())
    spread = count * float((numbers**2).sum()) - level_sum * level_sum
    step = (count * _total(numbers * magnitudes) - level_sum * total) / spread if spread > 0 else 0.0
    return total / count - step * (level_sum / count), step


def _total(values: Array) -> float:
    """Add the values in order, as the C encoder does, so that both round alike."""
    return float(np.cumsum(values, dtype=np.float64)[-1])
