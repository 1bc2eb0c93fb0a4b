"""The same job on each side: a server and a process for each device, on loopback, with no TLS.

Each side is given a folder that `Scenario.lay_out` has filled, and its venv's `bin`.
"""

import json
import os
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fleets import TIERFED, free_port, listening, settings
from tierfed_broker import read_status
from versus.processes import Processes
from versus.relay import Relay
from versus.scenarios import HERE, Scenario

SECONDS_A_ROUND = 600
FLOWER_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.5",
}


@dataclass(frozen=True)
class Figures:
    """What one run of one side came to."""

    accuracy: float
    updates: int
    all_bytes: int
    memory: int
    """Of the device that took most."""
    cpu: float
    """The seconds of all devices together, from their start."""
    training: float
    """The part of `cpu` that went to training loops."""
    wall: float
    export: float = 0.0
    """The part of `wall` that went to tierfed's export."""


def flower_environment(programs: Path, out: Path) -> dict[str, str]:
    places = {"FLWR_HOME": str(out), "PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": str(out / "app")}
    return FLOWER_ENVIRONMENT | places


def run_tierfed(programs: Path, scenario: Scenario, seed: int, out: Path) -> Figures:
    """Its cache is a new one, so export does all its work."""
    port = free_port()
    devices = _devices(scenario)
    cache = {"TIERFED_EXPORT_CACHE": str(out / "cache")}
    with closing(Processes(out, cache)) as running, closing(Relay(port)) as relay:
        started = time.monotonic()
        keys = settings(*scenario.settings(seed))
        running.start("export", *TIERFED, "export", out / "job.toml", "--out", out / "bundle", *keys)
        running.watch_until(lambda: running.ended("export"), 300)
        export = time.monotonic() - started
        options = ("--state", out / "state", "--listen", f"127.0.0.1:{port}", "--test", out / "test.npz")
        running.start("broker", *TIERFED, "broker", out / "bundle", *options, "--exit-when-done")
        running.watch_until((out / "state/endpoints.json").exists, 60)
        joining = ("agent", "--mqtt", f"mqtt://127.0.0.1:{relay.port}", "--exit-when-done")
        for name in devices:
            own = ("--id", name, "--data", out / f"{name}.npz", "--state", out / name)
            running.start(name, programs / "python", HERE / "timed_agent.py", out / f"{name}.seconds", *joining, *own)
        running.watch_until(lambda: running.ended("broker"), SECONDS_A_ROUND * scenario.rounds)
        measured = _measured(running, relay, devices, started)
    status = read_status(out / "state")
    updates = sum(len(entry.devices) for entry in status.history)
    training = sum(float(line) for name in devices for line in (out / f"{name}.seconds").read_text().split())
    return Figures(status.accuracy["whole"], updates, training=training, export=export, **measured)


def run_supernodes(programs: Path, scenario: Scenario, seed: int, out: Path) -> Figures:
    """Flower's deployment runtime."""
    port = free_port()
    devices = _devices(scenario)
    (out / "config.toml").write_text(f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    with closing(Processes(out, flower_environment(programs, out))) as running, closing(Relay(port)) as relay:
        started = time.monotonic()
        local = ("--insecure", "--host", "127.0.0.1", "--port")
        running.start("superlink", programs / "flower-superlink", *local, port)
        running.watch_until(lambda: listening(port), 120)
        node = (programs / "flower-supernode", "--superlink", f"127.0.0.1:{relay.port}", "--max-wait-time", 60)
        for number, name in enumerate(devices):
            running.start(name, *node, *local, free_port(), "--node-config", f"number={number}")
        submit = (programs / "flwr", "run", out / "app", "here", "--stream")
        running.start("server", *submit, "--run-config", f'folder="{out}"')
        return _flower_figures(running, relay, scenario, out, started)


def run_long_lived(programs: Path, scenario: Scenario, seed: int, out: Path) -> Figures:
    """Flower's deprecated `start_server` and `start_client`."""
    port = free_port()
    with closing(Processes(out, flower_environment(programs, out))) as running, closing(Relay(port)) as relay:
        started = time.monotonic()
        program = (programs / "python", HERE / "long_lived.py", out)
        running.start("server", *program, "server", port)
        running.watch_until(lambda: listening(port), 120)
        for number, name in enumerate(_devices(scenario)):
            running.start(name, *program, "client", relay.port, number)
        return _flower_figures(running, relay, scenario, out, started)


def _devices(scenario: Scenario) -> list[str]:
    return [f"device-{number}" for number in range(scenario.devices)]


def _flower_figures(running: Processes, relay: Relay, scenario: Scenario, out: Path, started: float) -> Figures:
    """Wait until the server has scored its last model."""
    result = out / "result.json"
    running.watch_until(lambda: result.exists() or running.ended("server"), SECONDS_A_ROUND * (scenario.rounds + 1))
    measured = _measured(running, relay, _devices(scenario), started)
    if not result.exists():
        raise RuntimeError(f"Flower's run ended with no result; see the logs in {out}")
    return Figures(**json.loads(result.read_text()), **measured)


def _measured(running: Processes, relay: Relay, devices: list[str], started: float) -> dict[str, float]:
    return {
        "wall": time.monotonic() - started,
        "all_bytes": relay.bytes,
        "memory": max(running.peaks[name] for name in devices),
        "cpu": sum(running.cpu_seconds(name) for name in devices),
    }
