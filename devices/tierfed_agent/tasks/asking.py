"""Work that stops to ask the gateway something is a generator: it yields an `Ask`, and is sent the answer."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

from tierfed_agent.storage.state import Pending


@dataclass(frozen=True)
class Ask:
    contents: bytes
    most: int
    """The largest answer that it can get."""
    pending: Pending | None = None
    """Saved first, if the gateway may use the task from here on without hearing more."""


Outcome = TypeVar("Outcome")
Asking = Generator[Ask, bytes, Outcome]
