"""Quoting what another program said."""

import re
from collections.abc import Iterable

from tierfed.util.names import printable

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")


def last_lines(output: str, passwords: Iterable[str | None] = (), most: int = 6) -> str:
    """Quote the last lines of a program's output, without these passwords or the credentials in any URL."""
    for password in filter(None, passwords):
        output = output.replace(password, "***")
    lines = [printable(line).rstrip()[:300] for line in _CREDENTIALS.sub("", output).splitlines() if line.strip()]
    return "\n".join(lines[-most:])
