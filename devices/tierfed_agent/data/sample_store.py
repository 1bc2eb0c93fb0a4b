"""A bounded store of the samples that an application records, and labels then or later."""

import json
import logging
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tierfed.data import Dataset
from tierfed.data.labels import meaning
from tierfed.digests import digest
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Floats
from tierfed_agent.data.recorded import Recorded, Time, as_data, as_inputs, as_label, as_seconds, fitting
from tierfed_agent.data.sample_table import HAS_LABEL, NO_LABEL, insert, keep_newest, open_samples, select

CAPACITY = 10_000
_EARLIER = "earlier schema "
_COMING = "coming class "
_NEWEST_ID = "(SELECT coalesce(max(seq), 0) FROM sqlite_sequence)"
log = logging.getLogger(__name__)


class SampleStore:
    """The newest samples, in an agent's state folder. Any process may record and label while the agent trains.

    It keeps `capacity` samples that have a label, and as many that have none, so that neither kind displaces the other.
    """

    def __init__(self, state: Path | str, capacity: int = CAPACITY) -> None:
        if capacity < 1:
            raise UsageError("a sample store needs a capacity of at least 1")
        self._capacity = capacity
        self._lock = threading.Lock()
        self._database = open_samples(Path(state) / "samples.db")

    def record(self, x: ArrayLike, y: ArrayLike | None = None, *, time: Time | None = None) -> int:
        """Add one sample and return its id. It is on disk when this returns.

        Without `y`, it is not trained on until it is labelled; tokens and autoencoders need no label. `time` is now
        by default. Once an agent has joined a job, a sample that does not fit the job is refused here.
        """
        seconds = as_seconds(datetime.now(UTC) if time is None else time)
        with self._writing() as database:
            settings = _settings(database)
            sample = replace(Recorded.of(x, as_label(y), _present(settings)), time=seconds)
            id = insert(database, _checked(sample, settings, "record(x, y)"))
            keep_newest(database, self._capacity)
            return id

    def label(self, id: int, y: ArrayLike | None) -> None:
        """Give a sample its label, or another one. With None, it has none again."""
        if not (isinstance(id, int | np.integer) and 0 < id < 2**63):
            raise UsageError(f"{id!r:.80} is no sample's id; give one that `record` or `least_sure` returned")
        if not self._label("id = ?", [int(id)], y):
            raise UsageError(
                f"there is no sample {id}; if newer ones have pushed it out, label sooner or raise the store's capacity"
            )

    def label_span(self, start: Time, end: Time, y: ArrayLike | None) -> int:
        """Give that label to every sample whose time is from `start` to `end`, both included. Return their number."""
        span = [as_seconds(start), as_seconds(end)]
        if span[0] > span[1]:
            raise UsageError(f"the span ends at {end}, before its start at {start}")
        return self._label("time BETWEEN ? AND ?", span, y)

    def allow_class(self, label: str | int) -> None:
        """Take samples of a class that the job does not have yet. They wait, unlabelled, for a switch that adds it."""
        with self._writing() as database:
            database.execute("REPLACE INTO settings VALUES (?, ?)", (_COMING + str(label), str(label)))

    def __len__(self) -> int:
        with self._lock:
            return int(self._database.execute("SELECT count(*) FROM samples").fetchone()[0])

    def revision(self) -> int:
        """Return a number that grows whenever a sample is recorded or labelled."""
        labellings = "(SELECT coalesce(max(value), 0) FROM settings WHERE name = 'labellings')"
        with self._lock:
            return int(self._database.execute(f"SELECT {_NEWEST_ID} + {labellings}").fetchone()[0])

    def expect(self, schema: Schema, data: Path | None = None) -> None:
        """Check samples against this job from now on. Those of earlier jobs pass too, until `forget_earlier_jobs`.

        `data` is the device's own file or folder, whose unlabelled rows an application may then ask about.
        """
        with self._writing() as database:
            known = _present(_settings(database))
            if known and known != schema:
                earlier = known.encode()
                database.execute("REPLACE INTO settings VALUES (?, ?)", (_EARLIER + digest(earlier), earlier.decode()))
                _name_moved_classes(database, known, schema)
            database.execute("REPLACE INTO settings VALUES ('schema', ?)", (schema.encode().decode(),))
            database.execute("REPLACE INTO settings VALUES ('data', ?)", (str(data.absolute()) if data else "",))

    def forget_earlier_jobs(self) -> None:
        """Refuse from now on any sample that does not fit the present job."""
        with self._lock, self._database as database:
            database.execute("DELETE FROM settings WHERE name LIKE ?", (f"{_EARLIER}%",))

    def read(self, schema: Schema) -> Dataset:
        """Return the samples that fit the job. Those recorded before it was known may not; they stay, unused."""
        with self._lock:
            samples = select(self._database, "true")
            settings = _settings(self._database)
        parts = fitting((_as_seen(sample, schema, settings) for sample in samples), schema)
        if unused := len(samples) - sum(len(group) for group, _ in parts):
            log.warning("%d recorded samples do not fit the job's input shape or labels, and are not used", unused)
        data = Dataset.join([Dataset.empty(schema), *(data for _, data in parts)])
        ids = [sample.id for group, data in parts if len(data) for sample in group]
        # The holdout relies on the order of recording, to tell which samples are neighbours.
        return replace(data.take(np.argsort(ids)), unlabelled=data.unlabelled)

    def unlabelled(self, schema: Schema) -> list[tuple[list[Recorded], Floats]]:
        """Return the samples that have no label and fit that job, in groups with their inputs."""
        with self._lock:
            samples = select(self._database, NO_LABEL)
        return [(group, data.unlabelled.x[:]) for group, data in fitting(samples, schema) if data.unlabelled]

    def data_file(self) -> tuple[Path, Schema] | None:
        """Return the agent's own file or folder, with the job by which it reads that, if it has both."""
        with self._lock:
            settings = _settings(self._database)
        schema = _present(settings)
        return (Path(settings["data"]), schema) if schema and settings.get("data") else None

    def copy_row(self, x: Floats, schema: Schema) -> Recorded:
        """Give an unlabelled row of the data file an id, by keeping a copy. The file itself is never written."""
        origin = digest(x.tobytes())
        with self._writing() as database:
            if not select(database, "origin = ?", [origin]):
                insert(database, Recorded.of(x, None, schema), origin)
            return select(database, "origin = ?", [origin])[0]

    def without_copied_rows(self, file: Dataset) -> Dataset:
        """Return the data file's samples without the unlabelled ones of which the store has a copy."""
        with self._lock:
            copied = {row[0] for row in self._database.execute("SELECT origin FROM samples WHERE origin IS NOT NULL")}
        if not (copied and file.unlabelled):
            return file
        others = np.flatnonzero([digest(x.tobytes()) not in copied for x in file.unlabelled.x])
        return replace(file, unlabelled=file.unlabelled.take(others))

    def close(self) -> None:
        """Close the store's database."""
        with self._lock:
            self._database.close()

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """Hold a transaction in which no other process can write."""
        with self._lock, self._database as database:
            database.execute("BEGIN IMMEDIATE")
            yield database

    def _label(self, condition: str, values: Sequence[object], y: ArrayLike | None) -> int:
        """Label the samples that meet the condition, and count them. A label that the job refuses changes none."""
        label = as_label(y)
        with self._writing() as database:
            samples = select(database, condition, values)
            if not samples:
                return 0
            label = _checked(replace(samples[-1], y=label), _settings(database), "label(y)").y
            change = f"UPDATE samples SET y = ?, labelled_after = {_NEWEST_ID} WHERE {condition}"
            database.execute(change, [json.dumps(label), *values])
            database.execute(
                "INSERT INTO settings VALUES ('labellings', 1) ON CONFLICT DO UPDATE SET value = value + 1"
            )
            return len(samples)


