"""What positions cost against their entropy, and what decoding and merging cost against a plain sum."""

import time
from collections.abc import Callable
from math import lgamma, log
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

import tierfed
from datasets import DATA
from runs import ROOT, files, heading, row
from tierfed.card import Model, Tensor, Tier
from tierfed.compression import bitstream, codec, topk
from tierfed.submodels.extraction import Submodel
from tierfed_broker.aggregation import Update
from tierfed_broker.aggregation.heterofl import PartitionedAverage
from tierfed_broker.state.database import read_state
from tierfed_emulator import emulate

WEIGHTS = 1_000_000
UPDATES = 100
DENSITY = 0.01
BITS = 4
TURNS = 9


def excess(chosen: np.ndarray) -> float:
    """In percent, over the bits that tell one set of that size from all others."""
    length = len(chosen)
    count = int(chosen.sum())
    entropy = (lgamma(length + 1) - lgamma(count + 1) - lgamma(length - count + 1)) / log(2)
    return 100 * (8 * len(bitstream.position_set(chosen)) / entropy - 1)


def trained_change() -> np.ndarray:
    """What one person's round does to the activity model's widest tier, where large entries cluster."""
    settings = ["rounds=1", "tiers={large=1.0}", "fleet=[{board='server',count=21}]", "round={devices=1}"]
    settings += ["compress={density=1.0,bits=32}", *files(DATA / "har")]
    with TemporaryDirectory() as out:
        emulate(tierfed.load_job(ROOT / "examples/activity/job.toml", settings), out, report=False)
        return read_state(Path(out)).weights - tierfed.Bundle.load(Path(out, "bundle")).weights["main"]


def positions() -> None:
    densities = (0.001, 0.01, 0.02, 0.05, 0.1, 0.2, 0.38, 0.5, 0.9)
    rng = np.random.default_rng(0)
    heading("Over the entropy, %", *(f"{100 * density:g}%" for density in densities))
    for name, vector in {"Scattered evenly": rng.normal(size=WEIGHTS), "A trained update": trained_change()}.items():
        sets = (topk.top(np.abs(vector), topk.kept(len(vector), density)) for density in densities)
        row(name, *(f"{excess(chosen):.1f}" for chosen in sets))


def speed() -> None:
    costs = dict.fromkeys(("train_operations", "infer_operations", "activation_bytes", "activations"), 1)
    tier = Tier(name="all", width=1, groups={}, parameters=WEIGHTS, norm_channels=0, graphs={}, **costs)
    model = Model(groups={}, tensors=(Tensor(name="w", shape=(WEIGHTS,), axes=(None,)),), layers=(), tiers=(tier,))
    rng = np.random.default_rng(0)
    weights = rng.standard_normal(WEIGHTS, np.float32)
    samples = rng.integers(100, 500, UPDATES).tolist()
    blobs = [codec.encode(rng.standard_normal(WEIGHTS, np.float32), DENSITY, BITS) for _ in range(UPDATES)]
    dense = [codec.decode(blob, WEIGHTS).dense() + np.float32(0) for blob in blobs]

    def ours() -> np.ndarray:
        average = PartitionedAverage(model, weights)
        for blob, weight in zip(blobs, samples, strict=True):
            average.add(Update("d", Submodel(tier.name), codec.decode(blob, WEIGHTS), weight, None))
        return average.merge()

    def weighted() -> np.ndarray:
        total, term = np.zeros((2, WEIGHTS), np.float32)
        for update, weight in zip(dense, samples, strict=True):
            total += np.multiply(update, weight, out=term)
        return weights + total / sum(samples)

    def plain() -> np.ndarray:
        total = np.zeros(WEIGHTS, np.float32)
        for update in dense:
            total += update
        return weights + total / UPDATES

    np.testing.assert_allclose(ours(), weighted(), atol=1e-6)
    ways = {"Decode and merge": ours, "Dense sum, with the same weights": weighted, "Dense sum, unweighted": plain}
    turns = [{name: _seconds(way) for name, way in ways.items()} for _ in range(TURNS)]
    heading("100 updates of a million weights", "ms", "Ours, as a share of it")
    for name in ways:
        share = median(turn["Decode and merge"] / turn[name] for turn in turns)
        row(name, f"{1e3 * median(turn[name] for turn in turns):.0f}", f"{share:.2f}")


def _seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


if __name__ == "__main__":
    speed()
    positions()
