"""Weights as bytes, whole or as a patch on those that the receiver holds. Nothing is lost either way.

A tensor that is quantized to whole multiples of a power of two goes as integers. Such arithmetic is exact on any
processor, so the two sides cannot drift apart. Large tensors are cut into runs, and both sides work on one run at a
time, so that little memory is needed beyond the weights.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import repeat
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


class _Integers(NamedTuple):
    """A run of quantized weights, as whole multiples of `2 ** exponent`."""

    values: Array
    exponent: int

    def as_floats(self) -> Floats:
        return _scale(self.values.astype(np.float32), self.exponent)

    def widened(self) -> Array:
        """Return the integers in a type that also holds their changes, and their codes in a signed list."""
        return self.values.astype(np.int16 if self.values.itemsize == 1 else np.int32)


class CompactWeights:
    """Finite weights, cut into runs and ready to be encoded. Quantized ones mostly take a byte each."""

    def __init__(self, weights: Floats, sizes: Sequence[int]) -> None:
        """The weights are tensors of these sizes."""
        self.sizes = list(sizes)
        self._length = len(weights)
        self._tensors = [
            [_compact(tensor[at : at + LONGEST_RUN]) for at in range(0, len(tensor), LONGEST_RUN)]
            for tensor in np.split(weights, np.cumsum(sizes)[:-1])
            if len(tensor)
        ]

    @property
    def nbytes(self) -> int:
        return sum(_stored(run).nbytes for tensor in self._tensors for run in tensor)

    def encode(self, held: "CompactWeights | None" = None) -> bytes:
        """Encode the weights whole, or as a patch on `held` weights of the same sizes."""
        parts = [HEADER.pack(ENCODING, self._length)]
        for number, runs in enumerate(self._tensors):
            encoded = list(map(_encode_run, runs, held._tensors[number] if held else repeat(None)))
            size = sum(len(_stored(run)) for run in runs)
            is_shorter = sum(map(len, encoded)) <= _RUN.size + 4 * size
            parts += encoded if is_shorter else [_encode_floats(np.concatenate([*map(_floats, runs)]))]
        return b"".join(parts)


def encode(weights: Floats, sizes: Sequence[int], held: Floats | None = None) -> bytes:
    """Encode finite weights, which are tensors of these sizes. With `held`, the result is a patch on those weights."""
    return CompactWeights(weights, sizes).encode(None if held is None else CompactWeights(held, sizes))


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


def _compact(values: Floats) -> _Integers | Floats:
    """Return a run in its smallest exact form, which shares no memory with it."""
    quantized = as_integers(values)
    if not quantized:
        return values.copy()
    integers, exponent = quantized
    return _Integers(integers.astype(np.min_scalar_type(-1 - int(_largest(integers)))), exponent)


def _stored(run: _Integers | Floats) -> Array:
    return run.values if isinstance(run, _Integers) else run


def _floats(run: _Integers | Floats) -> Floats:
    return run.as_floats() if isinstance(run, _Integers) else run


def _encode_run(run: _Integers | Floats, held: _Integers | Floats | None) -> bytes:
    """Encode one run in the shortest form that gives it back exactly."""
    size = len(_stored(run))
    if held is not None and _are_same(run, held):
        return _RUN.pack(size, _Form.HELD, 0)
    if isinstance(run, _Integers):
        changes = None if held is None else _changes(run, held)
        integers = run.widened() if changes is None else changes
        chosen = integers != 0
        body = bitstream.position_set(chosen) + bitstream.signed_list(integers.compress(chosen))
        if len(body) < 4 * size:
            return _RUN.pack(size, _Form.INTEGERS if changes is None else _Form.CHANGES, run.exponent) + body
    return _encode_floats(_floats(run))


def _encode_floats(values: Floats) -> bytes:
    return _RUN.pack(len(values), _Form.FLOATS, 0) + values.astype("<f4", copy=False).tobytes()


def _are_same(run: _Integers | Floats, held: _Integers | Floats) -> bool:
    """Say whether two runs have the same bits. Such runs have the same compact form."""
    if isinstance(run, _Integers):
        return isinstance(held, _Integers) and run.exponent == held.exponent and np.array_equal(run.values, held.values)
    return not isinstance(held, _Integers) and _are_same_bits(run, held)


def _changes(run: _Integers, held: _Integers | Floats) -> Array | None:
    """Return how a run's integers differ from the held weights, or None if the integers themselves are smaller."""
    integers = run.widened()
    if isinstance(held, _Integers) and held.exponent == run.exponent:
        nearest = held.widened()
    else:
        with np.errstate(over="ignore"):
            nearest = _nearest(_floats(held), run.exponent, out=np.empty(len(integers), np.float32))
        if _largest(nearest) > 1 << _INTEGER_BITS:
            return None
        nearest = nearest.astype(np.int32)
    changes: Array = integers - nearest
    return changes if (np.abs(integers) - np.abs(changes)).sum() > 0 else None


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


def _largest(values: Array) -> float:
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
