"""The agent's dependencies, downloaded once for each kind of Pi, for sites with no internet."""

import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tierfed.digests import digest
from tierfed.errors import RunError, UsageError
from tierfed_flash.order import Step
from tierfed_flash.pi.excerpts import last_lines
from tierfed_flash.pi.system import System
from tierfed_flash.pi.wheel import requirements

_PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 35)))
"""The platform tags to ask for, since pip takes only those that are named.

Every system with Python 3.11 has glibc 2.34 or later.
"""
_filling = threading.Lock()


class WheelCache:
    """The folder of wheels for one kind of Pi and one set of requirements."""

    def __init__(self, root: Path, system: System) -> None:
        if root.exists() and not root.is_dir():
            raise UsageError(f"{root} is a file; a wheel cache is a folder")
        self._system = system
        self.folder = root / f"{system.machine}-python{system.python}-{digest(repr(requirements()).encode())[:8]}"

    @property
    def is_full(self) -> bool:
        """Whether the wheels have been downloaded. The folder appears whole, or not at all."""
        return self.folder.is_dir()

    def wheels(self) -> list[Path]:
        return sorted(self.folder.glob("[!.]*.whl"))

    def steps(self) -> list[Step]:
        return [] if self.is_full else [Step(f"Download the agent's dependencies to {self.folder}", self._fill)]

    def _fill(self) -> None:
        with _filling:
            if not self.is_full:
                self.folder.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
                    self._download(Path(scratch, "wheels")).rename(self.folder)

    def _download(self, folder: Path) -> Path:
        system = self._system
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
        wanted = [f"--python-version={system.python}", *(f"--platform={name}_{system.machine}" for name in _PLATFORMS)]
        done = subprocess.run([*command, *wanted, *requirements()], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RunError(
                f"pip could not fill {self.folder}. Where there is internet, run `tierfed flash --fill-wheels DIR`, "
                f"and bring that folder here. pip said:\n{last_lines(done.stderr)}"
            )
        return folder
