"""The server's bounds, other than those on the size of a packet."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    clients: int = 10_000
    strangers: int = 256
    """Connections to one listener that have not signed in yet."""
    sign_in: float = 20.0
    """Seconds in which to do so. A microcontroller's handshake takes several."""
    grace: float = 2.0
    """Seconds after which a stranger may have to make room for another."""
    backlog: int = 4 << 20
    """Bytes that wait for one client."""
    all_backlogs: int = 48 << 20
    least_backlog: int = 4096
    """What a client still gets while all backlogs together are over their limit."""
    stall: float = 60.0
    """Seconds for which a client may take none of its backlog."""
    filters: int = 16
    unreleased: int = 64
