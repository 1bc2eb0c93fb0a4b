"""Finding MQTT packets on a serial line, which has no connections: a board may restart, or garble a byte, anywhere."""

import re
from dataclasses import dataclass

MAX_PACKET = 1 << 17
"""Twice the largest chunk."""

# A CONNECT's type and length, then the protocol's name and level.
_CONNECT = re.compile(rb"\x10(?:[\x0c-\x7f]|[\x80-\xff][\x01-\x7f])\x00\x04MQTT\x04")
_LOOK_BACK = 9
_PUBLISH = {0x30 | duplicate | qos | retain for duplicate in (0, 8) for qos in (0, 2, 4) for retain in (0, 1)}
_SIZES = {0x40: 4, 0x50: 4, 0x62: 4, 0x70: 4, 0xC0: 2, 0xE0: 2}
_FROM_CLIENTS = {*_PUBLISH, *_SIZES, 0x82, 0xA2}


@dataclass(frozen=True)
class Connect:
    packet: bytes

    @property
    def keepalive(self) -> int:
        return int.from_bytes(self._body[8:10])

    @property
    def client(self) -> str:
        return self._body[12 : 12 + int.from_bytes(self._body[10:12])].decode(errors="replace")

    @property
    def _body(self) -> bytes:
        return self.packet[2 + (self.packet[1] >> 7) :]


@dataclass(frozen=True)
class Packet:
    packet: bytes


@dataclass(frozen=True)
class Noise:
    """Bytes that end any connection. They may be the first few of a `Connect`, which then follows whole."""

    raw: bytes


def packet_size(data: bytes | bytearray, at: int = 0) -> int | None:
    """Of the whole packet that starts there, or None until its header has come."""
    length = 0
    for place, digit in enumerate(data[at + 1 : at + 5]):
        length |= (digit & 127) << 7 * place
        if digit < 128 or place == 3:
            return 2 + place + length
    return None


class Framer:
    """Sorts what a board sends. A CONNECT is found wherever it starts, even inside a packet that was cut short."""

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._at = 0
        """Those before this have been given out. A few are kept, as they may yet prove to start a CONNECT."""
        self._in_step = False

    def feed(self, data: bytes) -> list[Connect | Packet | Noise]:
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
            kind = self._bytes[self._at]
            size = packet_size(self._bytes, self._at)
            sound = kind in _FROM_CLIENTS and (size is None or _SIZES.get(kind, size) == size <= MAX_PACKET)
            if sound and size and self._at + size <= end:
                return Packet(self._take(self._at + size))
            if sound and not connect:
                return None
        self._in_step = False
        return Noise(self._take(end))

    def _connect(self, start: int) -> Connect | None:
        self._at = start
        end = start + (packet_size(self._bytes, start) or 0)
        if (again := _CONNECT.search(self._bytes, start + 1)) and again.start() < end:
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
