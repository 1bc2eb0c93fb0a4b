"""An agent's state on disk: what a save writes, and what a crash at each of its steps leaves."""

import os
import shutil
import sqlite3
import zlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tierfed.errors import RunError, UsageError
from tierfed.protocol.messages import Result
from tierfed.submodels.runs import Runs
from tierfed_agent.storage.cache import FolderCache, Held
from tierfed_agent.storage.database import AgentStore
from tierfed_agent.storage.protection import Protection
from tierfed_agent.storage.residual import Residual
from tierfed_agent.storage.state import AgentState, Pending

WEIGHTS = 20_000


def trained(state, number, step=1):
    """The state after a task on every `step`th weight."""
    rng = np.random.default_rng(number)
    runs = Runs.of(np.arange(0, WEIGHTS, step))
    residual = state.residual.replaced(runs, rng.random(len(runs), np.float32))
    result = Result(task=f"1.{number}", upload="0" * 16, size=5000, samples=1)
    return replace(state, pending=Pending(result, rng.bytes(5000), residual, state.own))


def history():
    """Rounds that are used and one that is not, a change of tier, and a switch to another run."""
    states = [AgentState("run", own=Residual.of(np.arange(3000), np.ones(3000, np.float32)))]
    for number, (step, used) in enumerate([(2, True), (1, True), (1, False), (2, True)]):
        states.append(trained(states[-1], number, step))
        states.append(states[-1].settled(used))
    states.append(states[-1].in_run("other"))
    return [*states, trained(states[-1], 9)]


def gist(state):
    if state is None:
        return None
    residuals = [state.residual, state.own, *([state.pending.residual, state.pending.own] if state.pending else [])]
    arrays = [(residual.coordinates.tobytes(), residual.values.tobytes()) for residual in residuals]
    pending = state.pending and (state.pending.result, state.pending.upload)
    return state.run, state.last, pending, arrays, gist(state.earlier)


def loaded(folder):
    with closing(AgentStore(folder)) as store:
        return store.load()


