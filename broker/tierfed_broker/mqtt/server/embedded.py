"""The embedded MQTT server, on a thread of its own."""

import socket
import threading
from collections.abc import Sequence

from tierfed.link.address import Server
from tierfed.site.accounts import GATEWAY
from tierfed_broker.mqtt.listeners import local_address
from tierfed_broker.mqtt.server.auth import GatewayGate, OpenGate
from tierfed_broker.mqtt.server.limits import Limits
from tierfed_broker.mqtt.server.loop import Door, Loop


class EmbeddedServer:
    def __init__(self, doors: socket.socket | Sequence[Door], limits: Limits | None = None) -> None:
        """A bare listener lets in anyone. Closing the server closes its listeners."""
        doors = [Door(doors, OpenGate())] if isinstance(doors, socket.socket) else doors
        own = socket.create_server(("127.0.0.1", 0))
        gate = GatewayGate()
        self.server = Server(*local_address(own), username=GATEWAY, password=gate.password)
        """The gateway's way in: a port of its own, which no crowd at the others can block."""
        self._loop = Loop([*doors, Door(own, gate)], limits or Limits())
        self._thread = threading.Thread(target=self._loop.run, name="mqtt", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.stop()
        self._thread.join(timeout=5)
