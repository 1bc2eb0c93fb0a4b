"""MQTT 3.1.1's packets. What breaks its rules raises `ProtocolError`."""

from enum import IntEnum
from typing import NamedTuple

from tierfed.errors import ProtocolError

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
DENIED = 0x80
MAX_TOPIC = 256
MAX_LEVELS = 40


class Answer(IntEnum):
    WELCOME = 0
    OTHER_VERSION = 1
    UNAVAILABLE = 3
    BAD_PASSWORD = 4
    NOT_AUTHORIZED = 5


class Message(NamedTuple):
    topic: str
    payload: bytes
    qos: int


class Connect(NamedTuple):
    client: str
    keepalive: int
    will: Message | None
    user: str | None
    password: bytes | None


def frame(first: int, *parts: bytes) -> bytes:
    header = bytearray([first])
    length = sum(map(len, parts))
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    header.append(length)
    return b"".join((header, *parts))


def bounds(data: bytearray, at: int, largest: int) -> tuple[int, int] | None:
    """Where the body of the packet at `at` starts and ends, or None until its header has come."""
    length = 0
    for place, digit in enumerate(data[at + 1 : at + 5]):
        length |= (digit & 127) << 7 * place
        if digit < 128:
            if 2 + place + length > largest:
                raise ProtocolError(f"it announced a packet of {length:,} bytes, and the limit is {largest:,}")
            return at + 2 + place, at + 2 + place + length
        if place == 3:
            raise ProtocolError("it sent a length of more than four bytes")
    return None


class Fields:
    def __init__(self, body: bytes) -> None:
        self._body = body
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._body)

    def take(self, count: int) -> bytes:
        self._at += count
        if self._at > len(self._body):
            raise ProtocolError("it sent a packet that ends too soon")
        return self._body[self._at - count : self._at]

    def rest(self) -> bytes:
        return self.take(len(self._body) - self._at)

    def binary(self) -> bytes:
        return self.take(int.from_bytes(self.take(2)))

    def text(self) -> str:
        raw = self.binary()
        try:
            if len(raw) <= MAX_TOPIC and 0 not in raw:
                return raw.decode()
        except UnicodeDecodeError:
            pass
        raise ProtocolError(f"it sent a name that is not text of up to {MAX_TOPIC} bytes")

    def topic(self) -> str:
        if not (name := self.text()) or "+" in name or "#" in name:
            raise ProtocolError("it sent a topic that is empty or has a wildcard")
        return name

    def filter(self) -> str:
        levels = (name := self.text()).split("/")
        stray = any(len(level) > 1 and ("+" in level or "#" in level) for level in levels)
        if not name or stray or "#" in levels[:-1] or len(levels) > MAX_LEVELS:
            raise ProtocolError("it sent a malformed topic filter")
        return name


def read_connect(body: bytes) -> Connect | None:
    """None if it is for another version of MQTT."""
    fields = Fields(body)
    if (fields.binary(), fields.take(1)) != (b"MQTT", b"\4"):
        return None
    flags = fields.take(1)[0]
    keepalive = int.from_bytes(fields.take(2))
    client = fields.text()
    will = Message(fields.topic(), fields.binary(), flags >> 3 & 3) if flags & 4 else None
    user = fields.text() if flags & 0x80 else None
    password = fields.binary() if flags & 0x40 else None
    if fields or flags & 1 or (will.qos == 3 if will else flags & 0x38):
        raise ProtocolError("it sent a malformed CONNECT")
    return Connect(client, keepalive, will, user, password)


def read_publish(first: int, body: bytes) -> tuple[Message, bytes]:
    """The message, and its packet's id."""
    if (qos := first >> 1 & 3) == 3:
        raise ProtocolError("it published at QoS 3")
    fields = Fields(body)
    topic = fields.topic()
    number = fields.take(2 if qos else 0)
    return Message(topic, fields.rest(), qos), number


def publish(message: Message, number: int | None) -> bytes:
    """At QoS 1 if it has a number."""
    topic = message.topic.encode()
    numbered = b"" if number is None else number.to_bytes(2)
    return frame(PUBLISH | len(numbered), len(topic).to_bytes(2), topic, numbered, message.payload)
