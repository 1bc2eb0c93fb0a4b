"""The `tierfed bridge` command."""

import logging
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tierfed.cli import Command, run_as_service, whole_number
from tierfed.util.lazy import needs_extra

log = logging.getLogger(__name__)


def bridge(parser: ArgumentParser) -> Command:
    """Carry a microcontroller's serial port to an MQTT server."""
    add = parser.add_argument
    url = os.environ.get("TIERFED_MQTT")
    add("port", metavar="PORT", help="a device such as /dev/ttyUSB0 or COM3, or a pyserial URL")
    add("--mqtt", default=url, metavar="URL", help="the MQTT server; by default $TIERFED_MQTT, or this machine's")
    add("--baud", type=whole_number(300, 12_000_000), default=115_200, metavar="N", help="by default 115200")
    add("--ca", type=Path, metavar="FILE", help="the authority that signed an mqtts server's certificate, as PEM")
    add("--credentials", type=Path, metavar="FILE", help="the board's, from `tierfed enroll`; it has the URL too")
    return _bridge


def _bridge(given: Namespace) -> None:
    with needs_extra("flash"):
        import serial  # noqa: F401

        from tierfed.link.client import Server
        from tierfed.link.credentials import Credentials
        from tierfed_flash.bridge.bridge import Bridge
        from tierfed_flash.bridge.lines import SerialLine

    server = Server.from_url(given.mqtt, Credentials.read(given.credentials) if given.credentials else None)
    carrier = Bridge(server, ca=given.ca)
    run_as_service("tierfed_flash", carrier.stop)
    if server.username and not server.credentials:
        log.warning("The URL's user name and password are not used: a board signs in with those in its settings")

    def open_line() -> SerialLine:
        line = SerialLine(given.port, given.baud)
        log.info("Carrying %s to %s", given.port, server)
        return line

    carrier.run(open_line)
