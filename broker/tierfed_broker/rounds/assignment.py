"""A task that is out, and what has come back of it."""

from dataclasses import dataclass
from math import inf

from tierfed.card import Model
from tierfed.protocol.exchange import Conversation
from tierfed.protocol.messages import Result, Task
from tierfed.protocol.transfer import BlobReceiver
from tierfed.schema import Schema
from tierfed.util.arrays import Floats
from tierfed_broker.methods.split.server_half import ServerHalf
from tierfed_broker.status import TaskState


@dataclass
class Assignment:
    task: Task
    model: Model
    """The one that the task names."""
    schema: Schema
    base: Floats
    """The whole model that its weights were cut from."""
    blobs: dict[str, bytes]
    """Those weights as the device may pull them, by digest."""
    started: float
    ends: float
    chunk: int
    samples: int
    steps: int
    work: float
    """Those steps, as a share of the job's."""
    joules: float | None
    score: float = 1.0
    site: float | None = None
    """Its factor, if it is a child gateway."""
    counted: float = inf
    """The most samples for which it counts."""
    guessing_tier: str | None = None
    """The tier whose guesses it sends."""
    conversation: Conversation | None = None
    back: ServerHalf | None = None
    """The layers that the gateway runs for it."""
    waiting: bool = False
    """For other devices, and so not late itself."""
    result: Result | None = None
    download: BlobReceiver | None = None
    accepted: bool = False
    seconds: float = 0.0
    """From the task to the end of its upload."""
    failure: str | None = None
    bad: str | None = None
    """What was wrong with its update, if that counts toward quarantine."""
    lost_at: float = inf
    """When the round stops waiting for a device that went offline."""

    @property
    def open(self) -> bool:
        return not self.accepted and self.failure is None

    @property
    def is_outsized(self) -> bool:
        return self.samples > self.counted

    @property
    def state(self) -> TaskState:
        return "arrived" if self.accepted else "failed" if self.failure else "uploading" if self.result else "working"

    @property
    def wake_at(self) -> float:
        talk = self.conversation.wake_at if self.conversation else inf
        return min(inf if self.waiting else self.ends, self.lost_at, self.download.retry_at if self.download else talk)
