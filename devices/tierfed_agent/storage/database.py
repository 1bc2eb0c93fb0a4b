"""An agent's state on disk, replaced in one transaction, and the models that it was handed."""

import logging
import sqlite3
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from tierfed.catalog import Catalog
from tierfed.errors import ProtocolError, UsageError
from tierfed.model_folder import replace_models
from tierfed.protocol.messages import Result
from tierfed.schema import Schema
from tierfed.submodels.runs import EDGE, Runs
from tierfed.util.arrays import Array
from tierfed.util.sqlite import cannot_save, check_whole, claim, open_database, saving_to
from tierfed_agent.storage.arrays import ARRAYS, FILE, ArrayFiles, Rows
from tierfed_agent.storage.cache import CACHE, FolderCache
from tierfed_agent.storage.protection import Protection
from tierfed_agent.storage.residual import Residual
from tierfed_agent.storage.state import AgentState, Keep, Pending

FORMAT = 3
_EARLIER = "earlier/"
_TABLES = "CREATE TABLE IF NOT EXISTS state (name TEXT PRIMARY KEY, value BLOB)"
_ENTRY = np.dtype([("coordinate", "<u4"), ("value", "<f4")])
_VALUE = np.dtype("<f4")
_REMEDY = (
    "delete it, and state with --require any protection that this device had joined under. It holds that, what has "
    "yet to be sent, and any personal layers; the samples and models beside it stay"
)
log = logging.getLogger(__name__)


class AgentStore:
    """An agent's state folder, which only one agent may use at a time."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "agent.db"
        self._models = folder / "models"
        self._claim = claim(folder, "agent")
        self._database = open_database(self._path, _TABLES, FORMAT, _REMEDY)
        self._arrays = ArrayFiles(folder / ARRAYS)
        self.cache = FolderCache(folder / CACHE)

    def load(self) -> AgentState:
        """Read the saved state, or return an empty one if there is none. One in an earlier format is upgraded."""
        try:
            check_whole(self._database)
            version = _format_of(self._database)
            state = self._read(version)
        except (sqlite3.Error, ProtocolError, KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{self._path} is damaged ({error}); {_REMEDY}") from error
        if version < FORMAT:
            self.save(state)
            with suppress(sqlite3.Error):
                self._database.execute("VACUUM")  # This gives back the pages in which the arrays lay.
        return state

    def _read(self, version: int) -> AgentState:
        rows = dict(self._database.execute("SELECT name, value FROM state"))
        if not rows:
            return AgentState()
        earlier = {name.removeprefix(_EARLIER): value for name, value in rows.items() if name.startswith(_EARLIER)}
        # Format 1 knew no protection. The device takes on that of the next job to greet it.
        return replace(
            _read_run(rows, self._arrays, version),
            protection=Protection.decode(rows["protection"]) if version > 1 else Protection(),
            earlier=_read_run(earlier, self._arrays, version) if earlier else None,
        )

    def save(self, state: AgentState) -> None:
        """Replace the saved state: write the arrays that are new, and then commit one transaction that names them."""
        rows, arrays = _rows_of(state, "")
        if state.earlier:
            earlier_rows, earlier_arrays = _rows_of(state.earlier, _EARLIER)
            rows |= earlier_rows
            arrays |= earlier_arrays
        rows["protection"] = state.protection.encode()
        try:
            rows |= self._arrays.write(arrays, self._named_files())
            with self._database as database:
                database.execute("DELETE FROM state")
                database.executemany("INSERT INTO state VALUES (?, ?)", rows.items())
                database.execute(f"PRAGMA user_version = {FORMAT}")
            self._arrays.forget_all_but(self._named_files())
        except (sqlite3.Error, OSError) as error:
            raise cannot_save(self._path.parent, error) from error

    def _named_files(self) -> set[str]:
        """Return the files that the saved state needs."""
        return {file for (file,) in self._database.execute("SELECT value FROM state WHERE name GLOB ?", ("*" + FILE,))}

    def models_held(self) -> list[str]:
        """Return the digests of the models on disk, or none if any is damaged, so that all are fetched again."""
        try:
            catalog = Catalog.load(self._models)
            return [file.digest for file in catalog.files if file.read(self._models)] if catalog else []
        except UsageError:
            return []

    def models_schema(self) -> Schema | None:
        """Return the description of the data that the models take, if the device has any."""
        try:
            catalog = Catalog.load(self._models)
        except UsageError:
            return None
        return catalog.data if catalog else None

    def keep(self, models: Keep) -> None:
        """Replace the device's models with these."""
        with saving_to(self._models):
            catalog = replace_models(self._models, models.catalog, models.contents)
        for file in catalog.files:
            log.info("Holding the %s model of round %d as %s", file.tier, file.round, self._models / file.file)

    def close(self) -> None:
        with suppress(sqlite3.Error, OSError):
            self._arrays.remove_all_but(self._named_files())
        self.cache.write_held()
        self._database.close()
        self._claim.close()


def remembered_protection(folder: Path) -> Protection:
    """Read the protection from a state folder, which an agent may be using."""
    path = folder / "agent.db"
    if not path.exists():
        return Protection()
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            row = database.execute("SELECT value FROM state WHERE name = 'protection'").fetchone()
        return Protection.decode(row[0]) if row else Protection()
    except (sqlite3.Error, TypeError, ValueError) as error:
        raise UsageError(f"cannot read {path} ({error})") from error


def _format_of(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _rows_of(state: AgentState, prefix: str) -> tuple[Rows, dict[str, bytes | Array]]:
    """Return the rows and the arrays of what the device has of one run, with names that start with the prefix."""
    rows: Rows = {"run": state.run, "last": state.last}
    arrays: dict[str, bytes | Array] = {}
    residuals = {"residual": state.residual, "own": state.own}
    if pending := state.pending:
        rows["result"] = pending.result.encode()
        arrays["upload"] = pending.upload
        residuals |= {"pending_residual": pending.residual, "pending_own": pending.own}
    for name, residual in residuals.items():
        rows[f"{name}_tier"] = residual.tier
        arrays |= {f"{name}_runs": residual.runs.edges, f"{name}_values": residual.values.astype(_VALUE, copy=False)}
    return _prefixed(rows, prefix), _prefixed(arrays, prefix)


def _prefixed(rows: Rows, prefix: str) -> Rows:
    return {prefix + name: value for name, value in rows.items()}


def _read_run(rows: Rows, files: ArrayFiles, version: int) -> AgentState:
    """Read what the device has of one run, from rows without their prefix."""

    def residual(name: str) -> Residual:
        if version < 3:
            return _residual_of_entries(rows, name, files)
        runs = Runs(files.read(rows, f"{name}_runs", EDGE))
        return Residual(runs, files.read(rows, f"{name}_values", _VALUE), rows[f"{name}_tier"])

    pending = None
    if "result" in rows:
        upload = rows["upload"] if version < 3 else files.read(rows, "upload")
        pending = Pending(Result.decode(rows["result"]), upload, residual("pending_residual"), residual("pending_own"))
    return AgentState(rows["run"], residual("residual"), pending, rows["last"], residual("own"))


def _residual_of_entries(rows: Rows, name: str, files: ArrayFiles) -> Residual:
    """Read a residual of formats 1 and 2. They have a coordinate beside each value, and no rows for no own weights."""
    if name.endswith("own") and name not in rows:
        return Residual()
    entries = files.read(rows, name, _ENTRY)
    return Residual.of(entries["coordinate"], entries["value"].copy(), rows[f"{name}_tier"])
