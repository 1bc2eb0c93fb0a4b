"""Weights as bytes, whole or as a patch on those that the receiver holds. Nothing is lost either way.

A tensor that is quantized to whole multiples of a power of two goes as integers. Such arithmetic is exact on any
processor, so the two sides cannot drift apart. Large tensors are cut into runs, and both sides work on one run at a
time, so that little memory is needed beyond the weights.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from math import frexp, isfinite
from struct import Struct
from typing import NamedTuple

import numpy as np

from tierfed.compression import bitstream
from tierfed.compression.codec import HEADER
from tierfed.errors import ProtocolError
from tierfed.util.arrays import Array, Floats, Indices

ENCODING = 4
MOST_RUNS = 65536
LONGEST_RUN = 65536
"""The encoder's arrays for so many weights stay in the processor's cache. The decoder takes runs of any length."""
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


class _Run(NamedTuple):
    """A run as it is read from a blob, with the floats or integers that it has at some of its positions."""

    place: slice
    form: int
    exponent: int
    positions: Indices | slice
    values: Floats


def encode(weights: Floats, sizes: Sequence[int], held: Floats | None = None) -> bytes:
    """Encode finite weights, which are tensors of these sizes. With `held`, the result is a patch on those weights."""
    parts = [HEADER.pack(ENCODING, len(weights))]
    start = 0
    for size in filter(None, sizes):
        tensor = slice(start, start + size)
        start += size
        runs = [_encode_run(weights[run], None if held is None else held[run]) for run in _runs_of(tensor)]
        is_shorter = sum(map(len, runs)) <= _RUN.size + 4 * size
        parts += runs if is_shorter else [_as_floats(weights[tensor])]
    return b"".join(parts)


def decode(blob: bytes, length: int, held: Floats | None = None) -> Floats:
    """Decode `length` weights, or raise ProtocolError. A patch needs the weights that are `held`."""
    reader = bitstream.Reader(blob)
    if reader.fields(HEADER) != (ENCODING, length) or (held is not None and len(held) != length):
        raise ProtocolError(f"the blob is not {length:,} weights")
    weights = np.empty(0, np.float32)
    for run in _read_runs(reader, length, is_patch=held is not None):
        if not run.place.start:  # Nothing is allocated for a blob that is broken from its start.
            weights = np.empty(length, np.float32)
        with np.errstate(all="ignore"):
            _apply(run, None if held is None else held[run.place], weights[run.place])
        if not np.isfinite(weights[run.place]).all():
            raise ProtocolError("the weights are not finite")
    reader.end()
    return weights


def largest_size(length: int, tensors: int) -> int:
    """Return the most bytes that weights can take: each tensor as one run of floats."""
    return HEADER.size + tensors * _RUN.size + 4 * length


def _runs_of(tensor: slice) -> Iterator[slice]:
    for start in range(tensor.start, tensor.stop, LONGEST_RUN):
        yield slice(start, min(start + LONGEST_RUN, tensor.stop))


def _encode_run(values: Floats, held: Floats | None) -> bytes:
    """Encode one run in the shortest form that gives it back exactly."""
    if held is not None and _are_same_bits(values, held):
        return _RUN.pack(len(values), _Form.HELD, 0)
    if quantized := as_integers(values):
        form = _Form.INTEGERS
        integers, exponent = quantized
        changes = None if held is None else _changes(integers, held, exponent)
        if changes is not None:
            form = _Form.CHANGES
            integers = changes
        chosen = integers != 0
        body = bitstream.position_set(chosen) + bitstream.signed_list(integers.compress(chosen))
        if len(body) < 4 * len(values):
            return _RUN.pack(len(values), form, exponent) + body
    return _as_floats(values)


def _as_floats(values: Floats) -> bytes:
    return _RUN.pack(len(values), _Form.FLOATS, 0) + values.astype("<f4", copy=False).tobytes()


def _changes(integers: Array, held: Floats, exponent: int) -> Array | None:
    """Return how the integers differ from the held weights, or None if the integers themselves are smaller."""
    with np.errstate(over="ignore"):
        nearest = _nearest(held, exponent, out=np.empty_like(held))
    if _largest(nearest) > 1 << _INTEGER_BITS:
        return None
    changes: Array = integers - nearest.astype(np.int32)
    return changes if np.abs(changes).sum() < np.abs(integers).sum() else None


def _read_runs(reader: bitstream.Reader, length: int, is_patch: bool) -> Iterator[_Run]:
    """Read runs until they cover `length` weights."""
    runs = 0
    start = 0
    while start < length:
        size, form, exponent = reader.fields(_RUN)
        if not 0 < size <= length - start or runs == MOST_RUNS:
            raise ProtocolError("the weights have a run that is empty, too long or one too many")
        if form > (max(_Form) if is_patch else _Form.INTEGERS):
            raise ProtocolError("the weights have an unknown form, or build on others that are not held")
        positions: Indices | slice = slice(None)
        if form in (_Form.INTEGERS, _Form.CHANGES):
            count, positions = reader.position_set(size)
            values = reader.signed_list(count)
        else:
            values = reader.array(size if form == _Form.FLOATS else 0, "<f4")
        yield _Run(slice(start, start + size), form, exponent, positions, values)
        runs += 1
        start += size


def _apply(run: _Run, held: Floats | None, out: Floats) -> None:
    """Write a run's weights into `out`."""
    if run.form == _Form.FLOATS:
        out[:] = run.values
    elif held is None or run.form == _Form.INTEGERS:
        out[:] = 0
        out[run.positions] = run.values
        _scale(out, run.exponent)
    elif run.form == _Form.CHANGES:
        _nearest(held, run.exponent, out)
        out[run.positions] += run.values
        _scale(out, run.exponent)
    else:
        out[:] = held


def as_integers(values: Floats) -> tuple[Array, int] | None:
    """Return the integers and the exponent of the coarsest quantization that gives these very bits, or None."""
    largest = _largest(values)
    if not isfinite(largest):
        return None
    exponent = max(frexp(largest)[1] - _INTEGER_BITS, LEAST_EXPONENT)
    integers = (values * np.float32(2.0**-exponent)).astype(np.int32)
    bits = int(np.bitwise_or.reduce(integers)) or 1
    spare = (bits & -bits).bit_length() - 1
    integers >>= spare
    exponent += spare
    is_exact = exponent <= GREATEST_EXPONENT and _are_same_bits(_scale(integers.astype(np.float32), exponent), values)
    return (integers, exponent) if is_exact else None


def _largest(values: Floats) -> float:
    return float(max(values.max(), -values.min()))


def _are_same_bits(first: Floats, second: Floats) -> bool:
    return bool((first.view(np.uint32) == second.view(np.uint32)).all())


def _nearest(values: Floats, exponent: int, out: Floats) -> Floats:
    """Put into `out` the values in whole multiples of `2 ** exponent`. Scaling by a power of two rounds nothing."""
    np.multiply(values, np.float32(2.0**-exponent), out=out)
    return np.rint(out, out=out)


def _scale(integers: Floats, exponent: int) -> Floats:
    """Multiply the integers by `2 ** exponent`, in place. Adding zero turns a negative zero into the plain one."""
    integers *= np.float32(2.0**exponent)
    integers += np.float32(0)
    return integers
