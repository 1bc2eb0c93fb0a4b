"""Sparse ternary compression (Sattler et al., 2019): each tensor's largest entries, as signs and one magnitude."""

from collections.abc import Sequence
from math import ceil
from struct import Struct

import numpy as np

from tierfed.compression import bitstream
from tierfed.compression.topk import top
from tierfed.errors import ProtocolError
from tierfed.util.arrays import Floats, Indices

_RUNS = Struct("<I")


def encode(vector: Floats, density: float, sizes: Sequence[int], ranks: Floats | None) -> bytes:
    """Encode the positions, then each tensor's count and mean magnitude, and then the signs."""
    borders = np.cumsum(sizes)[:-1]
    tensors = np.split(np.abs(vector) if ranks is None else ranks, borders)
    chosen = np.concatenate([top(tensor, ceil(len(tensor) * density)) for tensor in tensors if len(tensor)])
    values = vector[chosen]
    runs = [run for run in np.split(np.abs(values), np.searchsorted(np.flatnonzero(chosen), borders)) if len(run)]
    counts = np.array([len(run) for run in runs], "<u4")
    magnitudes = np.array([run.mean(dtype=np.float64) for run in runs], "<f4")
    table = _RUNS.pack(len(runs)) + counts.tobytes() + magnitudes.tobytes()
    return bitstream.position_set(chosen) + table + np.packbits(values < 0).tobytes()


def decode(reader: bitstream.Reader, count: int, positions: Indices | slice, length: int) -> Floats:
    (runs,) = reader.fields(_RUNS)
    counts = reader.array(runs, "<u4")
    magnitudes = reader.array(runs, "<f4")
    if counts.sum(dtype=np.uint64) != count:
        raise ProtocolError("the vector's runs do not add up to its count")
    signs = np.array([1, -1], np.float32).take(reader.planes(count, 1))
    values: Floats = signs * np.repeat(magnitudes, counts)
    return values


def values_size(count: int, tensors: int) -> int:
    return _RUNS.size + 8 * tensors + bitstream.whole_bytes(count)
