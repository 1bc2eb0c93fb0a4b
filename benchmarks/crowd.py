"""Thousands of enrolled devices in one process, each on a mutual-TLS connection of its own. None of them trains.

paho cannot hold so many, so these speak just enough MQTT themselves.
"""

import asyncio
import resource
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

from fleets import TIERFED, Process, free_port, listening, settings, wait_for
from tierfed.digests import digest
from tierfed.link.address import Server
from tierfed.link.credentials import Credentials
from tierfed.protocol import messages, upload
from tierfed.protocol.messages import Chunk, Hello, Message, Pull, Report, Result, Task
from tierfed.protocol.topics import Topics
from tierfed.protocol.transfer import serve
from tierfed.site.site import Site


@contextmanager
def secured(
    bundle: Path, out: Path, count: int, mosquitto: bool, keys: Sequence[str]
) -> Iterator[tuple[Process, Process | None, list[Server]]]:
    """A broker's process, Mosquitto's if it is used, and each device's way in."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    shutil.rmtree(out, ignore_errors=True)
    state = out / "state"
    port = free_port()
    local = "127.0.0.1"
    site = Site.init(state, hosts=[local], bind=local, port=port, password_port=free_port(), mosquitto=mosquitto)
    files = site.enroll([f"d{number}" for number in range(count)], out / "credentials")
    with ExitStack() as stack:
        server = None
        if mosquitto:
            command = ["mosquitto", "-c", site.folder / "mosquitto/mosquitto.conf"]
            server = stack.enter_context(closing(Process(out / "mosquitto.log", command)))
            wait_for(lambda: listening(port))
        command = [*TIERFED, "broker", bundle, "--state", state, "--http", f"{local}:0", *settings(*keys)]
        broker = stack.enter_context(closing(Process(out / "broker.log", [*command, "--wait-for", count])))
        wait_for((state / "endpoints.json").exists)
        yield broker, server, [Server.from_url(None, Credentials.read(file)) for file in files]


def _text(text: str) -> bytes:
    return struct.pack(">H", len(text)) + text.encode()


class Member:
    """It pulls its weights, and answers each task with an update of the size that the task asks for."""

    def __init__(self, server: Server, parameters: int) -> None:
        self.name = server.credentials.id
        self._server = server
        self._parameters = parameters
        self.run = None
        self._task = None
        self._upload = b""
        self._rng = np.random.default_rng(int(self.name[1:]))

    async def connect(self) -> None:
        server = self._server
        self._reader, self.writer = await asyncio.open_connection(server.host, server.port, ssl=server.tls_context())
        self._write(0x10, _text("MQTT") + struct.pack(">BBH", 4, 2, 0) + _text(self.name))
        assert await self._read() == (0x20, b"\0\0")
        self._write(0x82, b"\0\1" + _text(Topics().name("down", self.name, "+")) + b"\1")
        await self._read()
        self.report()

    async def listen(self) -> None:
        while True:
            first, body = await self._read()
            if first >> 4 == 3:
                end = 2 + int.from_bytes(body[:2])
                if first & 6:
                    self._write(0x40, body[end : end + 2])
                kind = body[2:end].decode().rpartition("/")[2]
                self.receive(messages.parse(messages.DOWN, kind, body[end + (2 if first & 6 else 0) :]))

    def report(self) -> None:
        battery = round(self._rng.uniform(0.5, 1), 3)
        task = self._task and self._task.id
        self.send(Report(run=self.run, task=task, busy=bool(task), can="train", samples=100, battery=battery))

    def receive(self, message: Message) -> None:
        match message:
            case Hello():
                self.run = message.run
                self.report()
            case Task() if self._task and self._task.id == message.id:
                if self._upload:
                    self.send(self.result(message, self._upload))
            case Task():
                self._task = message
                self._upload = b""
                self.send(Pull(blob=message.weights, size=messages.MAX_CHUNK))
            case Chunk() if self._task and message.offset + len(message.data) == self._task.size:
                self._upload = self.update(self._task)
                self.send(self.result(self._task, self._upload))
            case Pull():
                for chunk in serve(self._upload, message, messages.MAX_CHUNK):
                    self.send(chunk)
            case messages.Verdict() if self._task and self._task.id == message.task:
                self._task = None

    def update(self, task: Task) -> bytes:
        change = self._rng.normal(0, 1e-3, self._parameters).astype(np.float32)
        return upload.pack({upload.UPDATE: task.coding.encode(change)})

    @staticmethod
    def result(task: Task, blob: bytes) -> Result:
        return Result(task=task.id, upload=digest(blob), size=len(blob), samples=100, steps=1, loss=1.0)

    def send(self, message: Message) -> None:
        self.publish(message.KIND, message.encode())

    def publish(self, kind: str, payload: bytes) -> None:
        self._write(0x32, _text(Topics().name("up", self.name, kind)) + b"\0\1" + payload)

    def _write(self, first: int, body: bytes) -> None:
        header = bytearray([first])
        length = len(body)
        while length > 127:
            header.append(length & 127 | 128)
            length >>= 7
        self.writer.write(bytes(header) + bytes([length]) + body)

    async def _read(self) -> tuple[int, bytes]:
        (first,) = await self._reader.readexactly(1)
        length = 0
        shift = 0
        while (digit := (await self._reader.readexactly(1))[0]) > 127:
            length = length | (digit & 127) << shift
            shift = shift + 7
        return first, await self._reader.readexactly(length | digit << shift)
