"""What the agent needs from the machine under it, real or emulated."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Readings:
    """A device's battery, power, memory, load and temperature. None means unknown."""

    battery: float | None = None
    """The charge, from 0 to 1."""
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
    """The interface to implement for a device's own sensors."""

    def read(self) -> Readings:
        """Return fresh readings, for a report."""

    def battery(self) -> float | None:
        """Return a recent charge. Training asks before every step, so this must be cheap."""

    def clock(self) -> float:
        """Return monotonic seconds, by which work is timed."""

    def worked(self, operations: int) -> None:
        """Take note of a batch's operations, so that an emulated board can spend time and charge on them."""
