"""The server's one thread: accepting, reading, writing and timing out.

This is a selector and not asyncio, whose TLS holds a buffer of 256 KB for every connection.
"""

import fcntl
import logging
import resource
import selectors
import socket
import ssl
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tierfed.errors import ProtocolError
from tierfed_broker.mqtt.server.auth import Gate
from tierfed_broker.mqtt.server.connection import Connection
from tierfed_broker.mqtt.server.limits import Limits
from tierfed_broker.mqtt.server.router import Exchange

SELECTABLE = 1024
"""paho's `select` fails on descriptors from here up, so clients are moved there, and leave it the low ones."""
_SWEEP_EVERY = 0.25
_ACCEPT_AT_ONCE = 64
_KEPT_FREE = 128
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Door:
    listener: socket.socket
    gate: Gate
    tls: ssl.SSLContext | None = None
    strangers: dict[Connection, None] = field(default_factory=dict)
    """Oldest first."""


class Loop:
    def __init__(self, doors: Sequence[Door], limits: Limits) -> None:
        files = _raise_file_limit(SELECTABLE + limits.clients + len(doors) * limits.strangers)
        strangers = min(limits.strangers, files // 16)
        room = files - _KEPT_FREE - len(doors) * strangers
        self._limits = replace(limits, clients=min(limits.clients, room), strangers=strangers)
        self._doors = doors
        self._exchange = Exchange(self._limits)
        self._selector = selectors.DefaultSelector()
        self._resting = set(doors)
        self._held: dict[Connection, None] = {}
        self._stop, self._stopped = socket.socketpair()
        self._selector.register(self._stopped, selectors.EVENT_READ)
        for door in doors:
            door.listener.setblocking(False)

    def stop(self) -> None:
        """From any thread."""
        self._stop.close()

    def run(self) -> None:
        exchange = self._exchange
        sweep_at = 0.0
        try:
            while True:
                ready = self._selector.select(max(0.0, sweep_at - time.monotonic()))
                for key, events in ready:
                    exchange.now = time.monotonic()
                    if isinstance(key.data, Connection):
                        self._serve(key.data, events)
                    elif key.data:
                        self._accept(key.data)
                    else:
                        return
                if (now := time.monotonic()) >= sweep_at:
                    exchange.now = now
                    sweep_at = now + _SWEEP_EVERY
                    self._sweep(now)
                self._settle()
        finally:
            for door in self._doors:
                door.listener.close()
            for client in (*exchange.seats.values(), *exchange.changed_devices, *self._strangers()):
                client.socket.close()
            self._stopped.close()
            self._selector.close()

    def _strangers(self) -> list[Connection]:
        return [client for door in self._doors for client in door.strangers]

    def _accept(self, door: Door) -> None:
        for _ in range(_ACCEPT_AT_ONCE):
            if len(door.strangers) >= self._limits.strangers and not self._make_room(door):
                return self._rest(door)
            try:
                link, address = door.listener.accept()
            except BlockingIOError:
                return
            except OSError as error:
                self._exchange.complain(f"Cannot accept a connection: {error.strerror}")
                return self._rest(door)
            try:
                link = _moved_up(link)
                link.setblocking(False)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # For clients that send no pings.
                if door.tls:
                    link = door.tls.wrap_socket(link, server_side=True, do_handshake_on_connect=False)
            except OSError:
                link.close()
                continue
            client = Connection(link, address[0], door.gate, self._exchange.now)
            door.strangers[client] = None
            self._exchange.changed_devices.add(client)

    def _make_room(self, door: Door) -> bool:
        """The address with most strangers loses its oldest. A fleet that arrives at once waits in the kernel."""
        [(address, _)] = Counter(client.address for client in door.strangers).most_common(1)
        oldest = next(client for client in door.strangers if client.address == address)
        if self._exchange.now < oldest.opened_at + self._limits.grace:
            return False
        del door.strangers[oldest]
        if not oldest.permit:
            self._exchange.end(oldest, "it had not signed in, and others were waiting")
        return True

    def _rest(self, door: Door) -> None:
        self._selector.unregister(door.listener)
        self._resting.add(door)

    def _wake(self, door: Door) -> None:
        if door in self._resting:
            self._resting.remove(door)
            self._selector.register(door.listener, selectors.EVENT_READ, door)

    def _serve(self, client: Connection, events: int) -> None:
        exchange = self._exchange
        exchange.changed_devices.add(client)
        if exchange.congested and client.permit and not client.permit.is_gateway:
            client.held = True
            self._held[client] = None
            return
        try:
            if not client.closed and client.shake_hands() and events & selectors.EVENT_READ:
                for first, body in client.receive(exchange.now):
                    exchange.handle(client, first, body)
        except ProtocolError as error:
            exchange.end(client, str(error))
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
            exchange.end(client)
        except ssl.SSLError as error:
            why = getattr(error, "verify_message", None) or (error.reason or "").lower().replace("_", " ")
            exchange.end(client, None if client.permit else f"TLS failed ({why})")
        except OSError:
            exchange.end(client)
        except Exception:
            log.exception("Hung up on %s after a fault in the MQTT server", client)
            exchange.end(client)

    def _settle(self) -> None:
        """Send what can be sent, close what has ended, and watch the rest."""
        exchange = self._exchange
        while exchange.changed_devices:
            client = exchange.changed_devices.pop()
            before = client.backlog
            try:
                client.flush(exchange.now)
            except OSError:
                exchange.end(client)
            exchange.backlog -= before - client.backlog
            for door in self._doors if client.closed or client.permit else ():
                if client in door.strangers:
                    del door.strangers[client]
                    self._wake(door)
            if client.permit and client.permit.is_gateway and (client.closed or not client.backlog):
                self._release()
            self._watch(client, 0 if client.closed else client.events)
            if client.closed:
                exchange.changed_devices.discard(client)
                exchange.backlog -= client.backlog
                client.socket.close()

    def _release(self) -> None:
        """In the order in which they were held, so that each has its turn."""
        self._exchange.congested = False
        for client in (client for client in self._held if not client.closed):
            client.held = False
            client.heard_at = self._exchange.now
            self._watch(client, client.events)
        self._held.clear()

    def _watch(self, client: Connection, events: int) -> None:
        if events != client.watched:
            if client.watched:
                self._selector.unregister(client.socket)
            if events:
                self._selector.register(client.socket, events, client)
            client.watched = events

    def _sweep(self, now: float) -> None:
        exchange = self._exchange
        limits = self._limits
        for door in self._doors:
            self._wake(door)
        for client in self._strangers():
            if not client.permit and now > client.opened_at + limits.sign_in:
                exchange.end(client, f"it did not sign in within {limits.sign_in:g} s")
        for client in list(exchange.seats.values()):
            if client.permit and not client.permit.holds():
                exchange.end(client, "its credentials were revoked")
            elif client.backlog and now > client.moved_at + limits.stall:
                exchange.end(client, f"it has read nothing for {limits.stall:g} s")
            elif client.keepalive and not client.held and now > client.heard_at + 1.5 * client.keepalive:
                exchange.end(client)


def _raise_file_limit(wanted: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
        )
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _moved_up(link: socket.socket) -> socket.socket:
    try:
        high = fcntl.fcntl(link, fcntl.F_DUPFD_CLOEXEC, SELECTABLE)
    except OSError:  # The system allows none so high.
        return link
    with link:
        return socket.socket(link.family, link.type, link.proto, high)
