"""The framing of MQTT 3.1.1: packet types, the fixed header with its remaining length, and strings.

The embedded MQTT broker, the emulator and the serial bridge share this. Each has its own rule for a malformed packet,
so nothing here raises an error for one.
"""

from typing import NamedTuple

# The first byte of each kind of packet. That of a PUBLISH also holds flags, in its low four bits.
CONNECT = 0x10
CONNACK = 0x20
PUBLISH = 0x30
PUBACK = 0x40
PUBREC = 0x50
PUBREL = 0x62
PUBCOMP = 0x70
SUBSCRIBE = 0x82
SUBACK = 0x90
UNSUBSCRIBE = 0xA2
UNSUBACK = 0xB0
PINGREQ = 0xC0
PINGRESP = 0xD0
DISCONNECT = 0xE0

_QOS_1 = 0x02
_MOST_DIGITS = 4
_DIGIT = 0x7F
_MORE = 0x80
"""The remaining length is written in base 128, lowest digit first. This bit says that another digit follows."""


class Header(NamedTuple):
    """A packet's fixed header, as the place of the packet's body in the bytes that were read."""

    body_start: int
    end: int
    """Where the packet ends, which may be past the bytes that have arrived."""
    is_overlong: bool = False
    """Whether the remaining length goes on past four bytes, which MQTT forbids. Only those four were read."""


def frame(first_byte: int, *parts: bytes) -> bytes:
    """Build a packet whose body is these parts."""
    header = bytearray([first_byte])
    length = sum(map(len, parts))
    while length > _DIGIT:
        header.append((length & _DIGIT) | _MORE)
        length >>= 7
    header.append(length)
    return b"".join((header, *parts))


def read_header(data: bytes | bytearray, at: int = 0) -> Header | None:
    """Read the fixed header of the packet that starts at `at`, or return None until all of that header has come."""
    length = 0
    for place, digit in enumerate(data[at + 1 : at + 1 + _MOST_DIGITS]):
        length |= (digit & _DIGIT) << (7 * place)
        goes_on = bool(digit & _MORE)
        if not goes_on or place == _MOST_DIGITS - 1:
            body_start = at + 2 + place
            return Header(body_start, body_start + length, is_overlong=goes_on)
    return None


def is_publish(first_byte: int) -> bool:
    """Say whether a packet is a PUBLISH, whatever its flags."""
    return first_byte & 0xF0 == PUBLISH


def string(contents: bytes) -> bytes:
    """Write a string as MQTT does, after two bytes that give its length."""
    return len(contents).to_bytes(2) + contents


def read_string(data: bytes, at: int = 0) -> tuple[bytes, int]:
    """Return the string that starts at `at`, and where it ends. One that is cut short ends past the end of `data`."""
    start = at + 2
    end = start + int.from_bytes(data[at:start])
    return data[start:end], end


def publish(topic: str, payload: bytes, packet_id: int | None = None) -> bytes:
    """Build a PUBLISH packet, at QoS 1 if it has an id, and otherwise at QoS 0."""
    if packet_id is None:
        return frame(PUBLISH, string(topic.encode()), payload)
    return frame(PUBLISH | _QOS_1, string(topic.encode()), packet_id.to_bytes(2), payload)
