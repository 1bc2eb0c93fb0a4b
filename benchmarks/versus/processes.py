"""A device is a process and all that it starts. This watches their memory and CPU time through /proc."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

GLANCE_EVERY = 0.1
PROC = Path("/proc")


class Processes:
    """Closing it kills those that it started, and their descendants."""

    def __init__(self, logs: Path, environment: Mapping[str, str]) -> None:
        self._logs = logs
        self._environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **environment}
        self._environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self._started: dict[str, subprocess.Popen] = {}
        self._parents: dict[int, int] = {}
        self.peaks: dict[str, int] = {}
        """The most bytes that each has had resident."""

    def start(self, name: str, *command: object) -> None:
        with (self._logs / f"{name}.log").open("w") as log:
            arguments = [*map(str, command)]
            self._started[name] = subprocess.Popen(arguments, stdout=log, stderr=log, env=self._environment)

    def ended(self, name: str) -> bool:
        """It is not reaped, so its CPU time can still be read."""
        end = os.waitid(os.P_PID, self._started[name].pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if end and end.si_status:
            raise RuntimeError(f"{name} failed; see {self._logs / name}.log")
        return end is not None

    def watch_until(self, condition: Callable[[], object], seconds: float) -> None:
        ends = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > ends:
                raise TimeoutError(f"nothing came of {seconds} s; see the logs in {self._logs}")
            for name, family in self._families().items():
                if not self.ended(name):
                    self.peaks[name] = max(self.peaks.get(name, 0), _resident(family))
            time.sleep(GLANCE_EVERY)

    def cpu_seconds(self, name: str) -> float:
        ticks = sum(int(field) for pid in self._families()[name] for field in _stat(pid)[11:15])
        return ticks / os.sysconf("SC_CLK_TCK")

    def close(self) -> None:
        for name, family in self._families().items():
            for pid in family:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._started[name].wait()

    def _families(self) -> dict[str, list[int]]:
        alive = [int(entry.name) for entry in os.scandir(PROC) if entry.name.isdigit()]
        known = self._parents
        self._parents = {pid: known[pid] if pid in known else _parent(pid) for pid in alive}
        return {name: self._family(process.pid) for name, process in self._started.items()}

    def _family(self, head: int) -> list[int]:
        return [
            head,
            *(
                descendant
                for pid, parent in self._parents.items()
                if parent == head
                for descendant in self._family(pid)
            ),
        ]


def _read(pid: int, name: str) -> str:
    with suppress(OSError):
        return (PROC / str(pid) / name).read_text()
    return ""


def _stat(pid: int) -> list[str]:
    return _read(pid, "stat").rpartition(")")[2].split()


def _parent(pid: int) -> int:
    return int(fields[1]) if (fields := _stat(pid)) else 0


def _resident(family: Sequence[int]) -> int:
    """Libraries are shared, so only the process that has most of them counts any."""
    found: dict[str, list[int]] = {"RssAnon": [0], "RssFile": [0], "VmHWM": [0]}
    for line in (line for pid in family for line in _read(pid, "status").splitlines()):
        name, _, value = line.partition(":")
        if name in found:
            found[name].append(1024 * int(value.split()[0]))
    return max(sum(found["RssAnon"]) + max(found["RssFile"]), *found["VmHWM"])
