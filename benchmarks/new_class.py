"""Adding a class to a finished job by a switch, on the activity data, scored on the test people.

The job first learns five activities. Then a third of the people gain the sixth, which sorts among the others.
"""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np

import tierfed
from datasets import DATA
from runs import files, heading, options, row
from tierfed.boards import BOARDS
from tierfed.data import read_data
from tierfed.scoring import Score
from tierfed_broker import Options, Status, control
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.orders import Switch
from tierfed_emulator.fleet import build_fleet
from tierfed_emulator.transports.virtual import VirtualNetwork
from tierfed_export import export

NAMES = np.array(["walking", "upstairs", "downstairs", "sitting", "standing", "lying"])
NEW = "upstairs"
ROUNDS_BEFORE = 30
ROUNDS_AFTER = 15
JOB = """
name = "activity"
model = { build = "model.py:build", input = [6, 128] }
tiers = { large = 0.5, small = 0.25 }
data = { split = "device" }
round = { devices = 7 }
"""
MODEL = """
from itertools import pairwise
from torch import nn

def build(width, *, outputs):
    channels = [6, *(int(size * width) for size in (32, 64, 128))]
    layers = []
    for inputs, units in pairwise(channels):
        layers += [nn.Conv1d(inputs, units, 5, padding=2), nn.BatchNorm1d(units), nn.ReLU(), nn.MaxPool1d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(channels[-1], outputs))
"""


def exported(folder: Path, has_new_class: bool, is_skewed: bool, rounds: int) -> tierfed.Bundle:
    """Write the data as it stands before or after the change, and export the job for it."""
    folder.mkdir(parents=True)
    for part in ("train", "test"):
        data = np.load(DATA / "har" / f"{part}.npz")
        y = NAMES[data["y"]]
        person = np.unique(data["device"], return_inverse=True)[1]
        kept = y != NEW
        if is_skewed and part == "train":  # Each person has two of the five activities.
            old = np.unique(y[kept])
            kept = (y == old[person % 5]) | (y == old[(person + 1 + person // 5 % 4) % 5])
        if has_new_class:
            kept |= (y == NEW) & ((person % 3 == 0) | (part == "test"))
        np.savez(folder / f"{part}.npz", x=data["x"][kept], y=y[kept], device=person[kept])
    (folder / "model.py").write_text(MODEL)
    (folder / "job.toml").write_text(JOB)
    settings = [*files(folder), f"model.classes={6 if has_new_class else 5}", f"rounds={rounds}"]
    bundle = export(tierfed.load_job(folder / "job.toml", settings))
    bundle.save(folder / "bundle")
    return bundle


def finish(bundle: tierfed.Bundle, data: Path, state: Path) -> Status:
    devices = build_fleet(bundle.job, read_data(data / "train.npz", bundle.card.data), BOARDS)
    with closing(Gateway(bundle, state, Options(wait_for=len(devices), test=data / "test.npz"))) as gateway:
        VirtualNetwork(gateway, devices, ()).run()
        return gateway.status


def recalls(score: Score | None, classes: tuple[str, ...]) -> str:
    """Show the accuracy on the old classes' samples, and the recall of the new class."""
    assert score and score.confusion
    confusion = np.array(score.confusion)
    is_old = np.array(classes) != NEW
    old = 100 * confusion.diagonal()[is_old].sum() / confusion[is_old].sum()
    if is_old.all():
        return f"{old:.1f}"
    return f"{old:.1f}, {100 * confusion.diagonal()[~is_old].sum() / confusion[~is_old].sum():.1f}"


if __name__ == "__main__":
    out = options(__doc__, "new_class").parse_args().out
    heading("Old classes and the new one, %", "Before", "At the switch", f"{ROUNDS_AFTER} rounds on", "From nothing")
    for title, is_skewed in (("Local steps", False), ("Two classes each, gradient rounds", True)):
        folder = out / ("skewed" if is_skewed else "even")
        shutil.rmtree(folder, ignore_errors=True)
        before = finish(exported(folder / "old", False, is_skewed, ROUNDS_BEFORE), folder / "old", folder / "state")
        bundle = exported(folder / "new", True, is_skewed, ROUNDS_AFTER)
        control(folder / "state", Switch(bundle=str(folder / "new/bundle")))
        after = finish(bundle, folder / "new", folder / "state")
        afresh = finish(bundle, folder / "new", folder / "afresh")
        row(
            title,
            recalls(before.tiers["large"].score, before.classes),
            recalls(after.tiers["large"].first_score, after.classes),
            recalls(after.tiers["large"].score, after.classes),
            recalls(afresh.tiers["large"].score, afresh.classes),
        )
