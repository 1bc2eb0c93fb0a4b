"""The folder of kept results: private, bounded in size, and with one self-checking file for each."""

import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

MOST_BYTES = 1 << 30
MOST_FILES = 500
_CHECKSUM = hashlib.sha256().digest_size


def read(name: str) -> memoryview | None:
    """Return what is kept under a name, unless it is missing or damaged."""
    try:
        path = _folder() / name
        stored = memoryview(path.read_bytes())
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)
    contents = stored[_CHECKSUM:]
    return contents if hashlib.sha256(contents).digest() == stored[:_CHECKSUM] else None


def write(name: str, contents: bytes) -> None:
    """Keep contents under a name, in place of what was used longest ago. Raises OSError."""
    if len(contents) > MOST_BYTES // 2:
        raise OSError("it is too large")
    folder = _folder()
    _make_room(folder, len(contents) + _CHECKSUM)
    descriptor, partial = tempfile.mkstemp(dir=folder, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:  # There is no sync, since the checksum shows what a power cut did.
            file.write(hashlib.sha256(contents).digest())
            file.write(contents)
        Path(partial).replace(folder / name)
    finally:
        Path(partial).unlink(missing_ok=True)


def _folder() -> Path:
    """Return the folder, which only its owner can open. Raises OSError."""
    named = os.environ.get("TIERFED_EXPORT_CACHE") or os.environ.get("XDG_CACHE_HOME")
    try:
        folder = Path(named or Path.home() / ".cache").absolute() / "tierfed" / "exports"
    except RuntimeError as error:
        raise OSError("there is no home folder") from error
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if sys.platform != "win32":
        status = folder.lstat()
        if folder.is_symlink() or status.st_uid != os.getuid():
            raise OSError(f"{folder} is a link, or belongs to another user")
        if status.st_mode & 0o077:
            folder.chmod(0o700)
    return folder


def _make_room(folder: Path, size: int) -> None:
    """Remove the oldest files until one more of this size fits. What a killed process left goes in its turn."""
    files = {}
    for path in folder.iterdir():
        with suppress(OSError):  # Another process has removed it.
            files[path] = path.stat()
    for count, path in enumerate(sorted(files, key=lambda path: -files[path].st_mtime_ns), 2):
        size += files[path].st_size
        if size > MOST_BYTES or count > MOST_FILES:
            with suppress(OSError):
                path.unlink()
