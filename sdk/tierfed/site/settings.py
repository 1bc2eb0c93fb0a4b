"""Checking the settings that a user gives a site."""

import ipaddress
import re
import socket
from contextlib import ExitStack
from typing import Any

from msgspec.structs import replace

from tierfed.errors import UsageError
from tierfed.protocol.topics import Topics
from tierfed.site.accounts import Settings

_HOST = re.compile(r"(?=.{1,253}\Z)[a-z0-9_][a-z0-9_-]{0,62}(\.[a-z0-9_][a-z0-9_-]{0,62})*")
_PORTS = ("port", "password_port", "plain_port")


def changed(old: Settings | None, changes: dict[str, Any]) -> Settings:
    """Return the settings with these changes, checked.

    New hosts go before the old, which devices may still use. A port of 0 picks a free one.
    """
    hosts = [*map(_host, changes.get("hosts", ())), *(old.hosts if old else ())]
    if not hosts:
        raise UsageError("give the name or address by which devices reach this gateway, such as --host gateway.local")
    settings = replace(old or Settings(hosts=()), **changes | {"hosts": tuple(dict.fromkeys(hosts))})
    Topics(settings.site)
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(settings.bind).version == 6 else socket.AF_INET
    except ValueError:
        raise UsageError(f"--bind {settings.bind} is not an address, such as 0.0.0.0 or 192.168.1.2") from None
    with ExitStack() as held:
        for name in (name for name in _PORTS if getattr(settings, name) == 0):
            free = held.enter_context(socket.create_server((settings.bind, 0), family=family))
            settings = replace(settings, **{name: free.getsockname()[1]})
    ports = list(settings.ports.values())
    if len(set(ports)) < len(ports) or not all(0 < port < 1 << 16 for port in ports):
        raise UsageError(f"the ports are {' and '.join(map(str, ports))}; each needs its own number, up to 65,535")
    return settings


def _host(name: str) -> str:
    """Return a host's name or address in its usual spelling, or refuse it."""
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        if _HOST.fullmatch(name.lower()):
            return name.lower()
    else:
        if not address.is_unspecified and "%" not in name:
            return str(address)
    raise UsageError(f"--host {name!r} is not a name or address by which devices can reach this gateway")
