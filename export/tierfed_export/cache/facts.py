"""What a computation saw of the world, in a form that can be checked again later."""

import hashlib
import os
import stat
import time
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path

import msgspec

EVERY_NAME = "="
"""This stands among the variables for the list of their names. No variable can be called so."""
_SMALL = 64 << 10
_YOUNG_NS = 3 * 10**9
"""Some file systems count time in steps of two seconds, so a file this young may change with no change of its times."""


class Facts(msgspec.Struct):
    """Each thing that was looked at, with a description of it as it was then. Paths are absolute."""

    places: dict[str, str] = {}
    """Paths of which it matters only whether they exist, and what kind of thing they are."""
    files: dict[str, str] = {}
    """The size and times of files."""
    contents: dict[str, str] = {}
    """Digests of the files that are small, or whose times prove nothing."""
    names: dict[str, str] = {}
    """Digests of the names in folders."""
    entries: dict[str, str] = {}
    """Digests of the names in folders, with the sizes and times of their files."""
    variables: dict[str, str] = {}
    """Digests of environment variables, whose values may be secret."""
    modules: dict[tuple[str, tuple[str, ...]], str] = {}
    """Where each module was found, by its name and the folders that were searched."""

    def hold(self, environment: Mapping[str, str]) -> bool:
        """Say whether everything is still as it was."""
        return (
            all(variable(name, environment) == was for name, was in self.variables.items())
            and all(place(path) == was for path, was in self.places.items())
            and all(signature(path) == was for path, was in self.files.items())
            and all(names_in(path) == was for path, was in self.names.items())
            and all(entries_in(path) == was for path, was in self.entries.items())
            and all(origin(*search) == was for search, was in self.modules.items())
            and all(contents_of(path) == was for path, was in self.contents.items())
        )

    def note_file(self, path: str) -> None:
        """Note a file that is about to be read."""
        if path in self.files:
            return
        self.files[path] = signature(path)
        try:
            status = Path(path).stat()
        except (OSError, ValueError):
            return
        is_young = time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns) < _YOUNG_NS
        if stat.S_ISREG(status.st_mode) and (is_young or status.st_size <= _SMALL):
            self.contents[path] = contents_of(path)


def place(path: str) -> str:
    """Describe what kind of thing a path is, who may use it, and where it leads if it is a link."""
    try:
        link = Path(path).readlink() if Path(path).is_symlink() else ""
    except (OSError, ValueError):
        link = ""
    try:
        return f"{link} {Path(path).stat().st_mode}"
    except (OSError, ValueError) as error:
        return f"{link} {type(error).__name__}"


def signature(path: str) -> str:
    """Describe a file by all that changes when it is written or replaced."""
    try:
        status = os.stat(path)  # noqa: PTH116  A `Path` would double the time that thousands of modules take.
    except (OSError, ValueError) as error:
        return type(error).__name__
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def changed_at(signature: str) -> int:
    """Return the nanosecond at which a file of this signature last changed, or 0 if there was no file."""
    last = signature.rpartition(" ")[2]
    return int(last) if last.isdecimal() else 0


def contents_of(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        return type(error).__name__


def names_in(folder: str) -> str:
    return digest_of([path.name for path in _listed(folder)])


def entries_in(folder: str) -> str:
    return digest_of([(path.name, signature(str(path))) for path in _listed(folder)])


def variable(name: str, environment: Mapping[str, str]) -> str:
    return digest_of(sorted(environment) if name == EVERY_NAME else environment.get(name))


def origin(name: str, folders: tuple[str, ...]) -> str:
    """Say where Python would find a module among these folders."""
    spec = PathFinder.find_spec(name, folders)
    if spec is None:
        return ""
    return spec.origin or repr([folder for folder in folders if Path(folder, name).is_dir()])


def digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _listed(folder: str) -> list[Path]:
    try:
        return sorted(path for path in Path(folder).iterdir() if path.name != "__pycache__")
    except (OSError, ValueError):
        return []
