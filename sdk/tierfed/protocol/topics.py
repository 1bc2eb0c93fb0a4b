"""Topic names: `[site/]tierfed/v1/<up|down>/<device>/<kind>`."""

import re
from dataclasses import dataclass
from typing import Literal

from tierfed.errors import UsageError

Direction = Literal["up", "down"]


@dataclass(frozen=True)
class Topics:
    """The MQTT topics of one fleet, under its site's prefix."""

    site: str = ""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"([A-Za-z0-9_.-]+(/[A-Za-z0-9_.-]+)*)?", self.site) or len(self.site) > 64:
            raise UsageError(f"the site {self.site!r} must be at most 64 letters, digits, '-', '_', '.' and inner '/'")

    def name(self, direction: Direction, device: str, kind: str) -> str:
        return f"{self.site}/tierfed/v1/{direction}/{device}/{kind}".removeprefix("/")

    @staticmethod
    def parse(topic: str) -> tuple[str, str]:
        """Return the device and the kind of message that a topic names."""
        *_, device, kind = topic.split("/")
        return device, kind
