"""Export's figure for a training step, against what onnxruntime takes in a process of its own."""

import subprocess
import sys

from msgspec import UNSET
from msgspec.structs import replace

from tierfed.card import MAIN
from tierfed_export import export

CNN = """
def build(w):
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3))
"""
STEP = """
import re, sys
import numpy as np
from tierfed.util.onnx_session import Session, release_memory

def resident():
    return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])

session = Session(sys.stdin.buffer.read())
inputs = {"weights": np.ones(int(sys.argv[1]), "f4"), "x": np.ones((32, 3, 48, 48), "f4")}
before = resident()
session.run(inputs | {"y": np.zeros(32, "i8"), "label_mask": np.ones(3, "f4")})
taken = resident() - before
release_memory()
print(taken, resident() - before)
"""


def test_a_steps_memory_is_just_above_what_the_runtime_takes_and_gives_back(make_job):
    bundle = export(make_job(CNN, tiers={"only": 1.0}, input=[3, 48, 48]))
    (tier,) = bundle.card.models[MAIN].tiers
    command = [sys.executable, "-c", STEP, str(tier.parameters)]
    printed = subprocess.run(command, input=bundle.graph(tier, "train"), capture_output=True, check=True).stdout
    taken, kept = map(int, printed.split())
    assert 50e6 < taken <= dict(tier.step_bytes)[32] <= 1.4 * taken
    assert kept < 20e6
    assert b"step_bytes" not in replace(tier, step_bytes=UNSET).encode()  # An earlier card keeps its digest.
