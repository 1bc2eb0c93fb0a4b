"""Work that stops to ask the gateway something is a generator: it yields an `Ask`, and is sent the answer."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from tierfed_agent.storage.state import Pending


@dataclass(frozen=True)
class Ask:
    """A question to the gateway in the middle of a task."""

    contents: bytes
    largest_answer: int
    """The most bytes that the answer may have."""
    pending: Pending | None = None
    """A result to save before asking, if the gateway may use the task from here on without hearing more."""


Value = TypeVar("Value")
Asking = Generator[Ask, bytes, Value]
MayAsk: TypeAlias = Value | Asking[Value]
"""What a step returns: its value at once, or a generator that asks the gateway first."""


def as_asking(step: MayAsk[Value]) -> Asking[Value]:
    """Let `yield from` take the value of a step, whether or not the step asks anything."""
    if isinstance(step, Generator):
        value: Value = yield from step
        return value
    return step
