"""The stored format of `samples.db`: its tables, and the rows of its samples."""

import json
import sqlite3
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tierfed.util.sqlite import cannot_save, open_database
from tierfed_agent.data.recorded import Recorded

FORMAT = 2
NO_LABEL = "y = 'null'"
HAS_LABEL = "y != 'null'"
_AGE = "coalesce(labelled_after, id)"
"""A sample that was labelled later is as new as its label."""
_ADDED_COLUMNS = (
    "words TEXT",
    "time REAL",
    "labelled_after INTEGER",  # The newest id at the time when it got its label.
    "origin TEXT",  # The digest of the data file's row of which it is a copy.
)
"""The columns that format 1 lacks. It has no indexes either."""
_INDEXES = (
    f"CREATE INDEX IF NOT EXISTS labelled ON samples ({_AGE}) WHERE {HAS_LABEL}",
    f"CREATE INDEX IF NOT EXISTS unlabelled ON samples ({_AGE}) WHERE {NO_LABEL}",
    "CREATE UNIQUE INDEX IF NOT EXISTS copies ON samples (origin) WHERE origin IS NOT NULL",
)
_TABLES = f"""
CREATE TABLE IF NOT EXISTS samples (
    id INTEGER PRIMARY KEY AUTOINCREMENT, shape TEXT, x BLOB, y TEXT, {", ".join(_ADDED_COLUMNS)}
);
CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT);
{";".join(_INDEXES)}
"""


def open_samples(path: Path) -> sqlite3.Connection:
    """Open or create the file, and bring it up to the present format. Other processes may be doing the same."""
    database = open_database(path, _TABLES, FORMAT)
    try:
        if _format_of(database) < FORMAT:
            _migrate(database)
    except sqlite3.Error as error:
        database.close()
        raise cannot_save(path.parent, error) from error
    return database


def _migrate(database: sqlite3.Connection) -> None:
    """Upgrade from format 1, whose samples have no time."""
    with database:
        database.execute("BEGIN IMMEDIATE")
        if _format_of(database) < FORMAT:
            columns = [f"ALTER TABLE samples ADD COLUMN {column}" for column in _ADDED_COLUMNS]
            for statement in (*columns, *_INDEXES, f"PRAGMA user_version = {FORMAT}"):
                database.execute(statement)


def _format_of(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def insert(database: sqlite3.Connection, sample: Recorded, origin: str | None = None) -> int:
    """Add a sample, and return its id."""
    words = json.dumps(sample.words) if sample.words else None
    row = (json.dumps(sample.numbers.shape), sample.numbers.tobytes(), json.dumps(sample.y), words, sample.time, origin)
    added = database.execute("INSERT INTO samples (shape, x, y, words, time, origin) VALUES (?, ?, ?, ?, ?, ?)", row)
    assert added.lastrowid
    return added.lastrowid


def select(database: sqlite3.Connection, condition: str, values: Sequence[object] = ()) -> list[Recorded]:
    """Return the samples that meet the condition, in the order of recording."""
    rows = database.execute(f"SELECT shape, x, words, y, id, time FROM samples WHERE {condition} ORDER BY id", values)
    return [
        Recorded(
            np.frombuffer(x, "<f4").reshape(json.loads(shape)),
            {int(place): word for place, word in json.loads(words).items()} if words else {},
            json.loads(y),
            id,
            time,
        )
        for shape, x, words, y, id, time in rows
    ]


def keep_newest(database: sqlite3.Connection, capacity: int) -> None:
    """Keep so many samples that have a label, and so many that have none."""
    for kind in (HAS_LABEL, NO_LABEL):
        beyond = f"SELECT id FROM samples WHERE {kind} ORDER BY {_AGE} DESC, id DESC LIMIT -1 OFFSET ?"
        database.execute(f"DELETE FROM samples WHERE id IN ({beyond})", (capacity,))
