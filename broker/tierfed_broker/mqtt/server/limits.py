"""The embedded MQTT broker's bounds, other than those on the size of a packet."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The most connections, memory and time that clients may take."""

    clients: int = 10_000
    unauthenticated: int = 256
    """The most connections to one listener that have not signed in yet."""
    sign_in: float = 20.0
    """The seconds that a client has to sign in. A microcontroller's handshake takes several."""
    grace: float = 2.0
    """The seconds after which an unauthenticated connection may have to make room for another."""
    backlog: int = 4 << 20
    """The most bytes that wait for one client."""
    all_backlogs: int = 48 << 20
    """The most bytes that wait for all clients together."""
    least_backlog: int = 4096
    """What a client still gets while all backlogs together are over their limit."""
    stall: float = 60.0
    """The seconds for which a client may take none of its backlog."""
    filters: int = 16
    """The most topic filters to which one client subscribes."""
    unreleased: int = 64
    """The most messages that one client has under way at QoS 2."""
