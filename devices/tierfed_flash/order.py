"""What a device is to be given, and the steps that give it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tierfed.link.client import Server


@dataclass(frozen=True)
class Order:
    """One device's identity and settings, whatever kind of device it is."""

    id: str
    server: Server
    """The gateway's MQTT broker, as the device reaches it."""
    site: str = ""
    tier: str | None = None
    wifi: str | None = None
    wifi_password: str | None = field(default=None, repr=False)
    ca: Path | None = None
    """A PEM file of the authority that signed the server's certificate."""
    data: Path | None = None
    """Samples to put on the device."""
    bundle: Path | None = None
    """The job's bundle, which says how to read those samples, for a client that cannot read the user's files itself."""


class Step(NamedTuple):
    """One step in flashing a device.

    Whatever makes steps has checked all that it can, and has changed nothing. `--dry-run` only prints them.
    """

    says: str
    """A description of what the step will do, with no password in it."""
    run: Callable[[], None]


class Retreat(NamedTuple):
    """The outcome of rolling a device back after a failure."""

    is_complete: bool
    """Whether the device is certain to be as it was."""
    says: str = ""
