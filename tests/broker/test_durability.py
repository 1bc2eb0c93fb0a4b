"""Crashes at each write, a full disk, damaged files, and a second broker."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from support.projects import fleet
from support.virtual import Rig
from tierfed.bundle import Bundle
from tierfed.catalog import Catalog
from tierfed.errors import RunError, UsageError
from tierfed.protocol.events import Connected
from tierfed_broker.coordinator.options import Options
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.orders import Rollback, Switch
from tierfed_broker.state.database import GatewayStore, read_state

JOB = (fleet("board='pi4',count=2"), "forever=true", "rounds=2", "slicing.finish=0", "versions={keep=2,tolerance=1}")


@pytest.fixture
def rig(project, tmp_path):
    rig = Rig(project, tmp_path / "state", *JOB)
    rig.run_until(lambda: len(rig.status.versions) == 2)
    with closing(rig.gateway):
        yield rig


def test_a_crash_at_any_write_leaves_a_folder_that_starts_with_every_confirmed_update(rig, tmp_path, monkeypatch):
    """The folder is copied as it stands before and after each sync and each save, and in the middle of each save."""
    copies = []

    def copy():
        shutil.copytree(rig.gateway.folder, to := tmp_path / str(len(copies)))
        copies.append((to, sum(verdict.used for verdict in rig.messages("verdict") if verdict.task in trained())))

    def trained():
        return {task.id for task in rig.messages("task") if task.kind == "train"}

    for owner, name in ((os, "fsync"), (GatewayStore, "save")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real: (real(*given), copy())[0])
    rig.gateway.run._store._database.set_trace_callback(lambda sql: copy() if sql == "COMMIT" else None)
    rig.run_until(lambda: rig.status.versions[-1].round == 6)
    rig.order(Rollback())
    rig.order(Switch(settings=("train.lr=0.01",)))
    monkeypatch.undo()
    assert len(copies) > 40
    for folder, confirmed in copies[:40] + copies[40::5] + copies[-6:]:
        with closing(Gateway(None, folder, Options())) as gateway:
            list(gateway.handle(Connected(), 0))
            status = gateway.status
            assert confirmed <= sum(device.updates for device in status.devices.values()) == 2 * status.rounds
            assert gateway.bundle.job.train.lr == (0.01 if gateway.record.switched else 0.2)
            assert Bundle.load(folder / "bundle").job == gateway.bundle.job
            assert all((folder / f"versions/{status.run}-{version.round}.db").exists() for version in status.versions)
            for file in Catalog.load(folder / "models").files:
                assert file.read(folder / "models") and file.round == status.tiers[file.tier].promoted


def test_a_job_that_gives_up_lists_no_version_before_its_file_exists(rig, monkeypatch):
    missing = []
    save = GatewayStore.save

    def checked_save(store, state, *rest):
        files = [store.folder / f"versions/{state.record.run}-{version.round}.db" for version in state.record.versions]
        missing.extend(file for file in files if not file.exists())
        save(store, state, *rest)

    monkeypatch.setattr(GatewayStore, "save", checked_save)
    rig.run_until(lambda: rig.status.rounds == 5)
    rig.copies = lambda packet, up: [packet] * (packet.kind != "result")
    rig.run_until(lambda: rig.status.phase == "failed")
    assert (rig.status.versions[-1].round, missing) == (5, [])


def test_a_round_writes_little_beside_the_model_however_large_the_fleet(project, tmp_path):
    rig = Rig(project, tmp_path, fleet("board='pi4',count=60"), "round.devices=2")
    rig.run_until(lambda: rig.status.rounds == 2)
    written = []
    rig.gateway.run._store._database.set_trace_callback(written.append)
    rig.run_until(lambda: rig.status.rounds == 3)
    rig.gateway.close()
    assert (written.count("COMMIT"), sum("'device/" in sql for sql in written)) == (1, 2)


def test_a_full_disk_is_named_confirms_nothing_and_leaves_the_last_round(rig):
    weights = rig.state.weights
    verdicts = len(rig.messages("verdict"))
    folder = rig.gateway.folder
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limit[1]))
    try:
        with pytest.raises(RunError, match=r"cannot save to .*Make room"):
            rig.run_until(lambda: rig.status.rounds > 9)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        signal.signal(signal.SIGXFSZ, handler)
    assert len(rig.messages("verdict")) == verdicts
    assert read_state(folder).record.rounds == 4 and np.array_equal(read_state(folder).weights, weights)


DAMAGE = {
    "a flipped weight": lambda old, weights: old.replace(weights[400:416], bytes(16)),
    "a changed count": lambda old, _: old.replace(b'"rounds":4', b'"rounds":5'),
    "cut short": lambda old, _: old[: len(old) // 2],
    "overwritten": lambda old, _: b"x" * len(old),
    "emptied": lambda old, _: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_database_is_named_with_a_remedy_that_works(rig, damage):
    rig.gateway.close()
    folder = rig.gateway.folder
    path = rig.gateway.folder / "gateway.db"
    model = (folder / "models/large.onnx").read_bytes()
    version = folder / f"versions/{rig.status.run}-4.db"
    path.write_bytes(DAMAGE[damage](path.read_bytes(), rig.state.weights.tobytes()))
    with pytest.raises(UsageError, match=f"{path}.* copy {version} over it"):
        Gateway(rig.bundle, folder, Options())
    assert (folder / "models/large.onnx").read_bytes() == model
    shutil.copy(version, path)
    with closing(Gateway(rig.bundle, folder, Options())) as gateway:
        assert np.array_equal(gateway.state.weights, rig.state.weights)
        assert (gateway.status.rounds, gateway.status.rounds_planned) == (4, 6)


def test_damaged_models_and_bundle_are_written_again_and_a_damaged_version_changes_nothing(rig):
    rig.gateway.close()
    folder = rig.gateway.folder
    model = (folder / "models/large.onnx").read_bytes()
    for name in ("models/large.onnx", "models/models.json", "bundle/bundle.json", f"versions/{rig.status.run}-2.db"):
        (folder / name).write_bytes(b"junk" * 100)
    with pytest.raises(UsageError, match=r"bundle .* is damaged"):
        Gateway(None, folder, Options())
    with closing(Gateway(rig.bundle, folder, Options())) as gateway:
        list(gateway.handle(Connected(), 0))
        with pytest.raises(UsageError, match="choose another version"):
            gateway.execute(Rollback(), 0)
    assert (folder / "models/large.onnx").read_bytes() == model and Bundle.load(folder / "bundle")


def test_two_brokers_cannot_share_a_folder(rig):
    with pytest.raises(UsageError, match="another broker is using"):
        Gateway(rig.bundle, rig.gateway.folder, Options())


def test_a_late_copy_of_a_task_is_not_trained_again_nor_displaces_a_result(project, tmp_path):
    rig = Rig(project, tmp_path, fleet("board='pi4',count=2"), "rounds=4")
    late = []

    def copies(packet, up):
        if packet.device == "pi4-0" and packet.kind == "task":
            late.append(packet)
        return [*late[:-1], packet] if packet.device == "pi4-0" and packet.kind == "verdict" else [packet]

    rig.copies = copies
    status = rig.finish()
    clean = Rig(project, tmp_path / "clean", fleet("board='pi4',count=2"), "rounds=4")
    clean.finish()
    assert np.array_equal(rig.state.weights, clean.state.weights) and (status.refused, rig.messages("decline")) == (
        0,
        [],
    )


def test_real_processes_survive_kills_and_a_meddled_link(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks/kills.py"
    command = [sys.executable, script, "--runs", "1", "--kills", "6", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.rstrip().endswith("| 0 | 0 |")
