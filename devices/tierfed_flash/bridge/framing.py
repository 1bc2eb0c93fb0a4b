"""Finding MQTT packets on a serial line, which has no connections: a board may restart, or garble a byte, anywhere."""

import re
from dataclasses import dataclass

from tierfed.protocol import mqtt

MAX_PACKET = 1 << 17
"""The largest packet that a board may send, which is twice the largest chunk."""

# A CONNECT's type and length, then the protocol's name and level.
_CONNECT = re.compile(rb"\x10(?:[\x0c-\x7f]|[\x80-\xff][\x01-\x7f])\x00\x04MQTT\x04")
_LOOK_BACK = 9
"""The most bytes of that pattern that can have come without it matching yet."""
_PUBLISH = {mqtt.PUBLISH | duplicate | qos | retain for duplicate in (0, 8) for qos in (0, 2, 4) for retain in (0, 1)}
_FIXED_SIZES = {mqtt.PUBACK: 4, mqtt.PUBREC: 4, mqtt.PUBREL: 4, mqtt.PUBCOMP: 4, mqtt.PINGREQ: 2, mqtt.DISCONNECT: 2}
_FROM_CLIENTS = {*_PUBLISH, *_FIXED_SIZES, mqtt.SUBSCRIBE, mqtt.UNSUBSCRIBE}


@dataclass(frozen=True)
class Connect:
    """A whole CONNECT packet, with which a board starts a connection."""

    packet: bytes

    @property
    def keepalive(self) -> int:
        return int.from_bytes(self._body[8:10])

    @property
    def client(self) -> str:
        """The client's id, or as much of it as a damaged packet holds."""
        name, _ = mqtt.read_string(self._body, 10)
        return name.decode(errors="replace")

    @property
    def _body(self) -> bytes:
        header = mqtt.read_header(self.packet)
        return self.packet[header.body_start :] if header else b""


@dataclass(frozen=True)
class Packet:
    """A whole packet of any other kind than CONNECT."""

    packet: bytes


@dataclass(frozen=True)
class Noise:
    """Bytes that end any connection. They may be the first few of a `Connect`, which then follows whole."""

    raw: bytes


def _is_plausible(first_byte: int, size: int | None) -> bool:
    """Say whether a client could send a packet of this kind and size. The size is None until its header has come."""
    if first_byte not in _FROM_CLIENTS:
        return False
    if size is None:
        return True
    if first_byte in _FIXED_SIZES:
        return size == _FIXED_SIZES[first_byte]
    return size <= MAX_PACKET


class Framer:
    """Sorts what a board sends into packets and noise.

    A CONNECT is found wherever it starts, even inside a packet that was cut short.
    """

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._at = 0
        """The bytes before this have been given out. A few are kept, as they may yet start a CONNECT."""
        self._in_step = False
        """Whether a packet is known to start at `_at`. That is so from a CONNECT until the next noise."""

    def feed(self, data: bytes) -> list[Connect | Packet | Noise]:
        """Take more bytes from the line, and return the pieces that they complete."""
        self._bytes += data
        found = list(iter(self._next, None))
        spent = max(0, self._at - _LOOK_BACK)
        del self._bytes[:spent]
        self._at -= spent
        return found

    def _next(self) -> Connect | Packet | Noise | None:
        connect = _CONNECT.search(self._bytes)
        end = connect.start() if connect else len(self._bytes)
        if self._at >= end:
            return self._connect(end) if connect else None
        if self._in_step:
            header = mqtt.read_header(self._bytes, self._at)
            size = header.end - self._at if header else None
            if _is_plausible(self._bytes[self._at], size):
                if header and header.end <= end:
                    return Packet(self._take(header.end))
                if not connect:
                    return None  # The rest may yet come.
        self._in_step = False
        return Noise(self._take(end))

    def _connect(self, start: int) -> Connect | None:
        """Take the CONNECT that starts there, once it is whole. If another starts inside it, take that instead."""
        self._at = start
        header = mqtt.read_header(self._bytes, start)
        end = header.end if header else start
        again = _CONNECT.search(self._bytes, start + 1)
        if again and again.start() < end:
            del self._bytes[: again.start()]
            return self._connect(0)
        if end > len(self._bytes):
            return None
        connect = Connect(self._take(end))
        del self._bytes[: start + 1]  # So that it is not found twice.
        self._at -= start + 1
        self._in_step = True
        return connect

    def _take(self, end: int) -> bytes:
        start = self._at
        self._at = end
        return bytes(self._bytes[start:end])