def _settings(database: sqlite3.Connection) -> dict[str, str]:
    return dict(database.execute("SELECT name, value FROM settings"))


def _present(settings: dict[str, str]) -> Schema | None:
    return Schema.decode(settings["schema"]) if "schema" in settings else None


def _checked(sample: Recorded, settings: dict[str, str], place: str) -> Recorded:
    """Refuse a sample that fits neither the present job nor an earlier one, and return it as it is to be stored.

    A switch to the wrong bundle must not cost the samples that the application records meanwhile.
    """
    schema = _present(settings)
    earlier = (Schema.decode(text) for name, text in settings.items() if name.startswith(_EARLIER))
    if not schema or any(fitting([sample], job) for job in earlier):
        return sample
    if _waits_for_its_class(sample.y, schema, settings):
        as_inputs([sample], schema, place)
        return sample
    try:
        data = as_data([sample], schema, place)
    except UsageError as error:
        if schema.task == "classification" and np.ndim(sample.y) == 0 and fitting([replace(sample, y=None)], schema):
            advice = f"If a switch is going to add that class, call allow_class({sample.y!r:.80}) first"
            raise UsageError(f"{error}. {advice}") from error
        raise
    return sample if len(data) else replace(sample, y=None)  # Its label is one of the spellings of a missing value.


def _as_seen(sample: Recorded, schema: Schema, settings: dict[str, str]) -> Recorded:
    return replace(sample, y=None) if _waits_for_its_class(sample.y, schema, settings) else sample


def _waits_for_its_class(y: Any, schema: Schema, settings: dict[str, str]) -> bool:
    """Say whether a label is of a class that is allowed, and that the job has yet to get."""
    coming = {meaning(label) for name, label in settings.items() if name.startswith(_COMING)}
    if not coming or schema.task != "classification" or y is None or meaning(str(y)) not in coming:
        return False
    return meaning(str(y)) not in (map(meaning, schema.labels) if schema.labels else range(schema.outputs))


def _name_moved_classes(database: sqlite3.Connection, old: Schema, new: Schema) -> None:
    """A label may be given as its class's number. If the next job gives the class another, store its name."""
    names = list(map(meaning, old.labels or ()))
    if old.task != "classification" or not all(isinstance(name, str) for name in names):
        return
    new_places = {meaning(name): place for place, name in enumerate(new.labels or ())}
    moved = {place: name for place, name in enumerate(old.labels or ()) if new_places.get(names[place], place) != place}
    for (stored,) in database.execute(f"SELECT DISTINCT y FROM samples WHERE {HAS_LABEL}").fetchall():
        place = meaning(" ".join(map(str, np.ravel(json.loads(stored)))))
        if isinstance(place, float) and place in moved:
            database.execute("UPDATE samples SET y = ? WHERE y = ?", (json.dumps(moved[int(place)]), stored))
