"""Writes a bundle, a gateway's state and a device's in today's formats: `python tests/formats/make.py tests/formats/N`.

Run it once when a format's version rises. The folders that are here never change.
"""

import json
import runpy
import shutil
import sqlite3
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

import tierfed
from tierfed.util.onnx_session import Session
from tierfed_agent import Device, SampleStore
from tierfed_agent.storage.database import AgentStore
from tierfed_agent.tasks.train import sgd
from tierfed_broker import Broker, Options
from tierfed_broker.state.database import read_state
from tierfed_export import export

MODEL = """from torch import nn


def build():
    hidden = [nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(32, 3))
"""
"""It has just enough weights for the gateway to store them in pieces, and the agent its residual in a file."""
JOB = """
name = "stored"
rounds = 2
forever = true
model = { build = "model.py:build", input = [4], classes = 3, checkpoint = "trained.pt", freeze = "0" }
data = { distil = "samples.npz" }
tiers = { large = 1.0, small = 0.5 }
round = { devices = 2, quorum = 2 }
server = { optimizer = "fedavgm" }
compress = { density = 0.2, min_values = 1 }
"""


def trained(module, x):
    """A state dict that has learnt, so that the bundle has an order of units and a narrow tier's own weights."""
    optimizer = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(x), x[:, :3].argmax(1)).backward()
        optimizer.step()
    return module.state_dict()


def has_pending(folder):
    with closing(sqlite3.connect(folder / "agent.db")) as database:
        return bool(database.execute("SELECT 1 FROM state WHERE name = 'result'").fetchone())


def make(out, scratch):
    """The run stops in round 6, where one device has sent its update and the other has not."""
    (scratch / "model.py").write_text(MODEL)
    (scratch / "job.toml").write_text(JOB)
    x = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
    np.savez(scratch / "samples.npz", x=x, y=x[:, :3].argmax(1))
    torch.save(trained(runpy.run_path(scratch / "model.py")["build"](), torch.tensor(x)), scratch / "trained.pt")
    export(tierfed.load_job(scratch / "job.toml")).save(out / "bundle")
    for folder in (out / "device", scratch / "device"):
        for row in x:
            SampleStore(folder).record(row, row[:3].argmax())
    stalled = threading.Event()
    ending = threading.Event()

    def stall(context):
        if context.task.version == 5:
            stalled.set()
            ending.wait()
        return sgd(context)

    with Broker(out / "bundle", out / "state", listen="127.0.0.1:0", options=Options(wait_for=2)) as broker:
        url = broker.endpoints["mqtt"]
        parts = (
            broker,
            Device(url, "a", out / "device"),
            Device(url, "b", scratch / "device", tier="small", trainer=stall),
        )
        threads = [threading.Thread(target=part.run) for part in parts]
        for thread in threads:
            thread.start()
        stalled.wait()
        time.sleep(2)
        assert has_pending(out / "device")
        for part, thread in zip(parts, threads, strict=True):
            part.stop()
            thread.join(2)
        ending.set()
    for path in (*out.rglob("lock"), *out.rglob("*-journal"), out / "state/endpoints.json"):
        path.unlink()
    for path in list(out.rglob("__pycache__")):
        shutil.rmtree(path)
    with closing(AgentStore(shutil.copytree(out / "device", scratch / "copy"))) as store:
        device = store.load()
    expected = {
        "arrays": {name: float(abs(array).sum()) for name, array in read_state(out / "state").arrays().items()},
        "residual": float(abs(device.residual.values).sum()),
        "pending": device.pending.result.task,
        "logits": Session((out / "state/models/large.onnx").read_bytes()).run({"x": x[:1]})[0].tolist(),
    }
    (out / "expected.json").write_text(json.dumps(expected | {"x": x[:1].tolist()}, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make(Path(sys.argv[1]).resolve(), Path(folder))
