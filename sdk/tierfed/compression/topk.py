"""Top-k: the entries that rank highest, as float32 or rounded to evenly spaced levels."""

from struct import Struct

import numpy as np

from tierfed.compression import bitstream
from tierfed.errors import ProtocolError
from tierfed.util.arrays import Array, Floats, Indices, Mask, blocks

FLOAT_BITS = 32
_FEW_BITS = 3
"""With so few levels, spacing them up to the largest magnitude would round nearly all others down to the least."""
_SPARSE = 0.25
"""Up to this density, a list of positions is lighter than a mask and a sorted copy."""
_SAMPLE_EVERY = 61
"""A prime, so that the sample does not keep to some columns of a tensor."""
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


def top_positions(ranks: Floats, count: int) -> Indices:
    """Return where `top` would mark the magnitudes of `ranks`, without a copy of them all.

    A sample gives a floor that a few more than `count` should exceed, and only those compete. If too few do, all do.
    """
    sample = np.abs(ranks[::_SAMPLE_EVERY])
    expected = count / _SAMPLE_EVERY
    above = int(1.05 * expected + 4 * expected**0.5 + 4)
    candidates = _exceeding(ranks, np.partition(sample, -above)[-above] if above < len(sample) else 0)
    if len(candidates) < count:
        candidates = _exceeding(ranks, 0)
    if len(candidates) <= count:
        return candidates
    return candidates.compress(top(np.abs(ranks.take(candidates)), count))


def _exceeding(ranks: Floats, floor: float) -> Indices:
    return np.concatenate([np.flatnonzero(np.abs(ranks[block]) > floor) + block.start for block in blocks(len(ranks))])


def encode(vector: Floats, density: float, bits: int, ranks: Floats | None) -> bytes:
    """Encode the positions of the entries that rank highest, and then their values in `bits` each."""
    positions, values = _choose(vector, kept(len(vector), density), bits, ranks)
    if bits == FLOAT_BITS:
        return b"".join([positions, _HEADER.pack(bits, 0, 0), np.ascontiguousarray(values, "<f4").data])
    lowest, step, levels = _quantize(np.abs(values), bits)
    codes = bitstream.planes(levels | ((values < 0).astype(np.uint8) << (bits - 1)), bits)
    return positions + _HEADER.pack(bits, lowest, step) + codes


def _choose(vector: Floats, count: int, bits: int, ranks: Floats | None) -> tuple[bytes, Floats]:
    """Return the encoded positions of the entries to send, and their values."""
    if count == len(vector) and bits == FLOAT_BITS:
        return bitstream.position_set(np.ones(count, bool)), vector
    if count <= _SPARSE * len(vector):
        positions = top_positions(vector if ranks is None else ranks, count)
        return bitstream.sparse_set(positions), vector.take(positions)
    chosen = top(np.abs(vector) if ranks is None else ranks, count)
    return bitstream.position_set(chosen), vector[chosen]


def decode(reader: bitstream.Reader, count: int, positions: Indices | slice, length: int) -> Floats:
    bits, lowest, step = reader.fields(_HEADER)
    if bits == FLOAT_BITS:
        return np.require(reader.array(count, "<f4"), requirements="A")  # Unaligned, arithmetic would be slow.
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
