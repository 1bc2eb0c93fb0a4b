"""Reading a path, or arrays in memory, into a `Dataset`."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tierfed.data import media
from tierfed.data.categories import with_codes
from tierfed.data.csv.columns import find_header
from tierfed.data.csv.reader import Table, TableReader
from tierfed.data.dataset import Dataset
from tierfed.data.labels import Labels
from tierfed.data.lazy import LazyArray
from tierfed.data.limits import check_size
from tierfed.data.logs.cutting import cut_log
from tierfed.data.npzfile import read_npz
from tierfed.data.samples import Samples, from_arrays
from tierfed.data.sources import DataFile, data_files, is_media, is_table, is_text, reading
from tierfed.data.tokens import encode_text, read_text, windows
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array

MOST_WARNINGS = 5
log = logging.getLogger(__name__)

Part = tuple[DataFile, ...]
"""Files that are read together: all the clips or images of a folder, or else one file."""
ReadTable = Callable[[Path, Schema], Table]


def read_data(path: Path | str, schema: Schema) -> Dataset:
    """Read an `.npz`, a table, a log, a text, or a folder of those or of clips or images."""
    path = Path(path)
    parts = (read_part(files, schema) for files in in_parts(data_files(path, schema)))
    data = joined(path, parts, schema)
    warn(remark.text for remark in data.remarks if remark.kind != "gaps")
    return data


def in_parts(files: Sequence[DataFile]) -> list[Part]:
    return [tuple(files)] if is_media(files[0].path) else [(file,) for file in files]


def read_table(path: Path, schema: Schema) -> Table:
    return TableReader(find_header(path, schema), schema).read()


def read_part(files: Part, schema: Schema, table_of: ReadTable = read_table) -> Samples:
    """Read a part, with its labels as they are written."""
    path, owner, label = files[0]
    with reading(path):
        if is_media(path):
            return _read_media(files, schema)
        if is_text(path, schema):
            samples = Samples(*windows(encode_text(read_text(path, schema.encoding), schema), schema, str(path)))
        elif not is_table(path, schema):
            samples = read_npz(path, schema)
        elif schema.window:
            samples = cut_log(table_of(path, schema), schema)
        else:
            samples = _row_by_row(table_of(path, schema), schema)
    count = len(samples.x)
    if label is not None and samples.y is None:  # An .npz keeps any labels of its own.
        samples = replace(samples, y=Labels([label], np.zeros(count, np.uint8), lambda _: str(path)))
    if owner is not None:
        owners = np.broadcast_to(np.array(owner), count)
        samples = replace(samples, owners=LazyArray([owners]) if schema.window else owners)
    return samples


def joined(path: Path, parts: Iterable[Samples], schema: Schema) -> Dataset:
    """Number the labels of some parts, and join them, if they stay within the limits together."""

    def numbered() -> Iterator[Dataset]:
        rows = 0
        size = 0
        for part in parts:
            data = part.numbered(schema)
            rows += len(part.x)
            size += part.x.nbytes + data.y.nbytes if part.memory is None else part.memory
            check_size(path, rows, size)
            yield data

    with reading(path):
        return Dataset.join(numbered())


def warn(texts: Iterable[str]) -> None:
    """Log the first few of a reader's remarks."""
    texts = list(texts)
    for text in texts[:MOST_WARNINGS]:
        log.warning("%s", text)
    if len(texts) > MOST_WARNINGS:
        log.warning("There are %d more such remarks; `tierfed data` lists them.", len(texts) - MOST_WARNINGS)


def _row_by_row(table: Table, schema: Schema) -> Samples:
    """Make a sample of each of a table's rows."""
    if schema.rate:
        raise UsageError(f"{table.path}: rate resamples a log; add window = <rows in a sample> under [data]")
    owners = None
    if table.owners:
        rows = len(table.inputs)
        check_size(table.path, rows, rows * 4 * max(map(len, table.owners.spellings), default=0))
        owners = np.array(table.owners.spellings, np.str_)[table.owners.codes]
    y = table.y
    if isinstance(y, np.ndarray) and y.shape[1] != schema.outputs:
        raise UsageError(
            f"{table.path}: a forecast takes its targets from the rows after a window; add window = <rows> under "
            f"[data], or name all {schema.outputs} columns to predict in label"
        )
    return Samples(table.inputs.reshape(-1, *schema.input), y, owners, words=table.words, remarks=table.remarks)


def _read_media(files: Sequence[DataFile], schema: Schema) -> Samples:
    if schema.has_targets:
        raise UsageError(
            f"{files[0].path}: a clip or an image has only the name of its folder for a label, and {schema.task} "
            "needs numbers; give the samples in an .npz"
        )
    opened = media.open_media([file.path for file in files], schema)
    kept = [files[index] for index in opened.kept]
    names, firsts, codes = np.unique([file.label or "" for file in kept], return_index=True, return_inverse=True)
    labels = Labels(names.tolist(), codes, lambda code: str(kept[firsts[code]].path))
    owners = [file.owner for file in kept]
    return Samples(
        opened.x, labels, np.array(owners, np.str_) if all(owners) else None, remarks=tuple(opened.remarks), memory=0
    )


def as_dataset(x: ArrayLike, y: ArrayLike | None, schema: Schema, place: str) -> Dataset:
    """Check and number a batch of samples as if it came from a file. `place` names it in errors.

    The result is a copy, so the caller may go on using its buffers.
    """
    labels = None if y is None else _copy(y, "y", place)
    inputs = _copy(with_codes(x, schema) if schema.categories else x, "x", place)
    return from_arrays(inputs, labels, None, schema, place).numbered(schema)


def _copy(values: ArrayLike, name: str, place: str) -> Array:
    try:
        return np.asarray(values).copy()
    except ValueError as error:
        raise UsageError(f"{place}: the samples in {name} differ in shape; give all the same one") from error
