"""Running a vendor's program.

It runs in a private folder that holds the bytes to load under fixed names, and that is removed afterwards. So no name
of the user's is ever read as Tcl or as a gdb command, and no password is in an argument.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from tierfed.errors import RunError, UsageError
from tierfed.util.names import printable
from tierfed_flash.loaders.images import Part

Load = Callable[[Sequence[Part]], None]
"""A function that writes parts to a chip's flash, and restarts it."""
TIMEOUT = 600
"""The seconds that a program may take. The slowest probes write a megabyte in about a third of that."""
_SWEEPER = "import sys; sys.stdin.read(); import shutil; shutil.rmtree(sys.argv[1], ignore_errors=True)"
_FLASH_CONTENTS = re.compile(r"diff \d+ address")
"""How OpenOCD starts a line that quotes the bytes of a failed verification."""


class NotInstalled(UsageError):
    """A loader cannot be used on this computer, though another may."""


def find(*names: str, install: str) -> str:
    """Find the first of these programs, on the PATH or in tierfed's own virtual environment.

    `install` says how to get it.
    """
    folders = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    for name in names:
        if found := shutil.which(name, path=folders):
            return str(Path(found).absolute())
    raise NotInstalled(f"{names[0]} is not installed; {install}")


def check_probe(serial: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", serial):
        raise UsageError(f"{serial!r} is not a debug probe's serial number; with a single probe, leave out --port")
    return serial


def run(command: Sequence[str], files: Mapping[str, bytes], advice: str) -> str:
    """Run a program in a private folder that holds `files`, and return all that it printed.

    `advice` goes into the error if it fails.
    """
    name = Path(command[0]).name
    try:
        with _private_folder() as folder:
            for file, contents in files.items():
                Path(folder, file).write_bytes(contents)
            done = subprocess.run(
                command,
                cwd=folder,
                env={**os.environ, "LC_ALL": "C", "DEBUGINFOD_URLS": "", "NO_COLOR": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=TIMEOUT,
            )
    except subprocess.TimeoutExpired:
        raise RunError(f"{name} did not finish in {TIMEOUT} seconds; {advice}") from None
    except OSError as error:
        raise RunError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        raise RunError(f"{name} failed; {advice}. It said:\n{last_words(done.stdout)}")
    return done.stdout


@contextmanager
def _private_folder() -> Iterator[str]:
    """Make a temporary folder. If tierfed is killed, the sweeper's input closes and it removes the folder."""
    with tempfile.TemporaryDirectory(prefix="tierfed-") as folder:
        command = [sys.executable, "-IS", "-c", _SWEEPER, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as sweeper:
            try:
                yield folder
            finally:
                sweeper.kill()


def last_words(output: str) -> str:
    """Quote the end of a program's output, without any line that shows the contents of flash."""
    lines = [line for line in output.splitlines() if line.strip() and not _FLASH_CONTENTS.search(line)]
    return "\n".join(f"  {printable(line)}" for line in lines[-12:])
