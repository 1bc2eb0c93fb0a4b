"""Which files a path stands for."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from tierfed.data.limits import MAX_CSV_BYTES, MAX_FILES
from tierfed.errors import UsageError
from tierfed.schema import Schema

_SHEETS = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def is_csv(path: Path) -> bool:
    return path.suffix.lower() in _SHEETS


def is_text(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the system's refusals into messages."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}; check the path") from error
    except MemoryError as error:
        raise UsageError(f"{path} does not fit in this machine's memory; use fewer samples") from error


def data_files(path: Path, schema: Schema) -> list[Path]:
    """Return the file itself, or a folder's data files in order of name."""
    readable = (".npz", ".txt") if schema.has_tokens else (".npz", *_SHEETS)
    with reading(path):
        path.stat()
        files = _in_folder(path, readable) if path.is_dir() else [path]
        for file in files:
            if file.suffix.lower() in _WORKBOOKS:
                raise UsageError(f"{file} is a workbook; save it as CSV UTF-8")
            if file.suffix.lower() not in readable or not file.is_file():
                raise UsageError(f"{file} is not a data file; give an .npz, a {readable[1]}, or a folder of them")
        size = sum(file.stat().st_size for file in files if is_csv(file))
    if size > MAX_CSV_BYTES:
        raise UsageError(
            f"{path} holds {size >> 20:,} MiB of CSV, and the limit is {MAX_CSV_BYTES >> 20} MiB; "
            "use fewer rows, or an .npz"
        )
    return files


def _in_folder(folder: Path, readable: tuple[str, ...]) -> list[Path]:
    entries = sorted(islice(folder.iterdir(), MAX_FILES + 1))
    if len(entries) > MAX_FILES:
        raise UsageError(f"{folder} has over {MAX_FILES:,} files, which is the limit; use fewer")
    visible = [entry for entry in entries if not entry.name.startswith((".", "~$")) and not entry.is_dir()]
    files: dict[str, Path] = {}
    for file in visible:
        if file.suffix.lower() in readable and files.setdefault(file.stem, file) != file:
            raise UsageError(f"{folder}: {files[file.stem].name} and {file.name} are for the same device; remove one")
    # A workbook with no CSV beside it is likely a device's data, which must not go unnoticed.
    for file in visible:
        if file.suffix.lower() in _WORKBOOKS and file.stem not in files:
            raise UsageError(f"{file} is a workbook; save it as CSV UTF-8, or move it out of the folder")
    if not files:
        raise UsageError(f"{folder} holds no {readable[1]} or .npz file; put one there for each device")
    return list(files.values())
