"""A bounded store of the samples that an application records."""

import json
import logging
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tierfed.data import Dataset, as_dataset
from tierfed.digests import digest
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Floats
from tierfed.util.sqlite import open_database

FORMAT = 1
CAPACITY = 10_000
_TABLES = """
CREATE TABLE IF NOT EXISTS samples (id INTEGER PRIMARY KEY AUTOINCREMENT, shape TEXT, x BLOB, y TEXT);
CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT)
"""
_EARLIER = "earlier schema "
log = logging.getLogger(__name__)


class _Recorded(NamedTuple):
    """One sample, as it was recorded."""

    place: int
    """Its place in the order of recording."""
    x: Floats
    y: Any


class SampleStore:
    """The newest samples, in an agent's state folder. Any process may record while the agent trains."""

    def __init__(self, state: Path | str, capacity: int = CAPACITY) -> None:
        if capacity < 1:
            raise UsageError("a sample store needs a capacity of at least 1")
        self._capacity = capacity
        self._lock = threading.Lock()
        self._database = open_database(Path(state) / "samples.db", _TABLES, FORMAT)

    def record(self, x: ArrayLike, y: ArrayLike | None = None) -> None:
        """Add one sample, and drop the oldest if the store is full. It is on disk when this returns.

        Once an agent has joined a job, a sample that does not fit the job is refused here. Tokens and
        autoencoders need no `y`.
        """
        try:
            values = np.asarray(x, "<f4")
            label = json.dumps(np.asarray(y).tolist())
        except (TypeError, ValueError) as error:
            raise UsageError(f"record(x, y): x must be numbers, and y a number or a word ({error})") from error
        with self._lock, self._database as database:
            settings = dict(database.execute("SELECT name, value FROM settings"))
            _check(_Recorded(0, values, json.loads(label)), settings)
            row = (json.dumps(values.shape), values.tobytes(), label)
            newest = database.execute("INSERT INTO samples (shape, x, y) VALUES (?, ?, ?)", row).lastrowid
            database.execute("DELETE FROM samples WHERE id <= ? - ?", (newest, self._capacity))

    def __len__(self) -> int:
        with self._lock:
            return int(self._database.execute("SELECT count(*) FROM samples").fetchone()[0])

    def revision(self) -> int:
        """Return a number that grows with every sample recorded."""
        with self._lock:
            return int(self._database.execute("SELECT coalesce(max(id), 0) FROM samples").fetchone()[0])

    def expect(self, schema: Schema) -> None:
        """Check samples against this job from now on. Those of earlier jobs pass too, until `forget_earlier_jobs`."""
        text = schema.encode().decode()
        with self._lock, self._database as database:
            known = database.execute("SELECT value FROM settings WHERE name = 'schema'").fetchone()
            if known and known[0] != text:
                database.execute("REPLACE INTO settings VALUES (?, ?)", (_EARLIER + digest(known[0].encode()), *known))
            database.execute("REPLACE INTO settings VALUES ('schema', ?)", (text,))

    def forget_earlier_jobs(self) -> None:
        """Refuse from now on any sample that does not fit the present job."""
        with self._lock, self._database as database:
            database.execute("DELETE FROM settings WHERE name LIKE ?", (f"{_EARLIER}%",))

    def read(self, schema: Schema) -> Dataset:
        """Return the samples that fit the job. Those recorded before it was known may not; they stay, unused."""
        with self._lock:
            rows = self._database.execute("SELECT shape, x, y FROM samples ORDER BY id").fetchall()
        # Samples of one shape and one class, or one shape of target, are checked together.
        alike: dict[tuple[str, str], list[_Recorded]] = {}
        for place, (shape, x, y) in enumerate(rows):
            label = json.loads(y)
            label_kind = y if schema.task == "classification" else str(np.shape(label))
            values = np.frombuffer(x, "<f4").reshape(json.loads(shape))
            alike.setdefault((shape, label_kind), []).append(_Recorded(place, values, label))
        parts = [part for samples in alike.values() for part in _fitting(samples, schema)]
        places = [sample.place for samples, _ in parts for sample in samples]
        if unused := len(rows) - len(places):
            log.warning("%d recorded samples do not fit the job's input shape or labels, and are not used", unused)
        # The holdout relies on the order of recording, to tell which samples are neighbours.
        return Dataset.join([Dataset.empty(schema), *(data for _, data in parts)]).take(np.argsort(places))

    def close(self) -> None:
        """Close the store's database."""
        with self._lock:
            self._database.close()


def _check(sample: _Recorded, settings: dict[str, str]) -> None:
    """Refuse a sample that fits neither the present job nor an earlier one.

    A switch to the wrong bundle must not cost the samples that the application records meanwhile.
    """
    earlier = (Schema.decode(text) for name, text in settings.items() if name.startswith(_EARLIER))
    if "schema" in settings and not any(_fitting([sample], schema) for schema in earlier):
        _dataset([sample], Schema.decode(settings["schema"]))


def _dataset(samples: list[_Recorded], schema: Schema) -> Dataset:
    x = np.stack([sample.x for sample in samples])
    return as_dataset(x, np.array([sample.y for sample in samples]), schema, "record(x, y)")


def _fitting(samples: list[_Recorded], schema: Schema) -> list[tuple[list[_Recorded], Dataset]]:
    """Return the samples that fit, in groups with their data. If the whole list does not, each is tried alone."""
    try:
        return [(samples, _dataset(samples, schema))]
    except UsageError:
        if len(samples) <= 1:
            return []
        return [part for sample in samples for part in _fitting([sample], schema)]
