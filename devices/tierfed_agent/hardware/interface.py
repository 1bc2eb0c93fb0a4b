"""What the agent needs from the machine under it, real or emulated."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Readings:
    """None means unknown."""

    battery: float | None = None
    """From 0 to 1."""
    charging: bool | None = None
    mains: bool | None = None
    memory: int | None = None
    """Free bytes."""
    load: float | None = None
    """Runnable processes for each core."""
    temperature: float | None = None
    """Degrees Celsius."""
    harvest: float | None = None
    """Watts that a solar panel offers."""


class Hardware(Protocol):
    """What to implement for a device's own sensors."""

    def read(self) -> Readings:
        """Fresh readings, for a report."""

    def battery(self) -> float | None:
        """A recent charge. Training asks before every step, so this must be cheap."""

    def clock(self) -> float:
        """Monotonic seconds, by which work is timed."""

    def worked(self, operations: int) -> None:
        """Hears of each batch's arithmetic, so that an emulated board can spend time and charge on it."""
