"""Vectors as bytes. Each codec sends a set of positions, and then the values there in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import isfinite, log2
from struct import Struct
from typing import Literal, NamedTuple

import numpy as np

from tierfed.compression import bitstream, qsgd, ternary, topk
from tierfed.errors import ProtocolError
from tierfed.util.arrays import Floats, Indices

FLOAT_BITS = topk.FLOAT_BITS
Codec = Literal["top-k", "ternary", "qsgd"]
ENCODINGS = {"top-k": 1, "ternary": 2, "qsgd": 3}
HEADER = Struct("<BI")  # encoding, length
_DECODERS = {1: topk.decode, 2: ternary.decode, 3: qsgd.decode}


@dataclass(frozen=True)
class Sparse:
    """A decoded vector: `values` at `positions`, and zero elsewhere."""

    length: int
    positions: Indices | slice
    values: Floats
    blob: bytes | None = field(default=None, repr=False, compare=False)
    """The bytes that it was decoded from, if any."""

    @staticmethod
    def zeros(length: int) -> "Sparse":
        """Return a vector that is zero throughout, and so has no positions."""
        return Sparse(length, np.zeros(0, np.int64), np.zeros(0, np.float32))

    @cached_property
    def magnitude(self) -> float:
        """The L2 norm. It is finite only if every value is, so this one pass serves all the checks on an update."""
        with np.errstate(all="ignore"):
            squares = float(self.values @ self.values)
            if isfinite(squares):
                return float(squares**0.5)
            return float(np.linalg.norm(self.values.astype(np.float64)))

    @property
    def indices(self) -> Indices:
        """The positions as an array, even if they are all."""
        return np.arange(self.length) if isinstance(self.positions, slice) else self.positions

    def with_values(self, values: Floats) -> "Sparse":
        """Return a vector that has other values at the same positions."""
        return Sparse(self.length, self.positions, values)

    def dense(self) -> Floats:
        vector = np.zeros(self.length, np.float32)
        vector[self.positions] = self.values
        return vector


class Coding(NamedTuple):
    """How a vector is compressed. Ternary takes no `bits`, and QSGD no `density`. The defaults lose nothing."""

    density: float = 1.0
    bits: int = FLOAT_BITS
    codec: str = "top-k"

    @property
    def lossless(self) -> bool:
        return self == Coding()

    def encode(
        self,
        vector: Floats,
        sizes: Sequence[int] = (),
        ranks: Floats | None = None,
        seed: int = 0,
        shrink: bool = False,
    ) -> bytes:
        """Encode a finite vector that holds tensors of these `sizes`. Entries compete by `ranks`, or by magnitude.

        `seed` and `shrink` are for QSGD.
        """
        if self.codec == "qsgd":
            body = qsgd.encode(vector, self.bits, np.random.default_rng([seed, 4]), shrink)
        elif self.codec == "ternary":
            body = ternary.encode(vector, self.density, sizes or [len(vector)], ranks)
        else:
            body = topk.encode(vector, self.density, self.bits, ranks)
        return HEADER.pack(ENCODINGS[self.codec], len(vector)) + body

    def expected_size(self, length: int, tensors: int = 1) -> int:
        """Estimate the bytes for a vector whose largest entries are scattered evenly."""
        if self.codec == "qsgd":
            count = qsgd.expected_count(length, self.bits)
            spread = qsgd.levels_of(self.bits) / min(qsgd.BUCKET, length) ** 0.5
            values = qsgd.values_size(length, count, max(1.5, log2(1 + spread) + 2))
        else:
            count = topk.kept(length, self.density)
            values = self._values_size(count, tensors)
        return HEADER.size + bitstream.expected_set_size(length, count) + values

    def largest_size(self, length: int, tensors: int = 1) -> int:
        """Return the most bytes that a vector of this length can take."""
        if self.codec == "qsgd":
            count = length
            values = qsgd.values_size(length, length, min(self.bits, 8) + 1)
        else:
            count = topk.kept(length, self.density)
            if self.codec == "ternary":
                count += tensors  # Each tensor rounds its own count up.
            count = min(length, count)
            values = self._values_size(count, tensors)
        return HEADER.size + bitstream.largest_set_size(length, count) + values

    def _values_size(self, count: int, tensors: int) -> int:
        return ternary.values_size(count, tensors) if self.codec == "ternary" else topk.values_size(count, self.bits)


def encode(vector: Floats, density: float = 1.0, bits: int = FLOAT_BITS) -> bytes:
    """Encode a vector with top-k. With the defaults nothing is lost."""
    return Coding(density, bits).encode(vector)


def decode(blob: bytes, length: int) -> Sparse:
    """Decode a vector that must have `length` finite entries."""
    reader = bitstream.Reader(blob)
    encoding, stated = reader.fields(HEADER)
    if encoding not in _DECODERS:
        raise ProtocolError("the vector has an unknown encoding")
    if stated != length:
        raise ProtocolError(f"the vector has {stated:,} entries where {length:,} are expected")
    count, positions = reader.position_set(length)
    with np.errstate(all="ignore"):
        values = _DECODERS[encoding](reader, count, positions, length)
    reader.end()
    vector = Sparse(length, positions, values, blob)
    if not isfinite(vector.magnitude):
        raise ProtocolError("the vector holds values that are not finite")
    return vector


def dense_size(length: int) -> int:
    """Return the bytes of a vector that is encoded without loss."""
    return Coding().expected_size(length)
