"""Blobs in chunks that the receiver sizes and pulls. The sender keeps no state, so any pull can be repeated."""

from collections.abc import Iterator
from math import ceil

from tierfed.card import Blob
from tierfed.digests import digest
from tierfed.errors import ProtocolError
from tierfed.protocol.messages import MAX_WINDOW, Chunk, Pull
from tierfed.util.joined import Joined

FIRST_RETRY_INTERVAL = 3.0
LONGEST_RETRY_INTERVAL = 60.0
SMALLEST_CHUNK = 1024


def chunk_for(link: float | None, largest: int) -> int:
    """Return a chunk size of about a second on this link, so that a slow link is not taken to have lost a pull."""
    return min(largest, max(SMALLEST_CHUNK, int(link or largest)))


def serve(contents: bytes | Joined, pull: Pull, largest_chunk: int) -> Iterator[Chunk]:
    """Yield the range that a pull asks for, in chunks that the MQTT broker carries."""
    size = min(pull.size, largest_chunk)
    end = min(len(contents), pull.offset + pull.count * pull.size)
    for offset in range(pull.offset, end, size):
        yield Chunk(pull.blob, offset, contents[offset : min(offset + size, end)])


class BlobReceiver:
    """The receiving end of one blob. It pulls a window of chunks at a time, and pulls again after a silence."""

    def __init__(self, blob: Blob, chunk: int, now: float, received: bytes = b"") -> None:
        """Start to receive in chunks of `chunk` bytes, after any bytes that were `received` before."""
        self.blob = blob
        self.resumed_at = len(received)
        self.started = now
        self.retry_at = now
        self._chunk = chunk
        self._retry_interval = FIRST_RETRY_INTERVAL
        self._received: bytes | bytearray = bytearray(received)
        self._asked_to = 0

    @property
    def complete(self) -> bool:
        return len(self._received) == self.blob.size

    @property
    def pulled(self) -> int:
        """The bytes that have come since it started."""
        return len(self._received) - self.resumed_at

    def pull(self, now: float) -> Pull:
        """Ask for the next window, from the first byte that is missing."""
        offset = len(self._received)
        missing_chunks = ceil((self.blob.size - offset) / self._chunk)
        count = max(1, min(MAX_WINDOW, missing_chunks))
        self._asked_to = offset + count * self._chunk
        self.retry_at = now + self._retry_interval
        return Pull(blob=self.blob.digest, offset=offset, size=self._chunk, count=count)

    def expect(self, size: int, now: float) -> None:
        """Note that so many bytes are on their way without a pull."""
        self._asked_to = size
        self.retry_at = now + self._retry_interval

    def retry(self, now: float) -> Pull:
        """Ask again after silence, and wait longer: the link may be slow, and a repeat only adds to its queue."""
        self._retry_interval = min(2 * self._retry_interval, LONGEST_RETRY_INTERVAL)
        return self.pull(now)

    def receive(self, chunk: Chunk, now: float) -> Pull | None:
        """Take the chunk if it is the next one; return a pull if that ends the window."""
        if chunk.blob != self.blob.digest or chunk.offset != len(self._received):
            return None
        if chunk.offset + len(chunk.data) > self.blob.size:
            raise ProtocolError(f"a chunk runs past the end of a blob of {self.blob.size:,} bytes")
        self._received += chunk.data
        self.retry_at = now + self._retry_interval
        return self.pull(now) if len(self._received) >= self._asked_to and not self.complete else None

    def contents(self) -> bytes:
        """Return the whole blob, checked against its digest."""
        if digest(self._received) != self.blob.digest:
            raise ProtocolError("a blob does not match its checksum")
        self._received = bytes(self._received)  # It is not held twice while the caller unpacks it.
        return self._received
