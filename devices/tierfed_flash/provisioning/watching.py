"""Seeing a device join, by reading the reports that it sends to the gateway.

A report names the gateway's run only once the device has been greeted and has fetched the job's card.
"""

import secrets
import threading
import time
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import NamedTuple

from tierfed.errors import ProtocolError, UsageError
from tierfed.link.client import Disconnected, Link, Server
from tierfed.link.credentials import Credentials
from tierfed.protocol.events import Connected, Packet
from tierfed.protocol.messages import Report
from tierfed.protocol.topics import Topics
from tierfed.site.site import Site
from tierfed_flash.order import Order

CONNECT_TIMEOUT = 15
"""The seconds that the MQTT broker has to take a connection."""
MOST_WATCHES = 200
"""paho fails on file descriptors from 1,024 up, and each connection takes three."""


class _Heard(NamedTuple):
    """A device's last report."""

    report: Report
    started_at: float
    """When the device last reported with no run, as a client does that has just started."""


class Watch:
    """A connection that reads the reports of one device, or of all those of a site."""

    def __init__(self, server: Server, site: str, ca: Path | None, device: str = "+") -> None:
        self.server = server
        self._changed = threading.Condition()
        self._first: Connected | Disconnected | None = None
        self._heard: dict[str, _Heard] = {}
        topics = Topics(site)
        reports = topics.name("up", device, Report.KIND)
        self._link = Link(
            server, topics, self._take, name=f"_flash-{secrets.token_hex(4)}", subscription=reports, ca=ca
        )

    def open(self) -> None:
        self._link.open()
        with self._changed:
            first = self._changed.wait_for(lambda: self._first, CONNECT_TIMEOUT)
        if not isinstance(first, Connected):
            self.close()
            raise self._link.refused(first.refusal if first else None)

    def wait_for(self, device: str, started: float | None, until: float) -> Report | None:
        """Return the device's last report, once it has joined or the time is up.

        With `started`, only a client that has started since then counts. The one that is being replaced may still
        be reporting, even from another board.
        """

        def newest() -> Report | None:
            heard = self._heard.get(device)
            return heard.report if heard and (started is None or heard.started_at > started) else None

        def has_joined() -> bool:
            report = newest()
            return bool(report and report.run)

        with self._changed:
            self._changed.wait_for(has_joined, until - time.monotonic())
            return newest()

    def close(self) -> None:
        self._link.close()

    def _take(self, event: Connected | Disconnected | Packet) -> None:
        with self._changed, suppress(ProtocolError):
            if isinstance(event, Packet):
                report = Report.decode(event.payload)
                last = self._heard.get(event.device)
                started_at = last.started_at if last else -inf
                if report.run is None:
                    started_at = time.monotonic()
                self._heard[event.device] = _Heard(report, started_at)
            else:
                self._first = self._first or event
            self._changed.notify_all()


class Watches:
    """The open watches. Devices that can be watched through the same account share one."""

    def __init__(self, url: str | None, credentials: Path | None) -> None:
        """Take the URL and the credentials to watch with.

        With neither, each device is watched through its own MQTT broker and account.
        """
        self._url = url
        self._credentials = Credentials.read(credentials) if credentials else None
        if url:
            Server.from_url(url)
        self._lock = threading.Lock()
        self._open: dict[tuple[Server, str, Path | None, str], Watch] = {}

    def open(self, order: Order, state: Path | None = None) -> Watch:
        """Open a watch that sees this device, or reuse one. `state` is the gateway's folder, if this machine has it."""
        server, device = self._choose_account(order, state)
        key = (server, order.site, order.ca, device)
        with self._lock:
            if key not in self._open:
                if len(self._open) >= MOST_WATCHES:
                    raise UsageError(f"to watch over {MOST_WATCHES} devices, give one account with --watch-credentials")
                watch = Watch(*key)
                try:
                    watch.open()
                except UsageError as error:
                    raise UsageError(
                        f"{error}. If this machine reaches it in another way, pass --watch URL; if not at all, --wait 0"
                    ) from error
                self._open[key] = watch
            return self._open[key]

    def _choose_account(self, order: Order, state: Path | None) -> tuple[Server, str]:
        """Choose the MQTT broker and account to watch with, and whose reports it may read: an id, or `+` for all."""
        if self._credentials:
            return Server.from_url(self._url, self._credentials), "+"
        named = Server.from_url(self._url) if self._url else None
        own = order.server.credentials
        if not own or (named and named.username):
            return named or order.server, "+"
        if state:
            gateway = Site(state).gateway()
            return Server.from_url(self._url or str(gateway), gateway.credentials).spare(), "+"
        return Server.from_url(self._url or str(order.server), own).spare(), order.id

    def close(self) -> None:
        for watch in self._open.values():
            watch.close()
