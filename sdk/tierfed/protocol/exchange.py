"""Numbered exchanges within a task. The device asks, and repeats itself until the gateway has answered."""

from collections.abc import Callable
from math import inf

from msgspec.structs import replace

from tierfed.card import Blob
from tierfed.digests import digest
from tierfed.errors import ProtocolError
from tierfed.protocol.messages import MAX_CHUNK, Chunk, Message, Note, Pull
from tierfed.protocol.transfer import FIRST_PATIENCE, BlobReceiver, serve

LONGEST_PATIENCE = 20.0


class Conversation:
    """Either side of one task's exchanges. `noted` and `receive` lead to the other side's blob."""

    def __init__(self, task: str, chunk: int, send: Callable[[Message], None], pushes: bool = True) -> None:
        """If it `pushes`, the start of each blob follows its note at once, which saves a round trip."""
        self.heard = 0
        """The last step whose blob has arrived."""
        self.bytes = 0
        """Of its messages, both ways."""
        self._task = task
        self._chunk = chunk
        self._transmit = send
        self._pushes = pushes
        self._said: Note | None = None
        self._contents = b""
        self._download: BlobReceiver | None = None
        self._coming = 0
        self._patience = FIRST_PATIENCE
        self._repeat_at = inf
        self._asks = False

    @property
    def wake_at(self) -> float:
        return self._download.retry_at if self._download else self._repeat_at

    def ask(self, contents: bytes, now: float) -> None:
        self._say(self.heard + 1, contents)
        self._patience = FIRST_PATIENCE
        self._repeat_at = now + FIRST_PATIENCE
        self._asks = True

    def answer(self, contents: bytes) -> None:
        self._say(self.heard, contents)

    def noted(self, note: Note, most: int, now: float) -> None:
        """`most` is the largest blob that this step can need."""
        self.bytes += len(note.encode())
        if not self._asks and self._said and note.step == self._said.step:
            self._send(self._said)
        if note.step <= (self._coming if self._download else self.heard):
            return
        if note.size > most:
            raise ProtocolError(f"a note of {note.size:,} bytes, where this step's can be up to {most:,}")
        self._download = BlobReceiver(Blob(digest=note.blob, size=note.size), self._chunk, now)
        self._coming = note.step
        if note.pushed:
            self._download.expect(note.pushed, now)
        else:
            self._send(self._download.pull(now))

    def wants(self, message: Chunk | Pull) -> bool:
        if isinstance(message, Pull):
            return self._said is not None and message.blob == self._said.blob
        return self._download is not None and message.blob == self._download.blob.digest

    def receive(self, message: Chunk | Pull, now: float) -> bytes | None:
        """A message that it `wants`. Returns the blob, once that is whole."""
        self.bytes += len(message.encode())
        if isinstance(message, Pull):
            self._serve(message)
            return None
        download = self._download
        assert download
        if pull := download.receive(message, now):
            self._send(pull)
        if not download.complete:
            return None
        self._download = None
        self.heard = self._coming
        self._repeat_at = inf
        return download.contents()

    def tick(self, now: float) -> None:
        if now >= self.wake_at:
            self.repeat(now)

    def repeat(self, now: float) -> None:
        """After a silence, or a new connection."""
        if self._download:
            self._send(self._download.retry(now))
        elif self._said and self._repeat_at < inf:
            self._patience = min(2 * self._patience, LONGEST_PATIENCE)
            self._repeat_at = now + self._patience
            self._send(self._said)

    def _say(self, step: int, contents: bytes) -> None:
        self._said = Note(task=self._task, step=step, blob=digest(contents), size=len(contents))
        self._contents = contents
        pushed = min(len(contents), MAX_CHUNK) * self._pushes
        self._send(replace(self._said, pushed=pushed))
        if pushed:
            self._serve(Pull(blob=self._said.blob, size=MAX_CHUNK))

    def _serve(self, pull: Pull) -> None:
        for chunk in serve(self._contents, pull, self._chunk):
            self._send(chunk)

    def _send(self, message: Message) -> None:
        self.bytes += len(message.encode())
        self._transmit(message)
