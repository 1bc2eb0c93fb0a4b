"""Numbered exchanges within a task. The device asks, and repeats itself until the gateway has answered."""

from collections.abc import Callable
from math import inf

from msgspec.structs import replace

from tierfed.card import Blob
from tierfed.digests import digest
from tierfed.errors import ProtocolError
from tierfed.protocol.messages import MAX_CHUNK, Chunk, Message, Note, Pull
from tierfed.protocol.transfer import FIRST_RETRY_INTERVAL, BlobReceiver, serve

LONGEST_RETRY_INTERVAL = 20.0


class Conversation:
    """One side of a task's exchanges, on the device or on the gateway.

    Each side announces its blob with a note. `noted` takes the other side's note, and `receive` then gathers its blob.
    """

    def __init__(self, task: str, chunk: int, send: Callable[[Message], None], pushes: bool = True) -> None:
        """Start at step 0.

        If it `pushes`, the start of each blob follows its note at once, which saves a round trip.
        """
        self.heard = 0
        """The last step whose blob has arrived."""
        self.bytes = 0
        """The bytes of its messages, both ways."""
        self._task = task
        self._chunk = chunk
        self._transmit = send
        self._pushes = pushes
        self._own_note: Note | None = None
        self._contents = b""
        self._receiver: BlobReceiver | None = None
        self._incoming_step = 0
        self._retry_interval = FIRST_RETRY_INTERVAL
        self._repeat_at = inf
        self._asks = False

    @property
    def wake_at(self) -> float:
        """When `tick` next has something to send again."""
        return self._receiver.retry_at if self._receiver else self._repeat_at

    def ask(self, contents: bytes, now: float) -> None:
        """Send the device's blob for the next step, and keep announcing it until the answer has come."""
        self._say(self.heard + 1, contents)
        self._retry_interval = FIRST_RETRY_INTERVAL
        self._repeat_at = now + FIRST_RETRY_INTERVAL
        self._asks = True

    def answer(self, contents: bytes) -> None:
        """Send the gateway's blob for the step that it last heard."""
        self._say(self.heard, contents)

    def noted(self, note: Note, most: int, now: float) -> None:
        """Take the other side's note, and start to receive its blob.

        `most` is the largest blob that this step can need.
        """
        self.bytes += len(note.encode())
        if not self._asks and self._own_note and note.step == self._own_note.step:
            self._send(self._own_note)
        latest_step = self._incoming_step if self._receiver else self.heard
        if note.step <= latest_step:
            return
        if note.size > most:
            raise ProtocolError(f"a note of {note.size:,} bytes, where this step's can be up to {most:,}")
        self._receiver = BlobReceiver(Blob(digest=note.blob, size=note.size), self._chunk, now)
        self._incoming_step = note.step
        if note.pushed:
            self._receiver.expect(note.pushed, now)
        else:
            self._send(self._receiver.pull(now))

    def wants(self, message: Chunk | Pull) -> bool:
        """Say whether a chunk or a pull is about one of this conversation's blobs."""
        if isinstance(message, Pull):
            return self._own_note is not None and message.blob == self._own_note.blob
        return self._receiver is not None and message.blob == self._receiver.blob.digest

    def receive(self, message: Chunk | Pull, now: float) -> bytes | None:
        """Take a message that it `wants`, and return the other side's blob once that is whole."""
        self.bytes += len(message.encode())
        if isinstance(message, Pull):
            self._serve(message)
            return None
        receiver = self._receiver
        assert receiver
        if pull := receiver.receive(message, now):
            self._send(pull)
        if not receiver.complete:
            return None
        self._receiver = None
        self.heard = self._incoming_step
        self._repeat_at = inf
        return receiver.contents()

    def tick(self, now: float) -> None:
        if now >= self.wake_at:
            self.repeat(now)

    def repeat(self, now: float) -> None:
        """Send the last pull or unanswered note again, after a silence or on a new connection."""
        if self._receiver:
            self._send(self._receiver.retry(now))
        elif self._own_note and self._repeat_at < inf:
            self._retry_interval = min(2 * self._retry_interval, LONGEST_RETRY_INTERVAL)
            self._repeat_at = now + self._retry_interval
            self._send(self._own_note)

    def _say(self, step: int, contents: bytes) -> None:
        self._own_note = Note(task=self._task, step=step, blob=digest(contents), size=len(contents))
        self._contents = contents
        pushed = min(len(contents), MAX_CHUNK) if self._pushes else 0
        self._send(replace(self._own_note, pushed=pushed))
        if pushed:
            self._serve(Pull(blob=self._own_note.blob, size=MAX_CHUNK))

    def _serve(self, pull: Pull) -> None:
        for chunk in serve(self._contents, pull, self._chunk):
            self._send(chunk)

    def _send(self, message: Message) -> None:
        self.bytes += len(message.encode())
        self._transmit(message)
