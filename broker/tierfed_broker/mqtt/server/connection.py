"""One client's socket, which never blocks, and the bytes on their way in and out."""

import socket
import ssl
from collections import deque
from collections.abc import Iterator
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any

from tierfed.errors import ProtocolError
from tierfed.site.accounts import MAX_PACKET
from tierfed_broker.mqtt.server import packets
from tierfed_broker.mqtt.server.auth import Gate, Permit

MAX_CONNECT = 4096
KEEPING = 64
"""What a queued packet takes, beyond its own bytes."""
_READ = 1 << 17
_WAIT = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Connection:
    def __init__(self, link: socket.socket, address: str, gate: Gate, now: float) -> None:
        self.socket = link
        self.address = address
        self.gate = gate
        self.permit: Permit | None = None
        self.will: packets.Message | None = None
        self.keepalive = 0
        self.filters: set[str] = set()
        self.unreleased: set[bytes] = set()
        """Packets that came at QoS 2, and may come again."""
        self.opened_at = self.heard_at = self.moved_at = now
        self.backlog = self.watched = 0
        self.closed = self.held = False
        self._shaking = EVENT_READ if isinstance(link, ssl.SSLSocket) else 0
        self._in = bytearray()
        self._out: deque[bytes] = deque()
        self._sending = memoryview(b"")
        self._number = 0

    def __str__(self) -> str:
        return f"{self.permit.name} at {self.address}" if self.permit else self.address

    @property
    def events(self) -> int:
        return self._shaking or EVENT_READ * (not self.held) | EVENT_WRITE * bool(self.backlog)

    @property
    def certificate(self) -> dict[str, Any] | None:
        return self.socket.getpeercert() if isinstance(self.socket, ssl.SSLSocket) else None

    def shake_hands(self) -> bool:
        """True once TLS, if there is any, is ready."""
        if self._shaking and isinstance(self.socket, ssl.SSLSocket):
            try:
                self.socket.do_handshake()
                self._shaking = 0
            except _WAIT as error:
                self._shaking = EVENT_WRITE if isinstance(error, ssl.SSLWantWriteError) else EVENT_READ
        return not self._shaking

    def receive(self, now: float) -> Iterator[tuple[int, bytes]]:
        """The first byte and the body of each packet that one read completes. That takes in a whole TLS record."""
        try:
            data = self.socket.recv(_READ)
        except _WAIT:
            return
        if not data:
            raise ConnectionResetError
        self.heard_at = now
        waiting = self._in
        at = 0
        waiting += data
        while at < len(waiting) and not self.closed:
            if not self.permit and waiting[at] != packets.CONNECT:
                raise ProtocolError("it speaks TLS on a plain port" if waiting[at] == 0x16 else "it is not MQTT")
            place = packets.bounds(waiting, at, MAX_PACKET if self.permit else MAX_CONNECT)
            if not place or place[1] > len(waiting):
                break
            yield waiting[at], bytes(waiting[place[0] : place[1]])
            at = place[1]
        del waiting[:at]

    def next_number(self) -> int:
        self._number = self._number % 65535 + 1
        return self._number

    def queue(self, packet: bytes, now: float) -> None:
        if not self.backlog:
            self.moved_at = now
        self._out.append(packet)
        self.backlog += len(packet) + KEEPING

    def flush(self, now: float) -> None:
        """Small packets go out together. TLS must be offered the same bytes again until it has taken them."""
        while self._sending or self._out:
            if not self._sending:
                batch = []
                size = 0
                while self._out and size < 1 << 14:
                    batch.append(self._out.popleft())
                    size += len(batch[-1])
                self._sending = memoryview(b"".join(batch))
                self.backlog -= KEEPING * len(batch)
            try:
                sent = self.socket.send(self._sending)
            except _WAIT:
                return
            self._sending = self._sending[sent:] or memoryview(b"")
            self.backlog = self.backlog - sent
            self.moved_at = now
