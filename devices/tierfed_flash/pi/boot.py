"""A card's boot partition, as a folder or inside an image file. A disk itself is never opened."""

import os
import re
import shutil
import struct
import subprocess
from pathlib import Path
from typing import Protocol

from tierfed.errors import RunError, UsageError
from tierfed.util.atomic_write import write_atomically
from tierfed_flash.pi.excerpts import last_lines

_SECTOR = 512
_FIRST_PARTITION = struct.Struct("<446x4xB3xII48x2s")
_FAT_TYPES = (0x04, 0x06, 0x0B, 0x0C, 0x0E)


class Boot(Protocol):
    """The files at the top of a boot partition."""

    def names(self) -> set[str]: ...

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, contents: bytes) -> None: ...

    def free(self) -> int:
        """Count the bytes that are free."""


def open_boot(path: Path) -> Boot:
    """Open a mounted card's boot folder, or the boot partition in an image file."""
    if not path.exists():
        raise UsageError(f"{path} does not exist; name the card's boot folder, usually `bootfs`, or an .img file")
    if not (path.is_dir() or path.is_file()):
        raise UsageError(f"{path} is a device; mount the card, and name its boot folder, usually `bootfs`")
    if not os.access(path, os.W_OK):
        raise UsageError(f"{path} is read-only; check its permissions, and the card's lock switch")
    return Folder(path) if path.is_dir() else Image(path)


class Folder:
    """A boot partition that is mounted as a folder."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def names(self) -> set[str]:
        return {path.name for path in self._path.iterdir()}

    def read(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def write(self, name: str, contents: bytes) -> None:
        write_atomically(self._path / name, contents)

    def free(self) -> int:
        return shutil.disk_usage(self._path).free


class Image:
    """A boot partition inside an image file. mtools works on the file itself, so nothing is mounted and nobody need be
    root.
    """

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            kind, start, sectors, signature = _FIRST_PARTITION.unpack(file.read(_SECTOR).ljust(_SECTOR))
        if signature != b"\x55\xaa" or kind not in _FAT_TYPES:
            raise UsageError(
                f"{path} is not a disk image that starts with a FAT partition; unpack an .xz or .zip first"
            )
        if (start + sectors) * _SECTOR > path.stat().st_size:
            raise UsageError(f"{path} ends inside its boot partition; download or unpack it again")
        if "@@" in str(path.absolute()):
            raise UsageError(f"mtools cannot open {path}, because of the @@ in its path; rename it")
        if not shutil.which("mcopy"):
            raise UsageError("writing to an image file takes mtools, which is not installed; install mtools")
        self._path = path
        self._place = f"{path.absolute()}@@{start * _SECTOR}"

    def names(self) -> set[str]:
        listed = self._run("mdir", "-a", "-b", "::").decode(errors="replace")
        return {line.removeprefix("::/") for line in listed.splitlines()}

    def read(self, name: str) -> bytes:
        return self._run("mcopy", f"::{name}", "-")

    def write(self, name: str, contents: bytes) -> None:
        self._run("mcopy", "-o", "-", f"::{name}", given=contents)

    def free(self) -> int:
        digit_groups = re.findall(rb"([\d ]+) bytes free", self._run("mdir", "::"))[-1]
        return int(digit_groups.replace(b" ", b""))

    def _run(self, tool: str, *arguments: str, given: bytes = b"") -> bytes:
        done = subprocess.run([tool, "-i", self._place, *arguments], input=given, capture_output=True)
        if done.returncode:
            raise RunError(f"{tool} failed on {self._path}:\n{last_lines(done.stderr.decode(errors='replace'))}")
        return done.stdout
