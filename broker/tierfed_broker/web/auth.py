"""Who may use the API: whoever has the token, and on a loopback listener this machine's own users.

The token travels in a header and never in a cookie, so a browser does not lend it to another site.
"""

import ipaddress
import logging
import re
import secrets
from pathlib import Path
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tierfed.errors import UsageError
from tierfed.util.atomic_write import write_atomically

TOKEN = "http-token"
PROXIED = "http-proxied"
"""While this file is in the state folder, everyone needs the token."""
_FORWARDING = ("forwarded", "via", "x-forwarded-", "x-real-ip")
log = logging.getLogger(__name__)


class Access:
    """Decides whether a request may use the API."""

    def __init__(self, folder: Path, loopback: bool) -> None:
        self.file = folder / TOKEN
        self.loopback = loopback
        self._proxied = folder / PROXIED
        self._token = _read_or_make_token(self.file)

    def check(self, request: Request) -> None:
        """Raise `HTTPException` unless the request may go on."""
        headers = request.headers
        if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise HTTPException(403, "another site's page cannot use this API")
        trusts_local_users = self.loopback and not self._proxied.exists()
        is_forwarded = any(name.startswith(_FORWARDING) for name in headers)
        may_be_local = trusts_local_users and not is_forwarded
        if may_be_local and _is_direct(request):
            if "origin" in headers and _host_of(headers["origin"]) != headers["host"]:
                raise HTTPException(403, "another site's page cannot use this API")
            return
        self._check_token(headers.get("authorization", ""))
        if may_be_local:
            # The request came through a proxy that does not say so, by which a stranger could pass for a local user.
            # Only the token's holder can set this off.
            write_atomically(self._proxied, b"")
            log.warning("A proxy sends no X-Forwarded-For, so all need the token until you delete %s", self._proxied)

    def _check_token(self, authorization: str) -> None:
        scheme, _, given = authorization.partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), self._token):
            problem = "that is not the token" if given else "this needs `Authorization: Bearer TOKEN`"
            where = f"it is in the file {TOKEN} in the broker's state folder"
            raise HTTPException(401, f"{problem}; {where}", {"WWW-Authenticate": "Bearer"})


def _is_direct(request: Request) -> bool:
    """Say whether a request came straight from this machine, through neither DNS rebinding nor a proxy.

    A rebound name shows in `Host`. A proxy that rewrites it may speak HTTP/1.0, or carry a page's own address.
    """
    headers = request.headers
    host = headers.get("host", "")
    own_page = headers.get("sec-fetch-site") == "same-origin" and "referer" in headers
    rewritten = own_page and _host_of(headers["referer"]) != host
    return request.scope["http_version"] != "1.0" and _is_loopback(host) and not rewritten


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return "@" not in host and (name == "localhost" or ipaddress.ip_address(name).is_loopback)
    except ValueError:
        return False


def _host_of(url: str) -> str:
    """Return a URL's host and port, as a `Host` header would have them."""
    return url.partition("://")[2].partition("/")[0]


def _read_or_make_token(file: Path) -> bytes:
    try:
        if not file.exists():
            write_atomically(file, f"{secrets.token_urlsafe(32)}\n".encode(), private=True)
        token = file.read_bytes().strip()
    except OSError as error:
        raise UsageError(f"cannot keep the dashboard's token in {file}: {error.strerror}") from error
    if not re.fullmatch(rb"[!-~]{20,256}", token):
        raise UsageError(f"{file} must hold 20 to 256 ASCII characters with no spaces; delete it to get a new token")
    return token
