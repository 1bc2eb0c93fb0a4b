"""Other processes, a cluster, and resuming: none of them changes the model."""

import loky
import pytest
from distributed import LocalCluster

from support.projects import fleet
from support.sockets import free_port
from support.virtual import run
from tierfed import UsageError
from tierfed_broker import read_status
from tierfed_emulator.runs import checkpoint
from tierfed_emulator.transports import worker_pool

ROUGH = (fleet("board='pi4',count=2", "board='esp32',count=4,battery=0.6,link='lte-m',crashes=0.1"), "rounds=5")


def outcome(status, folder):
    return status.to_json(), [path.read_bytes() for path in sorted(folder.glob("models/*.onnx"))]


@pytest.fixture
def pools(monkeypatch):
    """The pools of processes that have been started."""
    started = []
    executor = loky.ProcessPoolExecutor

    def start(*arguments, **keywords):
        started.append(executor(*arguments, **keywords))
        return started[-1]

    monkeypatch.setattr(loky, "ProcessPoolExecutor", start)
    return started


@pytest.mark.parametrize("mode", ["sync", "buffered"])
def test_worker_processes_give_the_same_run(project, tmp_path, monkeypatch, pools, mode):
    monkeypatch.setattr(worker_pool, "WORTH_SENDING", 0)
    monkeypatch.setattr(worker_pool, "WORTH_STARTING", 1e7)
    serial, parallel = (run(project, tmp_path / str(n), *ROUGH, f"server.mode={mode}", workers=n) for n in (1, 2))
    assert len(pools) == 1
    assert outcome(serial, tmp_path / "1") == outcome(parallel, tmp_path / "2")


def test_a_short_run_starts_no_processes(project, tmp_path, monkeypatch, pools):
    monkeypatch.setattr(worker_pool, "WORTH_SENDING", 0)
    assert run(project, tmp_path, *ROUGH, workers=2).phase == "done"
    assert not pools


def test_a_dask_cluster_gives_the_same_run(project, tmp_path):
    here = run(project, tmp_path / "here", *ROUGH)
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        there = run(project, tmp_path / "there", *ROUGH, dask=cluster.scheduler_address)
        assert cluster.scheduler.n_tasks > sum(device.updates for device in there.devices.values())
    assert outcome(here, tmp_path / "here") == outcome(there, tmp_path / "there")


def test_a_missing_cluster_is_named(project, tmp_path, monkeypatch):
    monkeypatch.setattr(worker_pool, "CONNECT_TIMEOUT", 1)
    with pytest.raises(UsageError, match="cannot use the Dask cluster at tcp://127"):
        run(project, tmp_path, dask=f"tcp://127.0.0.1:{free_port()}")


def test_an_interrupted_run_resumes_with_its_residuals_batteries_and_moments(project, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SAVE_EVERY", 0)
    devices = fleet("board='pi4',count=2", "board='esp32',count=4,battery=0.6")
    settings = (devices, "rounds=8", "round.selection=stratified", "server.optimizer=fedyogi")

    def interrupt(status):
        if status.rounds == 5:
            raise KeyboardInterrupt

    whole = run(project, tmp_path / "whole", *settings)
    with pytest.raises(KeyboardInterrupt):
        run(project, tmp_path / "broken", *settings, progress=interrupt)
    assert (read_status(tmp_path / "broken").phase, read_status(tmp_path / "broken").rounds) == ("stopped", 5)
    with pytest.raises(UsageError, match="already holds a run"):
        run(project, tmp_path / "broken", *settings, "train.lr=0.3")
    resumed = run(project, tmp_path / "broken", *settings)
    assert [entry.devices for entry in resumed.history] == [entry.devices for entry in whole.history]
    assert [entry.loss for entry in resumed.history] == pytest.approx([entry.loss for entry in whole.history], abs=1e-3)
    assert resumed.devices["esp32-0"].battery_min == pytest.approx(whole.devices["esp32-0"].battery_min, abs=1e-4)
