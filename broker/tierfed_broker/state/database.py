"""A gateway's state on disk: named parts, each with a checksum. A save is one transaction, of those that changed.

The part of a long array lists its pieces, which have a table of their own. A save adds the new pieces before it deletes
the old. They then land on pages that were free already, which SQLite does not copy to its journal.
"""

import json
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from tierfed.digests import digest
from tierfed.errors import UsageError
from tierfed.util.atomic_write import sync
from tierfed.util.sqlite import cannot_save, check_whole, claim, open_database
from tierfed_broker.state.array_pieces import PieceWriter, read_pieces
from tierfed_broker.state.gateway_state import GatewayState
from tierfed_broker.state.privacy_ledger_file import LEDGER, LedgerFile
from tierfed_broker.state.records import RunRecord

FORMAT = 6
DATABASE = "gateway.db"
VERSIONS = "versions"
_PIECES_TABLE = "CREATE TABLE IF NOT EXISTS pieces (digest TEXT PRIMARY KEY, contents BLOB)"
_TABLES = f"""
{_PIECES_TABLE};
CREATE TABLE IF NOT EXISTS parts (name TEXT PRIMARY KEY, digest TEXT, contents BLOB);
CREATE TABLE IF NOT EXISTS emulation (name TEXT PRIMARY KEY, contents BLOB)
"""
_WRITE_PART = """
INSERT INTO parts VALUES (?, ?, ?)
ON CONFLICT (name) DO UPDATE SET digest = excluded.digest, contents = excluded.contents
"""
"""A row is changed where it lies. `REPLACE` would move it to the end, and touch more pages."""
_COPY = "copy"
"""A part that marks a backup or a version. Devices may have gone on since, so a run from it begins a new era."""
_LONG = 1024
"""An array of more values than this is stored in pieces."""


class NoRun(UsageError):
    """A folder has no saved state. It may have the empty database of a run that was killed before its first save."""


class GatewayStore:
    """The database and privacy ledger of a state folder, which no other gateway can open meanwhile."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._claim = claim(folder, "broker")
        self._digests: dict[str, str] = {}
        """The checksum of each part as it is on disk."""
        self._pieces = PieceWriter()
        self.ledger = LedgerFile(folder)
        try:
            self._database = _open(folder / DATABASE)
        except BaseException:
            self._claim.close()
            raise

    def load(self) -> GatewayState | None:
        """Return the saved state, brought up to the privacy ledger, or None if the folder holds no run."""
        state = _read(self._database, self.folder / DATABASE, model=True, thorough=True)
        self._digests = dict(self._database.execute("SELECT name, digest FROM parts"))
        if _format(self._database) == FORMAT:
            self._pieces = PieceWriter(name for (name,) in self._database.execute("SELECT digest FROM pieces"))
        if state and _COPY in self._digests:
            state.record.era = new_era()
        if state:
            self.ledger.charge_to(state.record, _is_only_record(self._database))
        return state

    def save(self, state: GatewayState, thorough: bool = True, emulation: Iterable[tuple[str, bytes]] = ()) -> None:
        """Write the parts that have changed, in one transaction with an emulator's own `emulation` parts.

        Unless `thorough`, it leaves out the devices that have only reported or been passed over.
        """
        record = state.record
        written = {}
        pieces = self._pieces.following()
        devices = record.devices if thorough else state.changed_devices
        rounds = [entry.round for entry in record.history if thorough or entry.round in state.changed_rounds]
        kept = {f"round/{entry.round}" for entry in record.history} | {f"device/{name}" for name in record.devices}
        try:
            self.ledger.write(record)  # It goes first, so that a crash never leaves it behind the model.
            with self._database as database:
                database.execute("BEGIN IMMEDIATE")
                if _format(database) < FORMAT:  # Later formats add fields that have defaults, and the table of pieces.
                    database.execute(_PIECES_TABLE)
                    database.execute(f"PRAGMA user_version = {FORMAT}")
                # A list, so that every new piece is in before any row is changed and its pages are freed.
                for name, contents in list(_parts(state, devices, rounds, pieces, database)):
                    kept.add(name)
                    checksum = digest(contents)
                    if checksum != self._digests.get(name):
                        written[name] = checksum
                        database.execute(_WRITE_PART, (name, checksum, contents))
                database.executemany("REPLACE INTO emulation VALUES (?, ?)", emulation)
                gone = self._digests.keys() - kept
                database.executemany("DELETE FROM parts WHERE name = ?", [(name,) for name in gone])
                pieces.delete_unused(database)
        except (sqlite3.Error, OSError) as error:
            raise cannot_save(self.folder, error) from error
        self._pieces = pieces
        self._digests |= written
        for name in gone:
            del self._digests[name]
        state.changed_rounds.clear()
        state.changed_devices.clear()

    def close(self) -> None:
        self._database.close()
        self._claim.close()


def new_era() -> str:
    """Make a name for `RunRecord.era`, which tells devices that their residuals belong to another model."""
    return secrets.token_hex(3)


def version_file(folder: Path, run: str, round: int) -> Path:
    return folder / VERSIONS / f"{run}-{round}.db"


def write_copy(path: Path, state: GatewayState, devices: Iterable[str]) -> None:
    """Write the state as a whole database, which can stand in for `gateway.db`."""
    partial = path.with_name(".partial")
    rounds = [entry.round for entry in state.record.history]
    try:
        partial.unlink(missing_ok=True)
        with closing(_open(partial)) as database:
            database.execute("PRAGMA journal_mode = OFF")
            with database:
                parts = (*_parts(state, devices, rounds, PieceWriter(), database), (_COPY, b""))
                database.executemany(_WRITE_PART, ((name, digest(contents), contents) for name, contents in parts))
        partial.replace(path)
        sync(path.parent)
    except sqlite3.Error as error:
        raise cannot_save(path.parent, error) from error
    finally:
        for name in (".partial", ".partial-journal"):
            path.with_name(name).unlink(missing_ok=True)


def read_copy(path: Path) -> GatewayState:
    """Read a database that `write_copy` wrote."""
    if path.is_file():
        with closing(_open(path)) as database:
            if state := _read(database, path, model=True):
                return state
    raise UsageError(f"{path} is missing or empty; choose another version, or restore a backup")


def read_state(folder: Path, model: bool = True) -> GatewayState:
    """Read the last saved state, even of a gateway that is running. Without `model` it has no weights."""
    state = None
    if (folder / DATABASE).is_file():
        with closing(_open(folder / DATABASE)) as database:
            state = _read(database, folder / DATABASE, model)
            if state and state.record.privacy:
                LedgerFile(folder).charge_to(state.record, _is_only_record(database))
    if state is None:
        raise NoRun(f"{folder} holds no run; name the broker's --state or the emulator's --out")
    return state


def read_emulation(folder: Path, name: str) -> bytes | None:
    """Return what an emulator saved under that name, in step with the run."""
    with closing(_open(folder / DATABASE)) as database:
        row = database.execute("SELECT contents FROM emulation WHERE name = ?", (name,)).fetchone()
    return row[0] if row else None


def remedy(path: Path) -> str:
    """Tell the operator what to do about a damaged database."""
    if path.name != DATABASE:
        return "choose another version"
    newest = max(path.parent.glob(f"{VERSIONS}/*.db"), key=lambda file: file.stat().st_mtime, default=None)
    if newest:
        other = f"copy {newest} over it to go on from that round"
    elif (path.parent / LEDGER).exists():
        other = f"copy {path.parent / LEDGER} into a new state folder and start again there"
    else:
        other = "start again in a new state folder"
    return f"any models in {path.parent / 'models'} are untouched. Start on a backup, or {other}"


def _open(path: Path) -> sqlite3.Connection:
    database = open_database(path, _TABLES, FORMAT, remedy(path))
    database.execute("PRAGMA secure_delete = FAST")  # Some builds would write zeros over every piece that is deleted.
    database.execute("PRAGMA cache_size = 256")  # Pages. A save's small parts fit, so the journal is synced less often.
    return database


def _format(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _is_only_record(database: sqlite3.Connection) -> bool:
    """Say whether this database is the up-to-date record of the privacy that was spent.

    In format 1 the privacy ledger had no file of its own, so the live database is up to date and a copy is not.
    """
    is_copy = database.execute("SELECT 1 FROM parts WHERE name = ?", (_COPY,)).fetchone()
    return _format(database) == 1 and not is_copy


def _parts(
    state: GatewayState,
    devices: Iterable[str],
    rounds: Iterable[int],
    pieces: PieceWriter,
    database: sqlite3.Connection,
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and contents of the summary, of these devices and rounds, and of every array.

    The pieces of the long arrays go into the database meanwhile.
    """
    record = state.record
    yield "summary", msgspec.json.encode(msgspec.structs.replace(record, devices={}, history=[]))
    for name in devices:
        yield f"device/{name}", msgspec.json.encode(record.devices[name])
    for round in rounds:
        yield f"round/{round}", msgspec.json.encode(record.entry(round))
    for model in state.models():
        model.flags.writeable = False
    for name, array in state.arrays().items():
        if array.size > _LONG:
            yield f"pieces/{name}", pieces.write(array, database)
        else:
            yield f"array/{name}", array.astype("<f4", copy=False).tobytes()


