"""What the benchmarks of a real gateway share: a plain bundle, and processes on loopback that end with the run."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import tierfed
from tierfed.bundle import Bundle

TIERFED = (sys.executable, "-m", "tierfed")
JOB = """
name = "plain"
[model]
build = "model.py:build"
input = [{inputs}]
classes = 4
[tiers]
whole = 1.0
"""


def linear_bundle(out: Path, inputs: int) -> Path:
    """Of a linear model, with `data.npz` beside it."""
    if not (out / "bundle").exists():
        from tierfed_export import export

        out.mkdir(parents=True, exist_ok=True)
        (out / "model.py").write_text(f"from torch import nn\ndef build():\n    return nn.Linear({inputs}, 4)\n")
        (out / "job.toml").write_text(JOB.format(inputs=inputs))
        np.savez(out / "data.npz", x=np.zeros((12, inputs), np.float32), y=np.arange(12) % 4)
        export(tierfed.load_job(out / "job.toml")).save(out / "bundle")
    Bundle.load(out / "bundle")
    return out / "bundle"


def settings(*keys: str) -> list[str]:
    return [part for key in keys for part in ("--set", key)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def wait_for(condition: Callable[[], object], seconds: float = 120) -> None:
    ends = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > ends:
            raise TimeoutError(f"nothing came of {seconds} s; see the logs in the run's folder")
        time.sleep(0.02)


def proc_field(pid: int, file: str, name: str) -> int:
    return int(re.search(rf"^{name}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE)[1])


def bytes_written(pid: int) -> int:
    """As they reach the disk."""
    return proc_field(pid, "io", "write_bytes")


def cpu_seconds(pid: int) -> float:
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / 100


class Process:
    def __init__(self, log: Path, command: Sequence[object]) -> None:
        self.command = [*map(str, command)]
        self._log = log
        self.start()

    def start(self) -> None:
        with self._log.open("a") as log:
            path = {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
            self.running = subprocess.Popen(self.command, stdout=log, stderr=log, env=os.environ | path)

    def close(self) -> None:
        """With SIGKILL."""
        self.running.kill()
        self.running.wait()

    def megabytes(self, which: str = "VmRSS") -> float:
        return proc_field(self.running.pid, "status", which) * 1024 / 1e6
