"""Measure a table whose codes feed an Embedding, and a multi-label task with rare labels, on six emulated devices.

    python benchmarks/tasks.py codes
    python benchmarks/tasks.py labels

The first needs no data. The second reads MNIST from the folder that TIERFED_DATA names.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from tierfed.job import Job
from tierfed.scoring import Score
from tierfed_emulator import emulate

SEEDS = range(3)
MACHINES = 20
EMBEDDING = f"""
import torch
from torch import nn

class Machines(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding({MACHINES}, 4)
        self.head = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, x):
        return self.head(torch.cat([self.table(x[:, 0].long().clamp(0, {MACHINES - 1})), x[:, 1:]], 1))
"""
KEPT = np.array([1, 1, 1, 1, 1, 1, 0.3, 0.3, 0.1, 0.1])
"""The share of each digit's images that is kept, which makes the last two about 1.5% each of the samples."""


def trained(folder: Path, model: dict[str, Any], suffix: str, seed: int, **keys: Any) -> Score:
    """Train one tier for 20 rounds, and return its score on the folder's test file."""
    job = Job.model_validate(
        {
            "name": "tasks",
            "rounds": 20,
            "seed": seed,
            "model": model,
            "tiers": {"only": 1.0},
            "data": {"train": f"train{suffix}", "test": f"test{suffix}"},
            "fleet": [{"board": "server", "count": 6}],
            "folder": folder,
        }
        | keys
    )
    return emulate(job, folder / "run", overwrite=True, workers=1).tiers["only"].score


def codes(folder: Path) -> None:
    """Each machine overheats from a temperature of its own."""
    rng = np.random.default_rng(0)
    limits = rng.permutation(np.linspace(70, 130, MACHINES))
    for name, count in (("train", 3000), ("test", 1000)):
        machines = rng.integers(0, MACHINES, count)
        heat, load = rng.normal(100, 10, (2, count))
        rows = np.column_stack([machines, heat, load, heat > limits[machines]])
        np.savetxt(folder / f"{name}.csv", rows, "%g", ",", header="machine,heat,load,label", comments="")
    (folder / "model.py").write_text(EMBEDDING)
    scores = [
        trained(folder, {"build": "model.py:Machines", "input": [3], "classes": 2}, ".csv", seed) for seed in SEEDS
    ]
    print(f"Accuracy: {fmean(score.accuracy or 0 for score in scores):.1%}")


def labels(folder: Path) -> None:
    """Each digit is a label, on images of half the size."""
    rng = np.random.default_rng(0)
    for name in ("train", "test"):
        with np.load(Path(os.environ["TIERFED_DATA"], "mnist", f"{name}.npz")) as mnist:
            rows = np.flatnonzero(rng.random(len(mnist["y"])) < KEPT[mnist["y"]])[:6000]
            x = mnist["x"][rows].reshape(-1, 28, 28)[:, ::2, ::2].reshape(-1, 196) / np.float32(255)
            np.savez(folder / f"{name}.npz", x=x, y=np.eye(10)[mnist["y"][rows]])
    model = {"build": "tierfed_export.zoo:mlp", "task": "multi-label", "input": [196], "classes": 10}
    unweighted = model | {"loss": "torch.nn.functional:binary_cross_entropy_with_logits"}
    same_rate = {"train": {"lr": Job.model_validate({"name": "tasks", "model": model}).train.lr, "schedule": "cosine"}}
    for title, its_model, keys in (("Defaults", model, {}), ("No weights", unweighted, same_rate)):
        scores = [trained(folder, its_model, ".npz", seed, **keys) for seed in SEEDS]
        recall = fmean(value or 0 for score in scores for value in (score.recall or ())[-2:])
        print(f"{title}: F1 {fmean(score.f1 or 0 for score in scores):.1%}, recall of the rarest two {recall:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cases = {"codes": codes, "labels": labels}
    parser.add_argument("case", choices=cases, nargs="?", help="by default, both")
    chosen = parser.parse_args().case
    for name in [chosen] if chosen else cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](Path(folder))


if __name__ == "__main__":
    main()
