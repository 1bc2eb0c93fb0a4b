"""Split learning's exchange: a batch's activations and targets go up, and the activation gradient comes back.

Clipping needs the L2 norm of the whole model's gradient, of which each side has a part. So the answer has the gateway's
squared norm, and the next note has the total, with which the gateway then takes its own step.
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
    """What a device sends for one step: the activations at the cut layer, and the targets."""

    squares: float
    """The squared L2 norm of the whole model's gradient in the step before."""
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
        start, end = _target_span(schema, rows)
        if not 0 < rows <= most_rows or len(blob) < end:
            raise ProtocolError("a batch is empty, cut short, or larger than its task's")
        y = np.frombuffer(blob[start:end], "<f4")
        labels = None
        if not np.isfinite(y).all() or (schema.has_classes and not np.isin(y, np.arange(schema.outputs)).all()):
            raise ProtocolError("a batch has a target that is not one of the classes, or not finite")
        if schema.has_classes:
            labels = upload.decode_labels(blob[_HEADER.size : start], schema.outputs)
        activations = codec.decode(blob[end:], rows * cut).dense().reshape(rows, cut)
        targets = y.astype(np.int64) if schema.has_classes else y.reshape(rows, -1)
        return cls(read_squares(blob), labels, targets, activations)


def largest_batch(schema: Schema, cut: int, rows: int) -> int:
    """Return the most bytes that an encoded batch of so many rows can take."""
    return _target_span(schema, rows)[1] + codec.Coding().largest_size(rows * cut) + rows * cut // 8


def _target_span(schema: Schema, rows: int) -> tuple[int, int]:
    """Return the offsets at which the targets start and end in an encoded batch."""
    if schema.has_classes:
        start = _HEADER.size + upload.labels_size(schema.outputs)
        return start, start + 4 * rows
    return _HEADER.size, _HEADER.size + 4 * rows * schema.outputs


def read_squares(blob: bytes) -> float:
    """Return the squared L2 norm with which a blob starts."""
    if len(blob) >= SQUARES.size:
        squares = float(SQUARES.unpack_from(blob)[0])
        if 0 <= squares < inf:
            return squares
    raise ProtocolError("a gradient's length is missing, or not finite")


def encode_activation_gradient(squares: float, slope: Floats, bits: int) -> bytes:
    """Encode the gateway's answer: its squared L2 norm, and the activation gradient.

    The gradient is quantized with a step that reaches its largest value in so many bits, with the sign.
    """
    values = slope.ravel()
    largest = float(np.abs(values).max())
    if bits < codec.FLOAT_BITS and largest:
        step = np.float32(2.0 ** max(round(log2(largest)) - bits + 1, weight_delta.LEAST_EXPONENT))
        values = np.rint(values / step) * step + np.float32(0)
    return SQUARES.pack(squares) + weight_delta.encode(values, [len(values)])


def decode_activation_gradient(blob: bytes, rows: int, cut: int) -> tuple[float, Floats]:
    """Return the gateway's squared L2 norm and the activation gradient."""
    return read_squares(blob), weight_delta.decode(blob[SQUARES.size :], rows * cut).reshape(rows, cut)
