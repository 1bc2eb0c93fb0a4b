"""Reading a device's files again and again as they change, with work only for what is new."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tierfed.data.csv.columns import find_header
from tierfed.data.csv.reader import Table, TableReader
from tierfed.data.dataset import Dataset, Remark
from tierfed.data.labels import Labels, is_known, present
from tierfed.data.reading import in_parts, joined, read_part, read_table, warn
from tierfed.data.samples import Samples
from tierfed.data.sources import DataFile, data_files, reading
from tierfed.data.wording import listing, nearest
from tierfed.errors import UsageError
from tierfed.schema import Schema

EDGE = 1024
"""A file has only grown if so many bytes are as they were, at its start and before its earlier end."""


class Stamp(NamedTuple):
    """What tells one state of a file from another."""

    inode: int
    size: int
    changed: int

    @staticmethod
    def of(path: Path) -> "Stamp":
        with reading(path):
            stat = path.stat()
        return Stamp(stat.st_ino, stat.st_size, stat.st_ctime_ns)


@dataclass
class _FollowedLog:
    """A log, and how its file was when it was last read."""

    reader: TableReader
    table: Table | None
    stamp: Stamp
    edges: bytes


class Follower:
    """A reader of one file or folder, for one schema, which keeps the readings of its logs between calls."""

    def __init__(self, path: Path, schema: Schema) -> None:
        self._path = path
        self._schema = schema
        self._logs: dict[Path, _FollowedLog] = {}
        self._remarked: set[tuple[Path, str]] = set()

    def revision(self) -> list[tuple[DataFile, Stamp]]:
        """Return a value that changes whenever a data file does."""
        return [(file, Stamp.of(file.path)) for file in data_files(self._path, self._schema)]

    def read(self) -> Dataset:
        """Return what `read_data` would, except that samples of a class that the job lacks count as unlabelled."""
        files = data_files(self._path, self._schema)
        self._logs = {file.path: self._logs[file.path] for file in files if file.path in self._logs}
        table_of = self._log if self._schema.window else read_table
        parts = [read_part(part, self._schema, table_of) for part in in_parts(files)]
        data = joined(self._path, _with_new_classes_aside(parts, self._path, self._schema), self._schema)
        remarks = {(remark.file, remark.kind): remark.text for remark in data.remarks if remark.kind != "gaps"}
        warn(text for about, text in remarks.items() if about not in self._remarked)
        self._remarked |= remarks.keys()
        return data

    def _log(self, path: Path, schema: Schema) -> Table:
        """Return a log's table. Only its new lines are parsed, unless it was replaced or edited."""
        stamp = Stamp.of(path)
        known = self._logs.pop(path, None)
        if known and known.table and known.stamp == stamp:
            self._logs[path] = known
            return known.table
        edges = _edges(path, stamp.size)
        table = None
        if known and _has_only_grown(path, known, stamp):
            known.table = None  # With no view of them left, its arrays can grow in place.
            # The first few rows may have misled, as about the order of a date. A fresh start then mends that.
            with suppress(UsageError):
                reader = known.reader
                table = reader.read()
        if table is None:
            reader = TableReader(find_header(path, schema), schema)
            table = reader.read()
        self._logs[path] = _FollowedLog(reader, table, stamp, edges)
        return table


def _with_new_classes_aside(parts: list[Samples], path: Path, schema: Schema) -> list[Samples]:
    """Take the labels off the samples of any class that the job lacks, so that the device trains on the rest.

    A device often meets a new class before a switch adds it to the job. A label that looks like a misspelling stays
    an error, and so does data in which no label is known.
    """
    if schema.task != "classification" or not schema.labels:
        return parts
    columns = [part.y for part in parts if isinstance(part.y, Labels)]
    counts = present(sum((labels.counts() for labels in columns), Counter[str]()), schema)
    new = {word for word in counts if not is_known(word, schema) and not nearest(word, schema.labels, cutoff=0.8)}
    if not new or new == counts.keys():
        return parts
    text = f"{path}: the job has no class {listing(sorted(new))}, so those samples wait until a switch adds it."
    remark = Remark(path, "skipped rows", sum(counts[word] for word in new), text)
    parts = [replace(parts[0], remarks=(*parts[0].remarks, remark)), *parts[1:]]
    return [
        replace(part, y=replace(part.y, spellings=["" if word in new else word for word in part.y.spellings]))
        if isinstance(part.y, Labels)
        else part
        for part in parts
    ]


def _has_only_grown(path: Path, known: _FollowedLog, now: Stamp) -> bool:
    before = known.stamp
    return before.inode == now.inode and EDGE <= before.size < now.size and _edges(path, before.size) == known.edges


def _edges(path: Path, size: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        start = file.read(min(EDGE, size))
        file.seek(max(0, size - EDGE))
        return start + file.read(min(EDGE, size))
