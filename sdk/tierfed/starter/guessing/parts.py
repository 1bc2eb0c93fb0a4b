"""Telling the training data from the test data, by their names."""

import re
from pathlib import Path
from typing import NamedTuple

from tierfed.data.sources import possible_data, reading
from tierfed.errors import UsageError

_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_TESTS = ("test", "testing", "valid", "validation", "val", "eval")
"""In the order of preference."""


class Parts(NamedTuple):
    """The files or folders of a data set."""

    train: Path
    test: Path | None = None

    def paths(self) -> list[Path]:
        return [path for path in self if path]


def find_parts(path: Path) -> Parts:
    """Find the training and test data in a folder, or the test data that lies beside this training data."""
    with reading(path):
        path.stat()
        if not path.is_dir():
            return Parts(path, _test_beside(path))
        files = possible_data(path)
        folders = [entry for entry in path.iterdir() if entry.is_dir() and _TRAIN.search(entry.name)]
        trains = [entry for entry in (*folders, *files) if entry.parent == path and _TRAIN.search(entry.name)]
        # A class may be called train too, so that name alone says nothing.
        if len(trains) == 1 and (test := _test_beside(trains[0])):
            return Parts(trains[0], test)
        if len(files) == 1 and files[0].parent == path:
            return Parts(files[0])
        if len(files) == 2 and files[0].parent == files[1].parent == path:
            for train, test in (files, files[::-1]):
                if test.stem.lower() in _TESTS and test.suffix == train.suffix:
                    return Parts(train, test)
        if inner := _only_wrapped(path):
            return find_parts(inner)
        if not files:
            raise UsageError(
                f"{path} holds no data, in itself or two folders down; give tables or logs (.csv, .txt or .dat), "
                "an .npz, plain text, or clips or images in a folder for each class"
            )
        return Parts(path, _test_beside(path))


def _test_beside(train: Path) -> Path | None:
    if not _TRAIN.search(train.name):
        return None
    siblings = {entry.name.lower(): entry for entry in train.parent.iterdir()}
    names = (_TRAIN.sub(word, train.name).lower() for word in _TESTS)
    return next((siblings[name] for name in names if name in siblings), None)


def _only_wrapped(folder: Path) -> Path | None:
    """Return the one folder that this one holds, if it has no data of its own, as an unpacked download has none."""
    inner = [entry for entry in folder.iterdir() if entry.is_dir() and not entry.name.startswith((".", "__MACOSX"))]
    is_wrapper = len(inner) == 1 and not inner[0].is_symlink()
    return inner[0] if is_wrapper and all(file.parent != folder for file in possible_data(folder)) else None
