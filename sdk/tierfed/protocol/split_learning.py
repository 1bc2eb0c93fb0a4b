"""Split learning's exchange: a batch's activations and targets go up, and the loss's gradient there comes back.

Clipping needs the length of the whole model's gradient, of which each side has a part. So the answer has the
gateway's squared length, and the next note has the total, with which the gateway then takes its own step.
"""

from dataclasses import dataclass
from math import inf, log2
from struct import Struct

import numpy as np

from tierfed.compression import codec, weight_delta
from tierfed.errors import ProtocolError
from tierfed.protocol import upload
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats, Mask

SQUARES = Struct("<f")
_HEADER = Struct("<fI")


@dataclass(frozen=True)
class Batch:
    squares: float
    """Of the last batch's whole gradient."""
    labels: Mask | None
    """The classes that the device has."""
    y: Array
    activations: Floats

    def encode(self, bits: int) -> bytes:
        labels = b"" if self.labels is None else upload.encode_labels(self.labels)
        parts = _HEADER.pack(self.squares, len(self.y)), labels, self.y.astype("<f4").tobytes()
        return b"".join(parts) + codec.encode(self.activations.ravel(), 1.0, bits)

    @classmethod
    def decode(cls, blob: bytes, schema: Schema, cut: int, most_rows: int) -> "Batch":
        rows = _HEADER.unpack_from(blob)[1] if len(blob) > _HEADER.size else 0
        start, end = _places(schema, rows)
        if not 0 < rows <= most_rows or len(blob) < end:
            raise ProtocolError("a batch is empty, cut short, or larger than its task's")
        y = np.frombuffer(blob[start:end], "<f4")
        labels = None
        if not np.isfinite(y).all() or (schema.has_classes and not np.isin(y, np.arange(schema.outputs)).all()):
            raise ProtocolError("a batch has a target that is not one of the classes, or not finite")
        if schema.has_classes:
            labels = upload.decode_labels(blob[_HEADER.size : start], schema.outputs)
        activations = codec.decode(blob[end:], rows * cut).dense().reshape(rows, cut)
        return cls(
            read_squares(blob), labels, y.astype(np.int64) if schema.has_classes else y.reshape(rows, -1), activations
        )


def largest_batch(schema: Schema, cut: int, rows: int) -> int:
    return _places(schema, rows)[1] + codec.Coding().largest_size(rows * cut) + rows * cut // 8


def _places(schema: Schema, rows: int) -> tuple[int, int]:
    """Where the targets start and end."""
    start = _HEADER.size + upload.labels_size(schema.outputs) * schema.has_classes
    return start, start + 4 * rows * (1 if schema.has_classes else schema.outputs)


def read_squares(blob: bytes) -> float:
    if len(blob) < SQUARES.size or not 0 <= (squares := float(SQUARES.unpack_from(blob)[0])) < inf:
        raise ProtocolError("a gradient's length is missing, or not finite")
    return squares


def encode_slope(squares: float, slope: Floats, bits: int) -> bytes:
    """On a grid that reaches its largest value in so many bits, with the sign."""
    values = slope.ravel()
    if bits < codec.FLOAT_BITS and (largest := float(np.abs(values).max())):
        step = np.float32(2.0 ** max(round(log2(largest)) - bits + 1, weight_delta.LEAST_EXPONENT))
        values = np.rint(values / step) * step + np.float32(0)
    return SQUARES.pack(squares) + weight_delta.encode(values, [len(values)])


def decode_slope(blob: bytes, rows: int, cut: int) -> tuple[float, Floats]:
    return read_squares(blob), weight_delta.decode(blob[SQUARES.size :], rows * cut).reshape(rows, cut)
