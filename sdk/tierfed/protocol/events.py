"""What a driver feeds to the coordinator and the agent, and the action that both can ask of it."""

from dataclasses import dataclass
from typing import Self

from tierfed.protocol.messages import Message


@dataclass(frozen=True)
class Connected:
    """The link is up and subscribed, perhaps again. Messages may have been lost before it."""


@dataclass(frozen=True)
class Tick:
    """The machine's `wake_at` has come."""


@dataclass(frozen=True)
class Packet:
    """A message to or from a device: an event when it arrives, and an action when it is to be sent."""

    device: str
    kind: str
    payload: bytes

    @classmethod
    def of(cls, device: str, message: Message) -> Self:
        """Return the packet that carries this message."""
        return cls(device, message.KIND, message.encode())


Event = Connected | Tick | Packet
