"""The long arrays of an agent's state. Each is written once, to a file that the database names with its checksum.

A file is written only while the saved state does not name it, and is on the disk before a commit does. So a crash at
any point leaves every named file whole. A file that is free again is overwritten, which is cheaper than a new one.
"""

import os
import zlib
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tierfed.util.arrays import Array
from tierfed.util.atomic_write import sync

ARRAYS = "arrays"
"""Their folder, within an agent's state folder."""
FILE = "_file"
"""After an array's name, this names the row that has the name of its file."""
LONGEST_IN_A_ROW = 4096
"""An array of up to so many bytes lies in the database itself."""
Rows = dict[str, Any]


class _Written(NamedTuple):
    """An array that is in a file."""

    contents: bytes | Array
    file: str
    checksum: int


class ArrayFiles:
    """Turns arrays into rows of the database, and rows into arrays."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: dict[int, _Written] = {}
        """What the files hold, by each array's identity."""
        self._synced: set[Path] = set()
        """The files whose names are known to be on the disk."""

    def write(self, arrays: Mapping[str, bytes | Array], named: set[str]) -> Rows:
        """Return the rows for these arrays, once all are on the disk. The files that are `named` stay as they are."""
        self.forget_all_but(named)
        rows: Rows = {}
        for name, contents in arrays.items():
            view = memoryview(contents if isinstance(contents, bytes) else np.ascontiguousarray(contents).data)
            if view.nbytes <= LONGEST_IN_A_ROW:
                rows |= {name: view.tobytes(), f"{name}_check": zlib.crc32(view)}
                continue
            if id(contents) not in self._written:
                file = self._free_file(name, named)
                self._overwrite(self._folder / file, view)
                self._written[id(contents)] = _Written(contents, file, zlib.crc32(view))
            written = self._written[id(contents)]
            rows |= {name + FILE: written.file, f"{name}_check": written.checksum}
        return rows

    def read(self, rows: Rows, name: str, dtype: np.dtype[Any] | None = None) -> Any:
        """Return an array of that type, or else its bytes. One that is missing or damaged raises ValueError."""
        file = rows.get(name + FILE)
        try:
            contents = (self._folder / file).read_bytes() if file else rows[name]
        except OSError as error:
            raise ValueError(f"{ARRAYS}/{file}: {error.strerror}") from error
        checksum = zlib.crc32(contents)
        if checksum != rows[f"{name}_check"]:
            raise ValueError(f"{f'{ARRAYS}/{file}' if file else name} does not match its checksum")
        array = contents if dtype is None else np.frombuffer(contents, dtype)
        if file:
            self._written[id(array)] = _Written(array, file, checksum)
        return array

    def forget_all_but(self, named: set[str]) -> None:
        """Let go of the arrays whose files are free."""
        self._written = {key: written for key, written in self._written.items() if written.file in named}

    def remove_all_but(self, named: set[str]) -> None:
        """Delete the files that are free."""
        for path in self._folder.glob("*"):
            if path.name not in named:
                path.unlink()

    def _free_file(self, name: str, named: set[str]) -> str:
        """Name a file by the last word of the array's name, so that it mostly keeps its size."""
        taken = named | {written.file for written in self._written.values()}
        files = (f"{name.replace('/', '_').rpartition('_')[2]}-{number}" for number in count())
        return next(file for file in files if file not in taken)

    def _overwrite(self, path: Path, contents: memoryview) -> None:
        is_new = not path.exists()
        if is_new:
            self._folder.mkdir(exist_ok=True)
        with path.open("wb" if is_new else "r+b") as file:
            file.write(contents)
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
        if is_new or path not in self._synced:  # A name that exists may be one that a killed agent never synced.
            sync(self._folder)
            sync(self._folder.parent)
            self._synced.add(path)
