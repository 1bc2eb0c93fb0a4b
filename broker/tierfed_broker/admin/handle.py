"""A running gateway, as other threads see it."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import TypeVar

from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.gateway.operations import obey
from tierfed_broker.orders import Order
from tierfed_broker.status import Status

T = TypeVar("T")


class GatewayHandle:
    def __init__(self, gateway: Gateway, wake: Callable[[], None]) -> None:
        self._gateway = gateway
        self._wake = wake

    @property
    def folder(self) -> Path:
        return self._gateway.folder

    def look(self, read: Callable[[Status], T]) -> T:
        """The gateway waits meanwhile, so `read` must be quick, and must keep no part of the status."""
        with self._gateway.lock:
            return read(self._gateway.live_status())

    def status(self) -> Status:
        return self.look(deepcopy)

    def order(self, order: Order) -> str:
        """Carry it out durably, and say what was done. One that cannot be carried out raises `UsageError`."""
        with self._gateway.lock:
            said = obey(self._gateway, order)
        self._wake()
        return said
