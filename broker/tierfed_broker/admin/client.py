"""How commands reach a running broker: a loopback port, and a secret that only the state folder's owner can read.

A request is the secret and one line of JSON, and the answer is one byte of outcome and then text.
"""

import socket
from pathlib import Path

import msgspec

from tierfed.errors import RunError, UsageError
from tierfed.util.sqlite import is_claimed
from tierfed_broker.state.database import read_state
from tierfed_broker.state.snapshot import running_status, stopped_status
from tierfed_broker.status import Status

FILE = "control"
TIMEOUT = 120.0
DONE = b"0"
REFUSED = b"2"
FAILED = b"1"


def ask(folder: Path, request: bytes) -> str | None:
    """Return the answer to a request, or None if no broker listens there. An empty request asks for the status."""
    try:
        port, secret = (folder / FILE).read_bytes().split()
        if not is_claimed(folder):
            return None
        with socket.create_connection(("127.0.0.1", int(port)), TIMEOUT) as line, line.makefile("rb") as answers:
            line.sendall(b"%s %s\n" % (secret, request))
            outcome = answers.read(1)
            answer = answers.read().decode()
    except (OSError, ValueError):
        return None
    if outcome in (REFUSED, FAILED):
        raise (UsageError if outcome == REFUSED else RunError)(answer)
    return answer if outcome == DONE else None


def read_status(folder: Path | str) -> Status:
    """Return the status of a broker's state folder or an emulator's run, whether or not that is still running."""
    folder = Path(folder)
    if live := ask(folder, b""):
        return msgspec.json.decode(live, type=Status)
    record = read_state(folder, model=False).record
    return running_status(record) if is_claimed(folder) else stopped_status(record)
