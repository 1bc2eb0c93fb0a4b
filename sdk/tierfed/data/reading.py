"""Reading a path, or arrays in memory, into a `Dataset`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tierfed.data.csv.columns import find_header
from tierfed.data.csv.reader import read_csv
from tierfed.data.dataset import Dataset
from tierfed.data.limits import check_size
from tierfed.data.npzfile import read_npz
from tierfed.data.samples import Samples, from_arrays
from tierfed.data.sources import data_files, is_csv, is_text, reading
from tierfed.data.tokens import encode_text, read_text, windows
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array


def read_data(path: Path | str, schema: Schema) -> Dataset:
    """Read an `.npz`, a `.csv`, a `.txt`, or a folder with one such file for each device."""
    path = Path(path)
    parts = []
    rows = 0
    size = 0
    with reading(path):
        for file in data_files(path, schema):
            part = read_file(file, schema).numbered(schema)
            if file != path:
                part = replace(part, owners=np.broadcast_to(np.array(file.stem), len(part)))
            rows += len(part)
            size += part.x.nbytes + part.y.nbytes
            check_size(path, rows, size)
            parts.append(part)
        return Dataset.join(parts)


def read_file(path: Path, schema: Schema) -> Samples:
    """Read one data file, with its labels as they are written."""
    with reading(path):
        if is_text(path):
            return Samples(*windows(encode_text(read_text(path), schema), schema, str(path)))
        return read_csv(find_header(path, schema), schema) if is_csv(path) else read_npz(path, schema)


def as_dataset(x: ArrayLike, y: ArrayLike | None, schema: Schema, place: str) -> Dataset:
    """Check and number a batch of samples as if it came from a file. `place` names it in errors.

    The result is a copy, so the caller may go on using its buffers.
    """
    labels = None if y is None else _copy(y, "y", place)
    return from_arrays(_copy(x, "x", place), labels, None, schema, place).numbered(schema)


def _copy(values: ArrayLike, name: str, place: str) -> Array:
    try:
        return np.asarray(values).copy()
    except ValueError as error:
        raise UsageError(f"{place}: the samples in {name} differ in shape; give all the same one") from error