class Crashes:
    """Copies a state folder at each step of a save: as a kill would leave it, and as a power cut would."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.copies = []
        self.synced = {}
        self.synced_names = set()
        self._count = 0
        monkeypatch.setattr(os, "fsync", self._fsync)

    def _fsync(self, descriptor):
        self.step()
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        if path.is_dir():
            self.synced_names |= set(path.iterdir())
        else:
            self.synced[path] = path.read_bytes()
        self.step()

    def step(self, statement=""):
        if statement.startswith("INSERT") and "'run'" not in statement:
            return
        for has_power in (True, False):
            self._count += 1
            copy = shutil.copytree(self.folder, self.folder.with_name(f"crash-{self._count}"))
            self.copies.append(copy)
            for path in () if has_power else self.folder.glob("arrays/*"):
                if not {path, path.parent} <= self.synced_names:
                    (copy / "arrays" / path.name).unlink()
                elif self.synced.get(path) != path.read_bytes():
                    (copy / "arrays" / path.name).write_bytes(path.read_bytes()[:100])


def test_a_crash_at_any_step_of_a_save_leaves_the_state_before_it_or_the_state_after(tmp_path, monkeypatch):
    crashes = Crashes(tmp_path / "state", monkeypatch)
    before = AgentState()
    with closing(AgentStore(crashes.folder)) as store:
        store._database.set_trace_callback(crashes.step)
        for state in history():
            crashes.copies = []
            store.save(state)
            crashes.step()
            found = [gist(loaded(copy)) for copy in crashes.copies]
            committed = found.index(gist(state))
            assert committed > 4 and found == committed * [gist(before)] + (len(found) - committed) * [gist(state)]
            before = state


def test_a_round_writes_its_residual_once_and_no_coordinates(tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: written.append(Path(f"/proc/self/fd/{descriptor}").readlink()))
    with closing(AgentStore(tmp_path)) as store:
        store.save(trained(AgentState("run"), 0).settled(True))
    for number in (1, 2):  # What a restarted agent has read is not written again.
        with closing(AgentStore(tmp_path)) as store:
            written.clear()
            state = trained(store.load(), number)
            store.save(state)
            store.save(state.settled(True))
            assert sorted(path.stat().st_size for path in written if path.is_file()) == [5000, 4 * WEIGHTS]
    assert len(list(tmp_path.glob("arrays/*"))) == 1 and (tmp_path / "agent.db").stat().st_size < 20_000


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(bytes(4 * WEIGHTS))])
def test_a_damaged_array_is_named(tmp_path, damage):
    with closing(AgentStore(tmp_path)) as store:
        store.save(trained(AgentState("run"), 0).settled(True))
    damage(tmp_path / "arrays/values-0")
    with pytest.raises(UsageError, match=r"agent\.db is damaged \(arrays/values-0.*delete it"):
        loaded(tmp_path)


def test_a_full_disk_is_named_and_leaves_what_was_saved(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    state = trained(AgentState("run"), 0).settled(True)
    with closing(AgentStore(tmp_path)) as store:
        store.save(state)
        store._database.execute("PRAGMA max_page_count = 1")
        with pytest.raises(RunError, match="disk is full"):
            store.save(replace(trained(state, 1), run=50_000 * "r"))
        monkeypatch.setattr(os, "fsync", fail)
        with pytest.raises(RunError, match="No space left"):
            store.save(trained(state, 2))
    assert gist(loaded(tmp_path)) == gist(state)


def test_format_2_keeps_coordinates_in_any_order_and_gives_its_space_back(tmp_path):
    entries = np.zeros(WEIGHTS, [("coordinate", "<u4"), ("value", "<f4")])
    entries["coordinate"] = entries["value"] = np.random.default_rng(0).permutation(2 * WEIGHTS)[:WEIGHTS]
    rows = {"run": "run", "last": "1.4", "protection": Protection(masked=True).encode()}
    for name in ("residual", "own", "earlier/residual"):
        rows |= {name: entries.tobytes(), f"{name}_check": zlib.crc32(entries), f"{name}_tier": "small"}
    rows |= {"earlier/run": "before", "earlier/last": None}
    with closing(sqlite3.connect(tmp_path / "agent.db")) as database, database:
        database.executescript("CREATE TABLE state (name TEXT PRIMARY KEY, value BLOB); PRAGMA user_version = 2")
        database.executemany("INSERT INTO state VALUES (?, ?)", rows.items())
    for state in (loaded(tmp_path), loaded(tmp_path)):
        assert (state.last, state.protection.masked, state.earlier.run) == ("1.4", True, "before")
        for residual in (state.residual, state.own, state.earlier.residual):
            assert residual.tier == "small" and np.array_equal(residual.coordinates, np.sort(entries["coordinate"]))
            assert np.array_equal(residual.values, residual.coordinates)
    assert (tmp_path / "agent.db").stat().st_size < 20_000


def test_a_residual_follows_its_coordinates_between_slices():
    rng = np.random.default_rng(0)
    residual = Residual()
    whole = np.zeros(60, np.float32)
    for share in rng.random(40):
        coordinates = np.flatnonzero(rng.random(60) < share**2)
        update = np.ones(len(coordinates), np.float32)
        residual.add_to(update, Runs.of(coordinates))
        whole[coordinates] += 1
        assert np.array_equal(update, whole[coordinates])
        residual = residual.replaced(Runs.of(coordinates), update)
        assert residual.runs == Runs.of(np.flatnonzero(whole))
        assert np.array_equal(residual.coordinates, np.flatnonzero(whole))


def test_held_weights_reach_the_disk_only_when_the_tier_changes_or_the_agent_stops(tmp_path):
    first, second, narrow = (Held.of(np.full(9, value, np.float32)) for value in (1, 2, 3))
    with closing(AgentStore(tmp_path)) as store:
        store.cache.hold("large", first)
        store.cache.hold("large", second)
        assert store.cache.held("large") is second and not list(tmp_path.glob("cache-1/*"))
        store.cache.hold("small", narrow)
    cache = FolderCache(tmp_path / "cache-1")
    assert [cache.held(tier).digest for tier in ("large", "small")] == [second.digest, narrow.digest]
    cache.hold("large", first)
    assert not len(FolderCache(tmp_path / "cache-1").held("large").values)  # A crash leaves no stale base for a patch.
