"""What is turned away before it is queued or parsed: a revoked device, an oversized message, and a flood."""

import logging
from collections.abc import Callable
from functools import lru_cache

from tierfed.protocol.events import Packet
from tierfed.protocol.messages import MAX_CHUNK, Chunk, Note, Offline, Pull
from tierfed.util.names import check_id

BURST = 10.0
"""Seconds' worth of a device's rate that it may send at once."""
LARGEST = MAX_CHUNK + Chunk.HEADER.size
BACKLOG = 48e6
"""Bytes that may wait for the coordinator. The protocol repeats whatever is dropped beyond them."""
OVERHEAD = 400
"""Of a queued message."""
MOST_SENDERS = 50_000
log = logging.getLogger(__name__)


class RateLimiter:
    """The network's thread calls `passes`, and the coordinator's `handled`. No field has two writers."""

    def __init__(self, admits: Callable[[str], bool], rate: Callable[[], float]) -> None:
        self.dropped = 0
        self._admits = admits
        self._rate = rate
        self._queued = self._handled = 0
        self._spent_until: dict[str, float] = {}
        """For each sender, when its allowance will be whole again."""
        self._complain = lru_cache(1024)(_complain)

    def passes(self, packet: Packet, now: float) -> bool:
        if reason := self._obstacle(packet, now):
            self.dropped += 1
            self._complain(packet.device[:80], reason)
        else:
            self._queued += len(packet.payload) + OVERHEAD
        return not reason

    def handled(self, packet: Packet) -> None:
        self._handled += len(packet.payload) + OVERHEAD

    def _obstacle(self, packet: Packet, now: float) -> str | None:
        try:
            name = check_id(packet.device)
        except ValueError:
            return "that is no device id"
        if not self._admits(name) and packet.kind != Offline.KIND:
            return "it was revoked"
        if len(packet.payload) > LARGEST:
            return f"one is over {LARGEST:,} bytes"
        cost = (0.1 if packet.kind in (Chunk.KIND, Pull.KIND, Note.KIND) else 1) / self._rate()
        if (until := max(now, self._spent_until.get(name, now)) + cost) > now + BURST:
            return "they come faster than limits.rate"
        if len(self._spent_until) >= MOST_SENDERS:
            self._spent_until = {}
        self._spent_until[name] = until
        return "the gateway is behind" if self._queued - self._handled > BACKLOG else None


def _complain(device: str, reason: str) -> None:
    log.warning("Dropping messages from %r: %s", device, reason, extra={"facts": {"device": device}})
