"""A device whose firmware image runs in QEMU, and reaches the MQTT broker through its UART."""

import time
from threading import Event

from tierfed.link.client import Link, Server
from tierfed.protocol.events import Packet
from tierfed.protocol.messages import Done
from tierfed.protocol.topics import Topics
from tierfed.schema import Schema
from tierfed_emulator.clients.agent import EmulatedDevice
from tierfed_flash import building, samples, settings
from tierfed_flash.chips import CHIPS
from tierfed_flash.order import Order
from tierfed_flash.qemu import Board

_CHECK_EVERY = 0.5


class Firmware:
    """An emulated device that runs the real firmware image in QEMU."""

    def __init__(self, device: EmulatedDevice, schema: Schema) -> None:
        """Build the image. Its arena is the board's memory, and its samples lie in its flash."""
        self._device = device
        self._chip = device.entry.board
        self._samples = samples.encode(schema, device.data, CHIPS[self._chip])
        self._image = building.image_beside_samples(self._chip, len(self._samples), device.hardware.board.memory)
        self._ended = Event()

    def stop(self) -> None:
        self._ended.set()

    def run(self, server: Server, topics: Topics, until_done: bool) -> None:
        """Run the board until it is stopped or, with `until_done`, until the gateway says that the job has ended."""
        device = self._device
        began = time.monotonic()
        record = settings.encode(Order(device.id, server, topics.site, device.entry.tier))
        done = topics.name("down", device.id, Done.KIND)
        watch = Link(server.spare(), topics, self._hear, name=f"{device.id}/watch", subscription=done)
        if until_done:
            watch.open()
        try:
            with Board(self._chip, self._image, server, settings=record, samples=self._samples) as board:
                while not self._ended.wait(_CHECK_EVERY):
                    board.check()
        finally:
            device.hardware.advance(time.monotonic() - began)
            if until_done:
                watch.close()

    def _hear(self, event: object) -> None:
        if isinstance(event, Packet):
            self.stop()
