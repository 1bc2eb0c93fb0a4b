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
    """The child's id in its parent's fleet."""
    topics: Topics

    @classmethod
    def at(
        cls, mqtt: str | None = None, id: str | None = None, *, site: str = "", credentials: Path | str | None = None
    ) -> Self:
        """Name a parent by its URL and the child's id, or by `credentials` from the parent's `tierfed enroll`."""
        enrolled = None if credentials is None else Credentials.read(credentials, id)
        if not (enrolled or mqtt):
            raise UsageError("a child gateway needs --parent URL, or --parent-credentials")
        if enrolled:
            id = enrolled.id
        if not id:
            raise UsageError("give this gateway's name in its parent's fleet, with --id")
        server = Server.from_url(mqtt, enrolled)
        return cls(server, id, server.topics(site))
