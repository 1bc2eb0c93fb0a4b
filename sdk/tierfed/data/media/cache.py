"""Remembering decoded samples, so that a small set is decoded once and a large one stays on disk."""

import stat
import threading
from collections import OrderedDict
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tierfed.data.limits import MAX_FILES
from tierfed.data.media.formats import Decoder, UnreadableError
from tierfed.util.arrays import Array

CACHE_BYTES = 64 << 20
"""The memory that one process gives to decoded samples."""
_ENTRY_BYTES = 512
"""What it takes to keep a sample, beyond its values."""


class _Version(NamedTuple):
    """A file as it is at one time, and the decoder that reads it."""

    decoder: Decoder
    path: str
    size: int
    modified: int
    changed: int


class _Samples:
    """The decoded samples that were used last. Threads may share it."""

    def __init__(self) -> None:
        self._samples: OrderedDict[_Version, Array] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, version: _Version) -> Array:
        with self._lock:
            if version in self._samples:
                self._samples.move_to_end(version)
                return self._samples[version]
        sample = version.decoder.decode(Path(version.path))
        with self._lock:
            if version not in self._samples:
                self._samples[version] = sample
                self._size += sample.nbytes + _ENTRY_BYTES
            while self._size > CACHE_BYTES:
                _, oldest = self._samples.popitem(last=False)
                self._size -= oldest.nbytes + _ENTRY_BYTES
        return sample


_samples = _Samples()


def decoded(decoder: Decoder, path: str) -> Array:
    """Return a file's decoded sample, which the caller must not change."""
    return _samples.get(_version(decoder, path))


def fault(decoder: Decoder, path: str) -> str | None:
    """Say why a file cannot be decoded, if it cannot. The answer is remembered until the file changes."""
    try:
        return _fault_in(_version(decoder, path))
    except (OSError, UnreadableError) as error:
        return cause(error)


def cause(error: OSError | UnreadableError) -> str:
    """Return what an error says, without the file's name."""
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)


@lru_cache(2 * MAX_FILES)  # A job has training and test files.
def _fault_in(version: _Version) -> str | None:
    try:
        _samples.get(version)
    except UnreadableError as error:
        return str(error)
    return None


def _version(decoder: Decoder, path: str) -> _Version:
    status = Path(path).stat()
    if not stat.S_ISREG(status.st_mode):
        raise UnreadableError("it is not a plain file")
    if not status.st_size:
        raise UnreadableError("it is empty")
    return _Version(decoder, path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
