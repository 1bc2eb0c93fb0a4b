"""A device's own samples: its data files and those that its application has recorded."""

import threading
from math import prod
from pathlib import Path

from tierfed.data import Dataset
from tierfed.data.following import Follower
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed_agent.data.sample_store import SampleStore
from tierfed_agent.storage.memory import SAMPLE_BYTES, bytes_resident


class LocalData:
    """A device's samples. Whenever they are asked for, what has changed meanwhile is read."""

    def __init__(self, path: Path | None, store: SampleStore) -> None:
        self._path = path
        self._store = store
        self._lock = threading.Lock()
        self._schema: Schema | None = None
        self._follower: Follower | None = None
        self._files_revision: object = None
        self._from_files: Dataset | None = None
        self._store_revision: object = None
        self._data: Dataset | None = None
        self._first_bytes = 0
        """The memory that the first reading for the present job took, and the first for each job before it."""
        self._first_samples = 0

    def __call__(self, schema: Schema) -> Dataset:
        with self._lock:
            resident = bytes_resident() if schema != self._schema or not self._first_samples else None
            data = self._read(schema)
            self._note_memory(data, schema, resident)
            return data

    def _note_memory(self, data: Dataset, schema: Schema, resident_before: int | None) -> None:
        """Note what the samples take. That is measured when they are first read, since no task is at work then.

        A later sample counts twice, since it is kept both by itself and among all the others.
        """
        samples = len(data) + data.count_unlabelled()
        if resident_before is not None:
            self._first_bytes = max(0, self._first_bytes + bytes_resident() - resident_before)
            self._first_samples = samples
        each = 2 * 4 * prod(schema.input) // (data.reach + 1)
        SAMPLE_BYTES[self._path] = self._first_bytes + each * max(0, samples - self._first_samples)

    def _read(self, schema: Schema) -> Dataset:
        if schema != self._schema:
            self._store.expect(schema, self._path)
            self._schema = schema
            self._follower = Follower(self._path, schema) if self._path else None
            self._from_files = None
            self._data = None
        if self._follower:
            self._follow(self._follower)
        revision = self._store.revision()
        if self._data is None or self._store_revision != revision:
            self._data = None
            self._data = self._with_recorded(schema)
            self._store_revision = revision
        return self._data

    def _follow(self, follower: Follower) -> None:
        revision = follower.revision()
        if self._from_files is None or self._files_revision != revision:
            self._data = None  # Free the old copy before the new one is read.
            self._from_files = None
            self._from_files = follower.read()
            self._files_revision = revision

    def _with_recorded(self, schema: Schema) -> Dataset:
        """Join the files' samples and the recorded ones that fit the job."""
        files = [] if self._from_files is None else [self._store.without_copied_rows(self._from_files)]
        stored = len(self._store)
        recorded = self._store.read(schema)
        data = Dataset.join([*files, recorded])
        if stored and not (len(data) or data.count_unlabelled()):
            raise UsageError(f"none of its {stored:,} recorded samples fits the job's input shape and labels")
        if len(data) and len(recorded) + recorded.count_unlabelled() >= stored:
            self._store.forget_earlier_jobs()
        return data