def _read(database: sqlite3.Connection, path: Path, model: bool, thorough: bool = False) -> GatewayState | None:
    """Put a state together from its parts, or return None if there are none.

    The arrays are read only with `model`. If `thorough`, SQLite first checks the whole file.
    """
    try:
        if thorough:
            check_whole(database)
        with database:
            database.execute("BEGIN")  # A running gateway must not save between the parts and their pieces.
            kinds = _parts_by_kind(database, model)
            listings = kinds["pieces"]
            by_listing = {listing: read_pieces(listing, database) for listing in set(listings.values())}
        if not any(kinds.values()):
            return None
        fields = json.loads(kinds["summary"][""]) | {
            "devices": {name: json.loads(text) for name, text in kinds["device"].items()},
            "history": [json.loads(kinds["round"][round]) for round in sorted(kinds["round"], key=int)],
        }
        record = msgspec.convert(fields, RunRecord)
        arrays = {name: np.frombuffer(contents, "<f4") for name, contents in kinds["array"].items()}
        arrays |= {name: by_listing[listing] for name, listing in listings.items()}
        return GatewayState.from_arrays(record, dict(sorted(arrays.items())))
    except (sqlite3.Error, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({str(error).splitlines()[0]}); {remedy(path)}") from error


def _parts_by_kind(database: sqlite3.Connection, model: bool) -> dict[str, dict[str, bytes]]:
    """Read and check the parts. Without `model`, those of arrays are left out."""
    kinds: dict[str, dict[str, bytes]] = {kind: {} for kind in ("summary", "device", "round", "array", "pieces", _COPY)}
    query = "SELECT * FROM parts WHERE ? OR NOT (name LIKE 'array/%' OR name LIKE 'pieces/%')"
    for name, expected, contents in sorted(database.execute(query, (model,))):
        if digest(contents) != expected:
            raise ValueError(f"{name} does not match its checksum")
        kind, _, rest = name.partition("/")
        kinds[kind][rest] = contents
    return kinds
