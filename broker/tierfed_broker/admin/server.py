"""Giving orders to a state folder: through its broker if that runs, and directly if not."""

import secrets
import threading
from contextlib import closing, suppress
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer

import msgspec

from tierfed.errors import RunError, TierfedError, UsageError
from tierfed.util.atomic_write import write_atomically
from tierfed.util.sqlite import is_claimed
from tierfed_broker.admin import client
from tierfed_broker.admin.handle import GatewayHandle
from tierfed_broker.coordinator.options import Options
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.gateway.operations import obey
from tierfed_broker.orders import Order
from tierfed_broker.state.database import read_state
from tierfed_broker.status import Status

LONGEST_REQUEST = 65536


def control(state: Path | str, order: Order) -> str:
    """Carry out the order, and say what was done."""
    state = Path(state)
    if (said := client.ask(state, msgspec.json.encode(order))) is not None:
        return said
    parent = read_state(state, model=False).status.parent
    if is_claimed(state):
        raise RunError(f"what runs on {state} does not answer; give orders as the broker's user, once it has started")
    options = Options(parent=parent.server if parent else None, orders_only=True)
    with closing(Gateway(None, state, options)) as gateway:
        return obey(gateway, order)


class ControlPort:
    """The broker's end of the hotline."""

    def __init__(self, desk: GatewayHandle) -> None:
        secret = secrets.token_hex(16).encode()

        class Handler(StreamRequestHandler):
            timeout = 10

            def handle(self) -> None:
                with suppress(OSError):
                    given, _, request = self.rfile.readline(LONGEST_REQUEST).partition(b" ")
                    if secrets.compare_digest(given, secret):
                        self.wfile.write(_answer(desk, request.strip()))

        self._file = desk.folder / client.FILE
        self._server = ThreadingTCPServer(("127.0.0.1", 0), Handler)
        write_atomically(self._file, b"%d %s\n" % (self._server.server_address[1], secret), private=True)
        threading.Thread(target=self._server.serve_forever, args=(0.1,), name="control", daemon=True).start()

    def close(self) -> None:
        self._file.unlink(missing_ok=True)
        self._server.shutdown()
        self._server.server_close()


def _answer(desk: GatewayHandle, request: bytes) -> bytes:
    try:
        said = desk.order(msgspec.json.decode(request, type=Order)) if request else desk.look(Status.to_json)
    except (UsageError, msgspec.DecodeError) as error:
        return client.REFUSED + str(error).encode()
    except (TierfedError, OSError) as error:
        return client.FAILED + str(error).encode()
    return client.DONE + said.encode()
