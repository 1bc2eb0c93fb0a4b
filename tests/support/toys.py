"""A small project with a model and data of the test's choice."""

import numpy as np

import tierfed
from support.projects import Project
from tierfed.card import MAIN
from tierfed.data import read_data
from tierfed_export import export

MODELS = """
from torch import nn

def dense(width, *, outputs, hidden=32):
    size = int(hidden * width)
    return nn.Sequential(nn.Flatten(), nn.Linear(32, size), nn.Tanh(), nn.Linear(size, int(16 * width)), nn.Tanh(),
                         nn.Linear(int(16 * width), outputs))

def conv(width, *, outputs, dropout=0.0):
    size = int(256 * width)
    return nn.Sequential(nn.Conv1d(2, int(8 * width), 3), nn.BatchNorm1d(int(8 * width)), nn.ReLU(), nn.MaxPool1d(2),
                         nn.Dropout(dropout), nn.Flatten(), nn.Linear(int(8 * width) * 7, size), nn.BatchNorm1d(size),
                         nn.ReLU(), nn.Linear(size, int(16 * width)), nn.ReLU(), nn.Linear(int(16 * width), outputs))
"""
JOB = """
name = "toy"
rounds = 3
model = { build = "model.py:dense", input = [2, 16], classes = 4 }
tiers = { large = 1.0, small = 0.5 }
data = { train = "train.npz", test = "test.npz" }
train = { lr = 0.1, batch = 16 }
"""


def samples(count, seed):
    rng = np.random.default_rng(seed)
    centres = np.random.default_rng(0).normal(size=(4, 2, 16))
    y = rng.integers(4, size=count)
    return (centres[y] + 1.5 * rng.normal(size=(count, 2, 16))).astype(np.float32), y


class Toy(Project):
    def __init__(self, folder, *settings):
        folder.mkdir(exist_ok=True)
        (folder / "model.py").write_text(MODELS)
        (folder / "job.toml").write_text(JOB)
        for name, count, seed in (("train", 720, 1), ("test", 300, 2)):
            x, y = samples(count, seed)
            np.savez(folder / f"{name}.npz", x=x, y=y)
            np.savez(folder / f"{name}-odd.npz", x=x, y=y % 2)
        self.folder = folder
        self.job_file = folder / "job.toml"
        self.exported = export(tierfed.load_job(self.job_file, settings))
        self.exported.save(folder / "bundle")
        self.model = self.exported.card.models[MAIN]
        self.schema = self.exported.card.data
        self.train, self.test = (read_data(folder / f"{name}.npz", self.schema) for name in ("train", "test"))
