"""The address of an MQTT broker, and how a client signs in to it."""

import ssl
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

from tierfed.errors import UsageError
from tierfed.link.credentials import Credentials
from tierfed.protocol.topics import Topics

DEFAULT_URL = "mqtt://127.0.0.1:1883"


@dataclass(frozen=True)
class Server:
    """The address of an MQTT broker, with the password or credentials by which a client signs in."""

    host: str
    port: int
    tls: bool = False
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    credentials: Credentials | None = None

    @classmethod
    def from_url(cls, url: str | None, credentials: Credentials | None = None) -> Self:
        """Read an `mqtt://` or `mqtts://` URL. Credentials supply whatever the URL leaves out, or all of it."""
        if credentials is None:
            return cls._parse(DEFAULT_URL if url is None else url)
        own = cls._parse(credentials.mqtt)
        server = cls._parse(url, own) if url else own
        if server.username:
            raise UsageError(f"the URL has a user name, and so have the credentials of {credentials.id}; drop one")
        if server.tls != own.tls:
            raise UsageError(f"the credentials of {credentials.id} are for {own}, not for {server}; mind the `s`")
        user = credentials.user if credentials.password else None
        return replace(server, username=user, password=credentials.password, credentials=credentials)

    @classmethod
    def _parse(cls, url: str, usual: "Server | None" = None) -> Self:
        """Read a URL. A scheme or a port that it leaves out is that of `usual`, or else MQTT's default."""
        if "://" not in url:
            scheme = "mqtts" if usual and usual.tls else "mqtt"
            url = f"{scheme}://{url}"
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("mqtt", "mqtts") or not parts.hostname or parts.path.strip("/"):
                raise ValueError
            tls = parts.scheme == "mqtts"
            username, password = (unquote(part) if part else None for part in (parts.username, parts.password))
            port = parts.port
            if not port and usual:
                port = usual.port
            if not port:
                port = 8883 if tls else 1883
            return cls(parts.hostname, port, tls, username, password)
        except ValueError:
            raise UsageError("write the MQTT URL as mqtt://HOST:PORT or mqtts://USER:PASSWORD@HOST:PORT") from None

    def __str__(self) -> str:
        """Return the URL without its credentials."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'mqtts' if self.tls else 'mqtt'}://{host}:{self.port}"

    def spare(self) -> Self:
        """Return the sign-in for a second connection, which leaves the agent's alone."""
        return self.from_url(str(self), self.credentials.spare()) if self.credentials else self

    def topics(self, site: str | None = None) -> Topics:
        """Return the topics under the site's prefix, which credentials know."""
        if not self.credentials:
            return Topics(site or "")
        own = self.credentials.site
        if site and site != own:
            raise UsageError(f"the credentials of {self.credentials.id} are for the site {own!r}; leave out {site!r}")
        return Topics(self.credentials.site)

    def tls_context(self, ca: Path | None = None) -> ssl.SSLContext:
        """Return a TLS context that trusts the credentials' authority alone, or else those in `ca`, or else the
        system's.
        """
        if self.credentials:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.verify_flags |= ssl.VERIFY_X509_STRICT
            self.credentials.add_to(context)
            return context
        try:
            return ssl.create_default_context(cafile=ca)
        except ssl.SSLError:
            raise UsageError(f"{ca} holds no certificate in PEM form") from None
        except OSError as error:
            raise UsageError(f"cannot read {ca}: {error.strerror}") from error
