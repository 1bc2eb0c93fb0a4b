"""The same job on each side: a server and a process for each device, on loopback, with no TLS."""

import json
import os
import shutil
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from fleets import TIERFED, free_port, listening, settings
from runs import ROOT
from tierfed import Job
from tierfed_broker import read_status
from versus.processes import Processes
from versus.relay import Relay

HERE = Path(__file__).parent
MODEL = ROOT / "examples/activity/model.py"
SECONDS_A_ROUND = 120
FLOWER_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.5",
}


@dataclass(frozen=True)
class Figures:
    accuracy: float
    updates: int
    update_bytes: int
    all_bytes: int
    memory: int
    """Of the device that took most."""
    cpu: float
    """A device's seconds for the whole job, from its start."""
    wall: float
    export: float = 0.0
    """The part of `wall` that went to tierfed's export."""
    steps_cpu: float = 0.0
    """The part of `cpu` that went to Flower's training loop."""


def lay_out(data: Path, out: Path) -> Path:
    """The job's folder. Its file is returned."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    for path in (HERE / "job.toml", MODEL, data / "test.npz"):
        shutil.copyfile(path, out / path.name)
    return out / "job.toml"


def share_out(data: Path, out: Path, devices: int) -> list[Path]:
    """The people are dealt to the devices in turn."""
    with np.load(data / "train.npz") as train:
        x = train["x"]
        y = train["y"]
        owners = np.unique(train["device"], return_inverse=True)[1] % devices
    files = [out / f"device-{number}.npz" for number in range(devices)]
    for number, file in enumerate(files):
        np.savez(file, x=x[owners == number], y=y[owners == number])
    return files


def run_tierfed(programs: Path, job: Job, files: list[Path]) -> Figures:
    out = files[0].parent / "tierfed"
    port = free_port()
    out.mkdir()
    with closing(Processes(out, {})) as running, closing(Relay(port)) as relay:
        started = time.monotonic()
        keys = settings(f"rounds={job.rounds}", f"seed={job.seed}")
        running.start("export", *TIERFED, "export", out.parent / "job.toml", "--out", out / "bundle", *keys)
        running.watch_until(lambda: running.ended("export"), 300)
        export = time.monotonic() - started
        options = ("--state", out / "state", "--listen", f"127.0.0.1:{port}", "--test", out.parent / "test.npz")
        running.start("broker", *TIERFED, "broker", out / "bundle", *options, "--exit-when-done")
        running.watch_until((out / "state/endpoints.json").exists, 60)
        agent = (programs / "tierfed", "agent", "--mqtt", f"mqtt://127.0.0.1:{relay.port}", "--exit-when-done")
        for file in files:
            running.start(file.stem, *agent, "--id", file.stem, "--data", file, "--state", out / file.stem)
        running.watch_until(lambda: running.ended("broker"), SECONDS_A_ROUND * job.rounds)
        measured = _measured(running, relay, files, started)
        status = read_status(out / "state")
    updates = sum(len(entry.devices) for entry in status.history)
    return Figures(status.accuracy["large"], updates, status.traffic.updates, export=export, **measured)


def run_flower(programs: Path, job: Job, files: list[Path]) -> Figures:
    out = files[0].parent / "flower"
    port = free_port()
    shutil.copytree(HERE / "app", out / "app")
    shutil.copyfile(MODEL, out / "app/model.py")
    (out / "config.toml").write_text(f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    environment = FLOWER_ENVIRONMENT | {"FLWR_HOME": str(out), "PATH": f"{programs}:{os.environ['PATH']}"}
    with closing(Processes(out, environment)) as running, closing(Relay(port)) as relay:
        started = time.monotonic()
        local = ("--insecure", "--host", "127.0.0.1", "--port")
        running.start("superlink", programs / "flower-superlink", *local, port)
        running.watch_until(lambda: listening(port), 120)
        node = (programs / "flower-supernode", "--superlink", f"127.0.0.1:{relay.port}", "--max-wait-time", 60)
        for number, file in enumerate(files):
            running.start(file.stem, *node, *local, free_port(), "--node-config", f'data="{file}" number={number}')
        keys = f'folder="{out}" rounds={job.rounds} seed={job.seed}'
        running.start("run", programs / "flwr", "run", out / "app", "here", "--run-config", keys, "--stream")
        result = out / "result.json"
        running.watch_until(lambda: result.exists() or running.ended("run"), SECONDS_A_ROUND * (job.rounds + 1))
        measured = _measured(running, relay, files, started)
    if not result.exists():
        raise RuntimeError(f"Flower's run ended with no result; see the logs in {out}")
    found = json.loads(result.read_text())
    return Figures(**found | measured | {"steps_cpu": found["steps_cpu"] / len(files)})


def _measured(running: Processes, relay: Relay, files: list[Path], started: float) -> dict[str, float]:
    return {
        "wall": time.monotonic() - started,
        "all_bytes": relay.bytes,
        "memory": max(running.peaks[file.stem] for file in files),
        "cpu": fmean(running.cpu_seconds(file.stem) for file in files),
    }
