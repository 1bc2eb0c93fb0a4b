"""A bare MQTT client on a blocking socket, for what paho will not send and for more clients than it can hold."""

import socket
import struct
from contextlib import suppress


def text(value):
    value = value.encode() if isinstance(value, str) else value
    return struct.pack(">H", len(value)) + value


def header(first, length):
    digits = bytearray([first])
    while length > 127:
        digits.append(length & 127 | 128)
        length >>= 7
    return bytes(digits + bytes([length]))


def packet(first, body=b""):
    return header(first, len(body)) + body


class Wire:
    def __init__(self, server, accepted=None):
        self.server = server
        self.socket = accepted or socket.create_connection((server.host, server.port))
        self.socket.settimeout(20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if server.tls and not accepted:
            self.socket = server.tls_context().wrap_socket(self.socket, server_hostname=server.host)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def connect(self, name, will=None, keepalive=0, clean=True):
        """The server's code, which is 0 if it lets the client in."""
        user = self.server.username
        password = self.server.password
        flags = 2 * clean | 0x0C * bool(will) | 0x80 * bool(user) | 0x40 * bool(password)
        fields = [name, *([will, "{}"] if will else []), *filter(None, (user, password))]
        self.send(0x10, text("MQTT") + struct.pack(">BBH", 4, flags, keepalive) + b"".join(map(text, fields)))
        return self.read()[1][1]

    def subscribe(self, wanted):
        self.send(0x82, b"\0\1" + text(wanted) + b"\1")
        return self.read()[1][2]

    def publish(self, topic, payload=b"", retain=False):
        """At QoS 0. `heard` then proves that the server has dealt with it."""
        self.send(0x30 | retain, text(topic) + payload)

    def send(self, first, body=b""):
        self.socket.sendall(packet(first, body))

    def read(self):
        first = self._exactly(1)[0]
        length = 0
        shift = 0
        while (digit := self._exactly(1)[0]) > 127:
            length = length | (digit & 127) << shift
            shift = shift + 7
        return first, self._exactly(length | digit << shift)

    def message(self):
        return self._open(*self.read())

    def heard(self):
        """The topics and payloads that come before the answer to a ping."""
        self.send(0xC0)
        return [self._open(*received) for received in iter(self.read, (0xD0, b""))]

    def is_closed(self):
        """Waits for that, passing over whatever comes first."""
        with suppress(ConnectionError):
            while self.socket.recv(1 << 16):
                pass
        return True

    def _open(self, first, body):
        assert first >> 4 == 3, (first, body)
        end = 2 + int.from_bytes(body[:2])
        if first & 6:
            self.send(0x40, body[end : end + 2])
        return body[2:end].decode(), body[end + (2 if first & 6 else 0) :]

    def _exactly(self, count):
        found = b""
        while len(found) < count:
            if not (more := self.socket.recv(count - len(found))):
                raise ConnectionResetError("the server hung up")
            found += more
        return found
