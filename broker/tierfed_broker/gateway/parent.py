"""How a child gateway signs in to its parent: as a device does."""

from pathlib import Path
from typing import NamedTuple, Self

from tierfed.errors import UsageError
from tierfed.link.address import Server
from tierfed.link.credentials import Credentials
from tierfed.protocol.topics import Topics


class Parent(NamedTuple):
    """Where a child gateway signs in. Make one with `at`."""

    server: Server
    id: str
    """The child's, in its parent's fleet."""
    topics: Topics

    @classmethod
    def at(
        cls, mqtt: str | None = None, id: str | None = None, *, site: str = "", credentials: Path | str | None = None
    ) -> Self:
        """`credentials` come from the parent's `tierfed enroll`, and supply the rest."""
        own = None if credentials is None else Credentials.read(credentials, id)
        if not (own or mqtt):
            raise UsageError("a child gateway needs --parent URL, or --parent-credentials")
        if not (id := own.id if own else id):
            raise UsageError("give this gateway's name in its parent's fleet, with --id")
        server = Server.from_url(mqtt, own)
        return cls(server, id, server.topics(site))
