"""The server's end of one MQTT connection, with no socket: packets to bytes for the C client, and back."""

from tierfed.protocol.events import Packet
from tierfed.protocol.topics import Topics

_CONNECT = 1
_PUBLISH = 3
_SUBSCRIBE = 8
_PINGREQ = 12


def framed(first: int, body: bytes) -> bytes:
    length = len(body)
    digits = [first]
    while length > 127:
        digits.append(length & 127 | 128)
        length >>= 7
    return bytes([*digits, length]) + body


def published(packet: Packet) -> bytes:
    topic = Topics().name("down", packet.device, packet.kind).encode()
    return framed(0x32, len(topic).to_bytes(2) + topic + b"\0\1" + packet.payload)


class Peer:
    def __init__(self) -> None:
        self.unread = b""
        """What the client has yet to read."""
        self.subscribed = False
        self._heard = b""

    def hear(self, data: bytes) -> list[Packet]:
        """Answer what the client wrote, and return what it published."""
        self._heard += data
        packets = []
        while found := self._next():
            kind, body = found
            if kind == _CONNECT:
                self.unread += framed(0x20, b"\0\0")
            elif kind == _SUBSCRIBE:
                self.unread += framed(0x90, body[:2] + b"\1")
                self.subscribed = True
            elif kind == _PINGREQ:
                self.unread += framed(0xD0, b"")
            elif kind == _PUBLISH:
                end = 2 + int.from_bytes(body[:2])
                self.unread += framed(0x40, body[end : end + 2])
                packets.append(Packet(*Topics.parse(body[2:end].decode()), body[end + 2 :]))
        return packets

    def _next(self) -> tuple[int, bytes] | None:
        heard = self._heard
        length = 0
        for place, digit in enumerate(heard[1:5]):
            length |= (digit & 127) << 7 * place
            if digit < 128:
                if len(heard) < (end := place + 2 + length):
                    break
                self._heard = heard[end:]
                return heard[0] >> 4, heard[place + 2 : end]
        return None
