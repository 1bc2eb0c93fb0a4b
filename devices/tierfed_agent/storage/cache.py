"""Bytes that a device need not pull again. All that comes out of a cache is checked, so losing it costs only bytes."""

import logging
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tierfed.card import Blob
from tierfed.digests import digest
from tierfed.protocol.messages import Chunk, Pull
from tierfed.protocol.transfer import BlobReceiver
from tierfed.util.arrays import Floats

CACHE = "cache-1"
"""Its folder, within an agent's state folder."""
MOST_PARTS = 4
"""How many unfinished downloads are kept beside the present one."""
log = logging.getLogger(__name__)


class Held(NamedTuple):
    """A tier's weights, with their digest."""

    values: Floats
    digest: str

    @staticmethod
    def of(values: Floats) -> "Held":
        values.flags.writeable = False
        return Held(values, digest(values.data))


class Cache:
    """A cache in memory, for an emulated device. An entry that is missing reads as empty.

    An entry is named `blob.DIGEST` for a card, a graph or constants, `held.TIER` for weights, or `part.DIGEST` for an
    unfinished download. A device that sleeps adds its `bookmark`, and `offered.DIGEST` for the parts of a model.
    Summaries of samples are under `drift.`.
    """

    is_on_disk = False

    def __init__(self) -> None:
        self._entries: dict[str, bytes | bytearray] = {}

    def get(self, name: str) -> bytes:
        return bytes(self._entries.get(name, b""))

    def held(self, tier: str) -> Held:
        """Return the last weights of that tier that the device was sent."""
        contents = self.get(f"held.{tier}")
        return Held.of(np.frombuffer(contents, "<f4", len(contents) // 4))

    def hold(self, tier: str, weights: Held) -> None:
        """Keep a tier's weights, as the base of the next patch."""
        self.put(f"held.{tier}", weights.values.tobytes())

    def put(self, name: str, contents: bytes) -> None:
        self._entries[name] = _shared(contents)

    def append(self, name: str, contents: bytes) -> None:
        entry = self._entries.get(name, b"")
        growing = entry if isinstance(entry, bytearray) else bytearray(entry)
        growing += contents
        self._entries[name] = growing

    def drop(self, name: str) -> None:
        self._entries.pop(name, None)

    def names(self, prefix: str) -> list[str]:
        """Return the names that start with the prefix, oldest first."""
        return [name for name in self._entries if name.startswith(prefix)]


@lru_cache(maxsize=16)
def _shared(contents: bytes) -> bytes:
    """Return an equal object from before, so that devices that were sent the same thing hold one copy of it."""
    return contents


class FolderCache(Cache):
    """A cache on disk, with a file for each entry.

    The weights in use change in every round, so they stay in memory until the agent stops, sleeps or turns to another
    tier. That halves what an SD card takes in a round, and a crash costs one whole download in place of a patch.
    """

    is_on_disk = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._in_use: dict[str, Held] = {}
        """The weights of at most one tier."""

    def held(self, tier: str) -> Held:
        if tier not in self._in_use:
            self.write_held()
            self._in_use = {}
            self._in_use[tier] = super().held(tier)
        return self._in_use[tier]

    def hold(self, tier: str, weights: Held) -> None:
        self.drop(f"held.{tier}")
        self.write_held()
        self._in_use = {tier: weights}

    def write_held(self) -> None:
        """Write the weights in use, unless they are on the disk."""
        for tier, weights in self._in_use.items():
            if len(weights.values) and not (self._folder / f"held.{tier}").exists():
                self.append(f"held.{tier}", weights.values.data)

    def get(self, name: str) -> bytes:
        with suppress(OSError):
            return (self._folder / name).read_bytes()
        return b""

    def put(self, name: str, contents: bytes) -> None:
        self.drop(name)
        self.append(name, contents)

    def append(self, name: str, contents: bytes | memoryview) -> None:
        try:
            with (self._folder / name).open("ab") as file:
                file.write(contents)
        except OSError as error:
            log.warning("Cannot write to %s (%s), so more will be downloaded", self._folder, error.strerror)

    def drop(self, name: str) -> None:
        if name.startswith("held."):
            self._in_use.pop(name.removeprefix("held."), None)
        (self._folder / name).unlink(missing_ok=True)

    def names(self, prefix: str) -> list[str]:
        if prefix == "held.":
            self.write_held()
        paths = sorted(self._folder.glob(f"{prefix}*"), key=lambda path: path.stat().st_mtime)
        return [path.name for path in paths]

    def flush(self) -> None:
        """Wait until every entry is on the disk, so that it outlasts a power cut."""
        self.write_held()
        for path in (*self._folder.iterdir(), self._folder):
            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


class KeptDownload(BlobReceiver):
    """A download that resumes from what an earlier attempt left in the cache, and starts again if that is damaged."""

    def __init__(self, blob: Blob, chunk: int, now: float, cache: Cache) -> None:
        self._cache = cache
        self._name = f"part.{blob.digest}"
        received = cache.get(self._name)
        if len(received) >= blob.size:
            cache.drop(self._name)
            received = b""
        others = [name for name in cache.names("part.") if name != self._name]
        for name in others[:-MOST_PARTS]:
            cache.drop(name)
        super().__init__(blob, chunk, now, received)

    def receive(self, chunk: Chunk, now: float) -> Pull | None:
        before = len(self._received)
        pull = super().receive(chunk, now)
        if self.complete:
            self._cache.drop(self._name)
            if self.resumed_at and digest(self._received) != self.blob.digest:
                self.resumed_at = 0
                self._received = bytearray()
                return self.pull(now)
        elif len(self._received) > before:
            self._cache.append(self._name, chunk.data)
        return pull
