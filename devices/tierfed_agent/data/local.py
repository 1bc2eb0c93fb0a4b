"""A device's own samples: its data file and those that its application has recorded."""

import threading
from pathlib import Path

from tierfed.data import Dataset, read_data
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed_agent.data.sample_store import SampleStore


class LocalData:
    """A device's samples, which are read whenever they are asked for, unless nothing has changed meanwhile."""

    def __init__(self, path: Path | None, store: SampleStore) -> None:
        self._path = path
        self._store = store
        self._lock = threading.Lock()
        self._schema: Schema | None = None
        self._revision: object = None
        self._data: Dataset | None = None

    def __call__(self, schema: Schema) -> Dataset:
        with self._lock:
            if schema != self._schema:
                self._store.expect(schema)
                self._schema = schema
                self._data = None
            revision = (self._file_revision(), self._store.revision())
            if self._data is None or self._revision != revision:
                self._data = None  # Free the old copy before the new one is read.
                self._data = self._read(schema)
                self._revision = revision
            return self._data

    def _read(self, schema: Schema) -> Dataset:
        """Join the data file and the recorded samples that fit the job."""
        files = [read_data(self._path, schema)] if self._path else []
        stored = len(self._store)
        recorded = self._store.read(schema)
        data = Dataset.join([*files, recorded])
        if stored and not len(data):
            raise UsageError(f"none of its {stored:,} recorded samples fits the job's input shape and labels")
        if len(data) and len(recorded) >= stored:
            self._store.forget_earlier_jobs()
        return data

    def _file_revision(self) -> list[tuple[int, ...]]:
        """Return a value that changes whenever a data file does."""
        if self._path is None:
            return []
        try:
            paths = sorted(self._path.iterdir()) if self._path.is_dir() else [self._path]
            stats = [path.stat() for path in paths]
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
        return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]
