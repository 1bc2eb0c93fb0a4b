"""Which files a path stands for, and what their places say about their owners and classes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from tierfed.data import media
from tierfed.data.csv.opening import holds_table
from tierfed.data.limits import MAX_CSV_BYTES, MAX_FILES, MAX_LOG_BYTES
from tierfed.data.wording import fold
from tierfed.errors import UsageError
from tierfed.schema import Schema

DEPTH = 2
"""Files lie within so many folders under the one that is named: one for the device, and one for the class."""
_SHEETS = (".csv", ".tsv")
_PLAIN = (".txt", ".dat", ".data", ".log")
"""A file with one of these suffixes may be a table, or notes beside the data."""
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_OTHER_MEDIA = (".heic", ".heif", ".avif", ".m4a", ".aac", ".amr", ".wma")
"""Phones write these, and no decoder here reads them. They count as data, so that each is named as it is skipped."""
_NOTES = re.compile(r"readme|licen[cs]e|copying|notice|notes?|changelog|citation")
_END_OF_CLASS = re.compile(r"[._ -]|(?<=[^\W\d])(?=\d)")
_NO_CLASS = ("unlabelled", "unlabeled")


class DataFile(NamedTuple):
    """A file of data, with what its place in a folder says about it."""

    path: Path
    owner: str | None = None
    label: str | None = None
    """The class of all its samples, if the job takes that from a name. An empty one means that they have none."""


def is_csv(path: Path) -> bool:
    return path.suffix.lower() in _SHEETS


def is_table(path: Path, schema: Schema) -> bool:
    return not schema.has_tokens and path.suffix.lower() in (*_SHEETS, *_PLAIN)


def is_text(path: Path, schema: Schema) -> bool:
    return schema.has_tokens and path.suffix.lower() == ".txt"


def is_media(path: Path) -> bool:
    return path.suffix.lower() in media.SUFFIXES or path.suffix.lower() in _OTHER_MEDIA


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the system's refusals into messages."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}; check the path") from error
    except MemoryError as error:
        raise UsageError(f"{path} does not fit in this machine's memory; use fewer samples") from error


def data_files(path: Path, schema: Schema) -> list[DataFile]:
    """Return the file itself, or a folder's data files in order of name."""
    with reading(path):
        path.stat()
        files = _in_folder(path, schema) if path.is_dir() else [_alone(path, schema)]
        size = sum(file.path.stat().st_size for file in files if is_table(file.path, schema))
    limit = MAX_LOG_BYTES if schema.window else MAX_CSV_BYTES
    if size > limit:
        raise UsageError(
            f"{path} holds {size >> 20:,} MiB of tables, and the limit is {limit >> 20:,} MiB; "
            "use fewer rows, or an .npz"
        )
    return files


def possible_data(path: Path) -> list[Path]:
    """Return the file, or the files within a folder, that some job could read."""
    suffixes = (".npz", *_SHEETS, *_PLAIN, *media.SUFFIXES)
    files = _within(path, DEPTH) if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() in suffixes]


def _is_readable(path: Path, schema: Schema) -> bool:
    if path.suffix.lower() == ".npz":
        return True
    return is_text(path, schema) if schema.has_tokens else is_table(path, schema) or is_media(path)


def _alone(path: Path, schema: Schema) -> DataFile:
    if path.suffix.lower() in _WORKBOOKS:
        raise UsageError(f"{path} is a workbook; save it as CSV UTF-8")
    if not _is_readable(path, schema) or not path.is_file():
        kinds = "a .txt" if schema.has_tokens else "a .csv, .txt or .dat table, a clip, an image"
        raise UsageError(f"{path} is not a data file; give an .npz, {kinds}, or a folder of them")
    names = {None: None, "file": _class_of_file(path, schema), "folder": path.absolute().parent.name}
    return DataFile(path, label=_class(names[schema.label_from]))


