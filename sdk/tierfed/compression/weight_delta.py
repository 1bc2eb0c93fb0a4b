"""Weights as bytes, whole or as a patch on those that the receiver holds. Nothing is lost either way.

A tensor that is quantized to whole multiples of a power of two goes as integers. Such arithmetic is exact on any
processor, so the two sides cannot drift apart.
"""

from collections.abc import Sequence
from enum import IntEnum
from math import frexp
from struct import Struct

import numpy as np

from tierfed.compression import bitstream
from tierfed.compression.codec import HEADER
from tierfed.errors import ProtocolError
from tierfed.util.arrays import Array, Floats

ENCODING = 4
MOST_RUNS = 65536
LEAST_EXPONENT = -126
GREATEST_EXPONENT = 103
_INTEGER_BITS = 23
_RUN = Struct("<IBb")  # length, form, exponent


class _Form(IntEnum):
    """How a run of weights is sent: as float32, as integers, as changes to those held, or not at all."""

    FLOATS = 0
    INTEGERS = 1
    CHANGES = 2
    HELD = 3


def encode(weights: Floats, sizes: Sequence[int], held: Floats | None = None) -> bytes:
    """Encode finite weights, which are tensors of these sizes. With `held`, the result is a patch on those weights."""
    parts = [HEADER.pack(ENCODING, len(weights))]
    start = 0
    for size in filter(None, sizes):
        run = slice(start, start + size)
        start += size
        parts.append(_encode_run(weights[run], None if held is None else held[run]))
    return b"".join(parts)


def decode(blob: bytes, length: int, held: Floats | None = None) -> Floats:
    """Decode `length` weights, or raise ProtocolError. A patch needs the weights that are `held`."""
    reader = bitstream.Reader(blob)
    if reader.fields(HEADER) != (ENCODING, length) or (held is not None and len(held) != length):
        raise ProtocolError(f"the blob is not {length:,} weights")
    runs: list[Floats] = []
    start = 0
    while start < length:
        size, form, exponent = reader.fields(_RUN)
        if not 0 < size <= length - start or len(runs) == MOST_RUNS:
            raise ProtocolError("the weights have a run that is empty, too long or one too many")
        with np.errstate(all="ignore"):
            runs.append(_decode_run(reader, size, form, exponent, None if held is None else held[start : start + size]))
        start += size
    reader.end()
    weights = np.concatenate(runs)
    if not np.isfinite(weights).all():
        raise ProtocolError("the weights are not finite")
    return weights


def largest_size(length: int, tensors: int) -> int:
    return HEADER.size + tensors * _RUN.size + 4 * length


def _encode_run(values: Floats, held: Floats | None) -> bytes:
    """Encode one tensor in the shortest form that gives it back exactly."""
    floats = values.astype("<f4", copy=False).tobytes()
    if held is not None and floats == held.astype("<f4", copy=False).tobytes():
        return _RUN.pack(len(values), _Form.HELD, 0)
    if quantized := _as_integers(values):
        form = _Form.INTEGERS
        integers, exponent = quantized
        if held is not None:
            changes = integers - _nearest(held, exponent)
            if np.abs(changes).sum() < np.abs(integers).sum():
                form = _Form.CHANGES
                integers = changes.astype(np.int64)
        chosen = integers != 0
        sent = integers[chosen]
        body = bitstream.position_set(chosen) + bitstream.signed_list(sent)
        if len(body) < len(floats) and np.abs(sent).max(initial=0) < 2 << _INTEGER_BITS:
            return _RUN.pack(len(values), form, exponent) + body
    return _RUN.pack(len(values), _Form.FLOATS, 0) + floats


def _decode_run(reader: bitstream.Reader, size: int, form: int, exponent: int, held: Floats | None) -> Floats:
    if form == _Form.FLOATS:
        return reader.array(size, "<f4")
    if form > max(_Form) or (held is None and form != _Form.INTEGERS):
        raise ProtocolError("the weights have an unknown form, or build on others that are not held")
    if held is not None and form == _Form.HELD:
        return held
    count, positions = reader.position_set(size)
    codes = reader.rice_list(count)
    integers = _nearest(held, exponent) if held is not None and form == _Form.CHANGES else np.zeros(size)
    integers[positions] += ((codes >> 1) + 1) * (1 - 2 * (codes & 1))
    return _scaled(integers, exponent)


def _as_integers(values: Floats) -> tuple[Array, int] | None:
    """Return the integers and the exponent of the coarsest quantization that gives these very bits, or None."""
    exponent = max(frexp(float(np.abs(values).max()))[1] - _INTEGER_BITS, LEAST_EXPONENT)
    integers = _nearest(values, exponent).astype(np.int64)
    bits = int(np.bitwise_or.reduce(integers)) or 1
    spare = (bits & -bits).bit_length() - 1
    integers = integers >> spare
    exponent = exponent + spare
    exact = exponent <= GREATEST_EXPONENT and _scaled(integers, exponent).tobytes() == values.tobytes()
    return (integers, exponent) if exact else None


def _nearest(values: Floats, exponent: int) -> Array:
    """Return the values in whole multiples of `2 ** exponent`."""
    integers: Array = np.rint(np.multiply(values, 2.0**-exponent, dtype=np.float64))
    return integers


def _scaled(integers: Array, exponent: int) -> Floats:
    """Return the integers times `2 ** exponent`. Adding zero turns a negative zero into the plain one."""
    scaled: Floats = (integers * 2.0**exponent + 0.0).astype(np.float32)
    return scaled
