"""What each side's device installs, in a venv of its own."""

import subprocess
import venv
from pathlib import Path

_INSTALLERS = ("pip", "setuptools", "pkg_resources", "_distutils_hack")


def install(folder: Path, *requirements: str) -> Path:
    """The venv's `bin`. A package that is named by its folder is always built anew."""
    if not (folder / "bin/pip").exists():
        venv.create(folder, symlinks=True, with_pip=True)
    with (folder / "pip.log").open("w") as log:
        if subprocess.run([folder / "bin/pip", "install", *requirements], stdout=log, stderr=log).returncode:
            raise RuntimeError(f"pip failed; see {log.name}")
    return folder / "bin"


def installed_bytes(programs: Path) -> int:
    """With bytecode, and without what an empty venv has."""
    (packages,) = programs.parent.glob("lib/python*/site-packages")
    kept = (installed for installed in packages.iterdir() if installed.name.partition("-")[0] not in _INSTALLERS)
    return sum(
        path.stat().st_size for installed in kept for path in (installed, *installed.rglob("*")) if path.is_file()
    )
