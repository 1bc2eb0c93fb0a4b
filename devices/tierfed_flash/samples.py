"""Samples for the C client, as `ports/common/tf_recording.c` reads them from flash or a file."""

import struct
from math import prod

import numpy as np

from tierfed.bundle import Bundle
from tierfed.data import Dataset, read_data
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats
from tierfed_flash.order import Order
from tierfed_flash.sealing import HEADER, sealed

MAGIC = b"TFSA"
VERSION = 1
FORMS = ("<f4", "<f2", "<i2")
_SHAPE = struct.Struct("<IIII")


def encode(schema: Schema, dataset: Dataset) -> bytes:
    """Encode a data set as the sealed record that the C client reads."""
    if not schema.needs_labels:
        raise UsageError(f"the C client trains classification and regression, and this job's task is {schema.task}")
    x = _narrowest(np.asarray(dataset.x))
    y = dataset.y.astype("<f4")
    size = HEADER.size + _SHAPE.size + y.nbytes + x.nbytes
    if size >= 1 << 31:
        raise UsageError(f"the samples take {size:,} bytes, and the C client reads less than 2 GiB")
    targets = schema.outputs if schema.task == "regression" else 1
    shape = _SHAPE.pack(len(dataset), prod(schema.input), targets, FORMS.index(x.dtype.str))
    return sealed(MAGIC, VERSION, b"".join((shape, y.tobytes(), x.tobytes())))


def from_order(order: Order) -> bytes:
    """Read the order's data as its bundle says, and encode it."""
    if order.data is None:
        raise UsageError(f"{order.id} has no samples; name a file with --data")
    if order.bundle is None:
        raise UsageError(f"the C client cannot read {order.data} itself; name the job's bundle with --bundle")
    schema = Bundle.load(order.bundle).card.data
    return encode(schema, read_data(order.data, schema))


def _narrowest(x: Floats) -> Array:
    """Convert the inputs to 16 bits if that loses nothing, and otherwise to float32."""
    for form in FORMS[1:]:
        with np.errstate(over="ignore", invalid="ignore"):
            narrow: Array = x.astype(form)
        if np.array_equal(narrow, x, equal_nan=True):
            return narrow
    return x.astype(FORMS[0])
