"""Dropping packets before they are queued or parsed: a revoked device's, oversized ones, and floods."""

import logging
from collections.abc import Callable
from functools import lru_cache

from tierfed.protocol.events import Packet
from tierfed.protocol.messages import MAX_CHUNK, Chunk, Note, Offline, Pull
from tierfed.util.names import check_id

BURST = 10.0
"""A device may send this many seconds' worth of its rate at once."""
LARGEST = MAX_CHUNK + Chunk.HEADER.size
BACKLOG = 48e6
"""The most bytes that may wait for the coordinator. The protocol repeats whatever is dropped beyond them."""
OVERHEAD = 400
"""The bytes of memory that a queued packet takes, beyond its payload."""
MOST_SENDERS = 50_000
log = logging.getLogger(__name__)


class RateLimiter:
    """Decides which packets from devices reach the coordinator.

    The network's thread calls `passes`, and the coordinator's `handled`. No field has two writers.
    """

    def __init__(self, admits: Callable[[str], bool], rate: Callable[[], float]) -> None:
        self.dropped = 0
        self._admits = admits
        self._rate = rate
        self._queued = 0
        self._handled = 0
        self._spent_until: dict[str, float] = {}
        """For each sender, when its allowance will be whole again."""
        self._complain = lru_cache(1024)(_complain)

    def passes(self, packet: Packet, now: float) -> bool:
        """Say whether the packet may be queued. If it may, it counts as backlog until it is `handled`."""
        if reason := self._obstacle(packet, now):
            self.dropped += 1
            self._complain(packet.device[:80], reason)
        else:
            self._queued += len(packet.payload) + OVERHEAD
        return not reason

    def handled(self, packet: Packet) -> None:
        """Take a packet that the coordinator has dealt with off the backlog."""
        self._handled += len(packet.payload) + OVERHEAD

    def _obstacle(self, packet: Packet, now: float) -> str | None:
        """Charge the packet to its sender's allowance, and return the reason to drop it, if there is one."""
        try:
            name = check_id(packet.device)
        except ValueError:
            return "that is no device id"
        if not self._admits(name) and packet.kind != Offline.KIND:
            return "it was revoked"
        if len(packet.payload) > LARGEST:
            return f"one is over {LARGEST:,} bytes"
        is_transfer = packet.kind in (Chunk.KIND, Pull.KIND, Note.KIND)
        cost = (0.1 if is_transfer else 1) / self._rate()
        until = max(now, self._spent_until.get(name, now)) + cost
        if until > now + BURST:
            return "they come faster than limits.rate"
        if len(self._spent_until) >= MOST_SENDERS:
            self._spent_until = {}
        self._spent_until[name] = until
        return "the gateway is behind" if self._queued - self._handled > BACKLOG else None


def _complain(device: str, reason: str) -> None:
    log.warning("Dropping messages from %r: %s", device, reason, extra={"facts": {"device": device}})
