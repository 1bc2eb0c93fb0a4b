"""The C client with a dense layer for a model, and a test in the place of its gateway."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from support.probe import recording
from tierfed.boards import BOARDS
from tierfed.compression import codec
from tierfed.data import Dataset
from tierfed.digests import describe
from tierfed.protocol import messages, upload
from tierfed.protocol.events import Packet
from tierfed.protocol.messages import Hello, Offer, Pull, Task
from tierfed.protocol.transfer import serve
from tierfed.schema import Schema
from tierfed.submodels import layer_table
from tierfed_agent.hardware.interface import Readings
from tierfed_emulator.clients.hosted import HostedClient
from tierfed_flash.bridge.peer import Peer, published


class Dense:
    """A model of one layer with no bias. The further keys are its schema's."""

    def __init__(self, shape, outputs, **keys):
        self.schema = Schema(input=shape, outputs=outputs, **{"task": "classification", **keys})
        values = int(np.prod(shape))
        self.weights = np.random.default_rng(0).standard_normal((outputs, values)).astype(np.float32) / values**0.5
        stage = layer_table.Stage(
            layer_table.Dims(values), layer_table.Dims(outputs), layer_table.Dims(outputs), {"weight": 0}
        )
        size = self.weights.size
        tier = SimpleNamespace(parameters=size, all_parameters=size, train_operations=3, infer_operations=1, cut=0)
        self.table = layer_table.encode(layer_table.Layers([stage]), tier, self.schema)

    def scaled(self, x):
        by_channel = (-1, *[1] * (x.ndim - 2))
        mean = np.reshape(self.schema.mean, by_channel)
        return (x.astype(np.float64) - mean) / np.reshape(self.schema.std, by_channel)

    def outputs(self, x):
        return np.nan_to_num(self.scaled(x)).reshape(len(x), -1) @ self.weights.T


class ScriptedBoard:
    def __init__(self, x, y, arena=200_000, storage=None):
        self.client = HostedClient("mcu-0", None, replace(BOARDS["esp32"], memory=arena), Dataset(x, y), storage)
        self.script = recording(self.client)
        self.pulled = []
        self.readings = Readings
        self._peer = Peer()
        self._blobs = {}
        self._tasks = 0
        self._listen()
        self.greet("run")

    def _listen(self):
        packets = []
        while True:
            self._peer.unread, written = self.client.run(self._peer.unread, 0, self.readings())
            packets += self._peer.hear(written)
            if not (written or self.client.world.operations):
                return [messages.parse(messages.UP, packet.kind, packet.payload) for packet in packets]

    def send(self, message):
        """Return what the client says to a message, while its pulls are served."""
        self._peer.unread += published(Packet.of("mcu-0", message))
        said = self._listen()
        for pull in [answer for answer in said if isinstance(answer, Pull)]:
            self.pulled.append(pull.blob)
            for chunk in serve(self._blobs.get(pull.blob, b""), pull, messages.MAX_CHUNK):
                said += self.send(chunk)
        return said

    def greet(self, run):
        return self.send(Hello(run=run, card="0" * 16, size=1, chunk=messages.MAX_CHUNK, every=30))

    def stock(self, contents):
        blob = describe(contents)
        self._blobs[blob.digest] = contents
        return blob

    def task(self, model, kind, **fields):
        self._tasks += 1
        layers = self.stock(model.table)
        weights = self.stock(codec.encode(model.weights.ravel()))
        blobs = {"table": layers.digest, "table_size": layers.size, "weights": weights.digest, "size": weights.size}
        fields = {"id": f"1.{self._tasks}", "batch": 8, "epochs": 1, "samples": 1000, "seed": 1, **blobs, **fields}
        return Task(kind=kind, model="main", version=0, tier="whole", seconds=60, reserve=0, **fields)

    def work(self, model, kind, **fields):
        """Return a task's result, and its upload's sections."""
        said = self.send(self.task(model, kind, **fields))
        assert not only(said, "decline")
        (result,) = only(said, "result")
        chunks = only(self.send(Pull(blob=result.upload, size=messages.MAX_CHUNK, count=16)), "chunk")
        blob = b"".join(chunk.data for chunk in chunks)
        assert describe(blob).digest == result.upload
        self.send(messages.Verdict(task=result.task, used=True))
        return result, upload.unpack(blob)

    def offer(self, model, threshold=None):
        blob = self.stock(layer_table.model_blob(model.table, 1, None, model.weights.ravel(), threshold)[:])
        return self.send(Offer(catalog=blob.digest, size=blob.size))


def only(said, kind):
    return [message for message in said if kind == message.KIND]
