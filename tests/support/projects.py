from dataclasses import replace

import numpy as np

import tierfed
from tierfed.card import MAIN
from tierfed.data import read_data
from tierfed.job.loader import override
from tierfed_export import export


class Project:
    def __init__(self, folder, *settings):
        self.folder = folder
        self.job_file = tierfed.init(folder)
        self.exported = export(tierfed.load_job(self.job_file, settings))
        self.exported.save(folder / "bundle")
        self.model = self.exported.card.models[MAIN]
        self.schema = self.exported.card.data
        self.train = read_data(folder / "train.npz", self.schema)
        self.test = read_data(folder / "test.npz", self.schema)

    def bundle(self, *settings):
        return replace(self.exported, job=override(self.exported.job, settings))

    def shard(self, folder, index, samples=100):
        """A data file for one device."""
        rows = slice(index * samples, (index + 1) * samples)
        np.savez(folder / f"data-{index}.npz", x=self.train.x[rows], y=self.train.y[rows])
        return folder / f"data-{index}.npz"


def fleet(*entries):
    """A `--set` for the whole fleet, from the insides of its inline tables."""
    return "fleet=[" + ",".join(f"{{{entry}}}" for entry in entries) + "]"


TRAINED_ONLY = ("train.refit=false", "train.gradient_rounds=false")
"""For tests of local steps: the first task trains, and the finished model is the one that was trained."""
