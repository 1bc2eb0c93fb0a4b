"""A running gateway, as the web server's event loop sees it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.exceptions import HTTPException

from tierfed_broker.admin.handle import GatewayHandle
from tierfed_broker.orders import Order
from tierfed_broker.status import Status

TIMEOUT = 5.0
"""The timeout, in seconds, for reading the gateway's status."""
T = TypeVar("T")


class AsyncGatewayHandle:
    """An async wrapper around a `GatewayHandle`.

    Readers queue for one thread, so a crowd of them cannot starve the gateway.
    """

    def __init__(self, handle: GatewayHandle) -> None:
        self.folder = handle.folder
        self._handle = handle
        self._reader = ThreadPoolExecutor(1, "http-reader")

    async def look(self, read: Callable[[Status], T]) -> T:
        """Apply `read` to the status under the gateway's lock, or answer 503 after the timeout."""
        reading = self._reader.submit(self._handle.look, read)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(reading), TIMEOUT)
        except TimeoutError:
            raise HTTPException(503, f"the gateway has not answered for {TIMEOUT:g} s") from None

    async def order(self, order: Order) -> str:
        """Carry out an order, and say what was done.

        A gateway that does not answer is not given the order, which it might carry out long afterwards.
        """
        await self.look(lambda _: None)
        return await asyncio.to_thread(self._handle.order, order)

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)
