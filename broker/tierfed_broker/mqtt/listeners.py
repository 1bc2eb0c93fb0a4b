"""Opening the gateway's listening sockets."""

import ipaddress
import socket
from urllib.parse import urlsplit

from tierfed.errors import UsageError


def listen(address: str, option: str, insecure: bool) -> socket.socket:
    """Bind `HOST:PORT`, which came from `option`. Port 0 picks a free one."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or parts.port is None or parts.path:
            raise ValueError
        family, *_, place = socket.getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_STREAM)[0]
    except (ValueError, OSError):
        raise UsageError(f"{option} {address}: write it as HOST:PORT, such as 127.0.0.1:1883") from None
    if not (insecure or ipaddress.ip_address(place[0]).is_loopback):
        raise UsageError(
            f"{option} {address} would let in anyone on the network, with no credentials. Make a site first, with "
            "`tierfed broker init`, or pass --insecure on a network that you trust"
        )
    try:
        return socket.create_server(place, family=family, backlog=1024)
    except OSError as error:
        cause = (error.strerror or "").split(" (")[0]
        raise UsageError(f"cannot listen on {address} ({cause}); free it, or choose another with {option}") from error


def local_address(listener: socket.socket) -> tuple[str, int]:
    """Return the host and port at which this machine reaches a listening socket."""
    host, port = listener.getsockname()[:2]
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port
