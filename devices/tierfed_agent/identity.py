"""Who a device is, and where its server is, from its options."""

from pathlib import Path

from tierfed.errors import UsageError
from tierfed.link.address import Server
from tierfed.link.credentials import Credentials
from tierfed.util.names import check_id


def identify(mqtt: str | None, id: str | None, credentials: Path | str | None) -> tuple[str, Server]:
    """Return the device's id and its MQTT broker, from its options or its credentials file."""
    enrolled = None if credentials is None else Credentials.read(credentials, id)
    if enrolled:
        id = enrolled.id
    if id is None:
        raise UsageError("name the device with --id, or give its --credentials")
    try:
        check_id(id)
    except ValueError as error:
        raise UsageError(f"the device id {id!r} cannot be part of a topic; {error}") from error
    return id, Server.from_url(mqtt, enrolled)