def _in_folder(folder: Path, schema: Schema) -> list[DataFile]:
    if not schema.label_from and (files := _chosen(_within(folder, 0), schema, with_media=False)):
        for _, same in groupby(sorted(files, key=lambda file: file.stem), lambda file: file.stem):
            first, *others = same
            if others:
                raise UsageError(f"{folder}: {first.name} and {others[0].name} are for the same device; remove one")
        return [DataFile(file, owner=file.stem) for file in files]
    files = _chosen(_within(folder, DEPTH), schema, with_media=True)
    if not files:
        kinds = ".txt or .npz file" if schema.has_tokens else ".csv or .npz file, and no clips or images"
        raise UsageError(f"{folder} holds no {kinds}; put one there for each device")
    has_class_folders = schema.label_from == "folder" or (not schema.label_from and is_media(files[0]))
    if has_class_folders:
        return _in_class_folders(folder, files, schema)
    return [
        DataFile(
            file,
            owner=file.relative_to(folder).parts[0] if file.parent != folder else None,
            label=_class(_class_of_file(file, schema)) if schema.label_from else None,
        )
        for file in files
    ]


def _in_class_folders(root: Path, files: Sequence[Path], schema: Schema) -> list[DataFile]:
    """Name each file's class after its folder. If most lie a folder deeper, the upper one is the owner."""
    places = [file.relative_to(root).parts[:-1] for file in files]
    has_owners = 2 * sum(len(folders) == DEPTH for folders in places) > sum(map(bool, places))
    own_name = root.absolute().name
    loose = own_name if fold(own_name) in map(fold, schema.labels or ()) else ""
    found = []
    for file, folders in zip(files, places, strict=True):
        owner = folders[0] if has_owners and folders else None
        classes = folders[1:] if has_owners else folders
        found.append(DataFile(file, owner, _class(classes[0] if classes else loose)))
    return found


def _class_of_file(file: Path, schema: Schema) -> str:
    """Return the class in a file's name. `walk.2` is of the class `walk`, and so is `walk_2` if the job lists that."""
    known = set(map(fold, schema.labels or ()))
    ends = [len(file.stem), *(mark.start() for mark in reversed(list(_END_OF_CLASS.finditer(file.stem))))]
    listed = next((file.stem[:end] for end in ends if fold(file.stem[:end]) in known), None)
    first = file.stem.partition(".")[0]
    return listed or (file.stem if first[-1:].isdigit() else first)


def _class(name: str | None) -> str | None:
    return "" if name and fold(name) in _NO_CLASS else name


def _within(folder: Path, depth: int) -> list[Path]:
    """List a folder's files, and those of its folders down to a depth. Hidden ones and lock files are left out."""
    files: list[Path] = []
    seen = 0
    folders = [(folder, depth)]
    while folders:
        current, depth_left = folders.pop()
        for entry in islice(current.iterdir(), MAX_FILES + 1):
            seen += 1
            if seen > MAX_FILES:
                raise UsageError(f"{folder} has over {MAX_FILES:,} files, which is the limit; use fewer")
            if entry.name.startswith((".", "~$", "__MACOSX")):
                continue
            if not entry.is_dir():
                files.append(entry)
            elif depth_left:
                folders.append((entry, depth_left - 1))
    return sorted(files, key=lambda file: file.parts)


def _chosen(files: Sequence[Path], schema: Schema, with_media: bool) -> list[Path]:
    """Return the data among some files: the clips and images if they are most of it, and otherwise the others."""
    readable = [file for file in files if _is_readable(file, schema)]
    clips_and_images = list(filter(is_media, readable))
    others = [file for file in readable if not is_media(file)]
    if not schema.has_tokens:
        is_mixed = any(file.suffix.lower() not in _PLAIN for file in readable)
        others = [file for file in others if not _is_notes(file, is_mixed)]
    if schema.window:  # A logger may have only just made today's file.
        others = [file for file in others if file.stat().st_size] or others
    if with_media and len(clips_and_images) >= max(1, len(others)) and not schema.columns:
        return clips_and_images
    # A workbook with no CSV beside it is likely a device's data, which must not go unnoticed.
    stems = {file.with_suffix("") for file in others}
    for file in files:
        if file.suffix.lower() in _WORKBOOKS and file.with_suffix("") not in stems:
            raise UsageError(f"{file} is a workbook; save it as CSV UTF-8, or move it out of the folder")
    return others


def _is_notes(file: Path, is_among_other_data: bool) -> bool:
    if file.suffix.lower() not in _PLAIN:
        return False
    return bool(is_among_other_data or _NOTES.fullmatch(fold(file.stem))) and not holds_table(file)
