"""One client's socket, which never blocks, and the bytes on their way in and out."""

import socket
import ssl
from collections import deque
from collections.abc import Iterator
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any

from tierfed.errors import ProtocolError
from tierfed.protocol import mqtt
from tierfed.site.accounts import MAX_PACKET
from tierfed_broker.mqtt.server import packets
from tierfed_broker.mqtt.server.auth import Authenticator, Grant

MAX_CONNECT = 4096
"""The largest packet, in bytes, that a client may send before it has authenticated."""
QUEUE_OVERHEAD = 64
"""The bytes of memory that a queued packet takes, beyond its own."""
_READ_SIZE = 1 << 17
_BATCH_SIZE = 1 << 14
_TLS_HANDSHAKE = 0x16
"""The first byte that a TLS client sends."""
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Connection:
    """One client's connection: its socket, its MQTT session, and its buffers."""

    def __init__(self, link: socket.socket, address: str, authenticator: Authenticator, now: float) -> None:
        self.socket = link
        self.address = address
        self.authenticator = authenticator
        self.grant: Grant | None = None
        self.will: packets.Message | None = None
        self.keepalive = 0
        self.filters: set[str] = set()
        self.unreleased: set[bytes] = set()
        """The ids of packets that came at QoS 2, and may come again."""
        self.opened_at = now
        self.heard_at = now
        self.moved_at = now
        """When the client last took some of its backlog, or when that backlog began."""
        self.backlog = 0
        """The bytes that wait to be sent, with their overhead."""
        self.watched = 0
        """The events for which the selector now watches the socket."""
        self.closed = False
        self.held = False
        """Whether reading is paused until the gateway has caught up."""
        self._handshake_events = EVENT_READ if isinstance(link, ssl.SSLSocket) else 0
        """The event for which the TLS handshake waits, or 0 if there is none under way."""
        self._in = bytearray()
        self._out: deque[bytes] = deque()
        self._sending = memoryview(b"")
        self._packet_id = 0

    def __str__(self) -> str:
        return f"{self.grant.name} at {self.address}" if self.grant else self.address

    @property
    def events(self) -> int:
        """The selector events for which the connection waits."""
        if self._handshake_events:
            return self._handshake_events
        events = 0 if self.held else EVENT_READ
        if self.backlog:
            events |= EVENT_WRITE
        return events

    @property
    def certificate(self) -> dict[str, Any] | None:
        return self.socket.getpeercert() if isinstance(self.socket, ssl.SSLSocket) else None

    def shake_hands(self) -> bool:
        """Go on with the TLS handshake, if there is one, and say whether the connection is ready for MQTT."""
        if self._handshake_events and isinstance(self.socket, ssl.SSLSocket):
            try:
                self.socket.do_handshake()
                self._handshake_events = 0
            except _WOULD_BLOCK as error:
                self._handshake_events = EVENT_WRITE if isinstance(error, ssl.SSLWantWriteError) else EVENT_READ
        return not self._handshake_events

    def receive(self, now: float) -> Iterator[tuple[int, bytes]]:
        """Read once, and yield the first byte and the body of each packet that this completes.

        One read takes in a whole TLS record.
        """
        try:
            data = self.socket.recv(_READ_SIZE)
        except _WOULD_BLOCK:
            return
        if not data:
            raise ConnectionResetError
        self.heard_at = now
        waiting = self._in
        at = 0
        waiting += data
        while at < len(waiting) and not self.closed:
            if not self.grant and waiting[at] != mqtt.CONNECT:
                is_tls = waiting[at] == _TLS_HANDSHAKE
                raise ProtocolError("it speaks TLS on a plain port" if is_tls else "it is not MQTT")
            header = packets.checked_header(waiting, at, MAX_PACKET if self.grant else MAX_CONNECT)
            if not header or header.end > len(waiting):
                break
            yield waiting[at], bytes(waiting[header.body_start : header.end])
            at = header.end
        del waiting[:at]

    def next_packet_id(self) -> int:
        self._packet_id = self._packet_id % 65535 + 1
        return self._packet_id

    def queue(self, packet: bytes, now: float) -> None:
        if not self.backlog:
            self.moved_at = now
        self._out.append(packet)
        self.backlog += len(packet) + QUEUE_OVERHEAD

    def flush(self, now: float) -> None:
        """Send as much of the backlog as the socket takes.

        Small packets go out together. TLS must be offered the same bytes again until it has taken them.
        """
        while self._sending or self._out:
            if not self._sending:
                batch = []
                size = 0
                while self._out and size < _BATCH_SIZE:
                    batch.append(self._out.popleft())
                    size += len(batch[-1])
                self._sending = memoryview(b"".join(batch))
                self.backlog -= QUEUE_OVERHEAD * len(batch)
            try:
                sent = self.socket.send(self._sending)
            except _WOULD_BLOCK:
                return
            self._sending = self._sending[sent:] or memoryview(b"")
            self.backlog -= sent
            self.moved_at = now
