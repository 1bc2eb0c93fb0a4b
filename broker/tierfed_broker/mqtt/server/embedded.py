"""Starting and stopping the embedded MQTT broker."""

import socket
import threading
from collections.abc import Sequence

from tierfed.link.address import Server
from tierfed.site.accounts import GATEWAY
from tierfed_broker.mqtt.listeners import local_address
from tierfed_broker.mqtt.server.auth import GatewayAuthenticator, OpenAuthenticator
from tierfed_broker.mqtt.server.limits import Limits
from tierfed_broker.mqtt.server.loop import Listener, Loop


class EmbeddedServer:
    """The embedded MQTT broker, running on a thread of its own."""

    def __init__(self, listeners: socket.socket | Sequence[Listener], limits: Limits | None = None) -> None:
        """Start serving. A bare socket lets in anyone. Closing the server closes its listeners."""
        if isinstance(listeners, socket.socket):
            listeners = [Listener(listeners, OpenAuthenticator())]
        own = socket.create_server(("127.0.0.1", 0))
        authenticator = GatewayAuthenticator()
        self.server = Server(*local_address(own), username=GATEWAY, password=authenticator.password)
        """The gateway's way in: a port of its own, which no crowd at the others can block."""
        self._loop = Loop([*listeners, Listener(own, authenticator)], limits or Limits())
        self._thread = threading.Thread(target=self._loop.run, name="mqtt", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.stop()
        self._thread.join(timeout=5)
