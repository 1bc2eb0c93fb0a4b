"""The three jobs, with the settings that `flower.py --tune` chose for each side."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import field_problems
from field_problems import Arrays, Parts
from runs import ROOT
from search import Choice
from tierfed import Job, load_job

HERE = Path(__file__).parent
SHARED_KEYS = ("batch", "momentum", "weight_decay", "clip")
"""The keys under `[train]` whose defaults Flower's clients take over."""


def by_person(train: Arrays, devices: int) -> np.ndarray:
    return np.unique(train["device"], return_inverse=True)[1] % devices


def at_random(train: Arrays, devices: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(train["y"])) % devices


def two_classes_each(train: Arrays, devices: int) -> np.ndarray:
    """There are as many devices as classes, and each class is divided between two neighbours."""
    return (train["y"] + at_random(train, 2)) % devices


@dataclass(frozen=True)
class Scenario:
    """A model, its data and a fleet in which every device takes part in every round."""

    title: str
    model: Path
    parts: Callable[[bool], Parts]
    deal: Callable[[Arrays, int], np.ndarray]
    """Gives each training sample's device."""
    devices: int
    rounds: int
    trial_rounds: int
    """The rounds of a trial in tuning. Each is a whole one: a rate that suits a few steps may not suit a thousand."""
    rates: tuple[float, ...]
    """The learning rates that tuning tries."""
    flower: Choice
    tierfed: Choice
    """Keys under `[train]`."""
    keys: tuple[str, ...] = ()
    is_skewed: bool = False
    against: tuple[str, ...] = ("start_client",)
    """The ways in which Flower runs it. SuperNodes take minutes to start their processes for a job of many rounds."""

    def job(self, folder: Path, seed: int, *keys: str) -> Job:
        return load_job(folder / "job.toml", [*self.settings(seed), *keys])

    def settings(self, seed: int) -> list[str]:
        """Return what tierfed's job sets beyond job.toml."""
        fleet = [f"round.devices={self.devices}", f"round.quorum={self.devices}"]
        chosen = [f"train.{key}={value}" for key, value in self.tierfed.items()]
        return [f"seed={seed}", f"rounds={self.rounds}", *fleet, *self.keys, *chosen]

    def plan(self, seed: int) -> dict:
        """Return the same job for Flower."""
        job = self.job(HERE, seed)
        shared = {key: getattr(job.train, key) for key in SHARED_KEYS}
        (mean,) = job.data.mean or [0.0]
        (std,) = job.data.std or [1.0]
        scaling = {"mean": mean, "std": std}
        return {"seed": seed, "rounds": self.rounds, "devices": self.devices} | shared | scaling | self.flower

    def lay_out(self, folder: Path, seed: int, validate: bool = False) -> None:
        """Fill an emptied folder with the job for each side, the model, each device's data and the data to score on."""
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(HERE / "app", folder / "app", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copyfile(HERE / "job.toml", folder / "job.toml")
        for place in (folder, folder / "app"):
            shutil.copyfile(self.model, place / "model.py")
        (folder / "plan.json").write_text(json.dumps(self.plan(seed)))
        train, test = self.parts(validate)
        owners = self.deal(train, self.devices)
        np.savez(folder / "test.npz", x=test["x"], y=test["y"])
        for number in range(self.devices):
            np.savez(folder / f"device-{number}.npz", x=train["x"][owners == number], y=train["y"][owners == number])


SCENARIOS = {
    "small": Scenario(
        "A small model",
        ROOT / "examples/activity/model.py",
        field_problems.activity,
        by_person,
        devices=4,
        rounds=20,
        trial_rounds=5,
        rates=(0.05, 0.2, 0.8),
        flower={"strategy": "FedAvg", "lr": 0.8},
        tierfed={"lr": 0.2},
    ),
    "large": Scenario(
        "A million weights",
        HERE / "digits_model.py",
        field_problems.mnist,
        at_random,
        devices=2,
        rounds=4,
        trial_rounds=1,
        rates=(0.0125, 0.05, 0.2),
        flower={"strategy": "FedAvg", "lr": 0.05},
        tierfed={"lr": 0.05},
        keys=("model.input=[1,28,28]", "model.classes=10", "data.mean=33.3", "data.std=78.6"),
        against=("start_client", "SuperNode"),
    ),
    "skewed": Scenario(
        "A skewed fleet",
        ROOT / "examples/bearings/model.py",
        field_problems.bearings,
        two_classes_each,
        devices=9,
        rounds=50,
        trial_rounds=25,
        rates=(0.05, 0.0125, 0.2),
        flower={"strategy": "FedAdam", "eta": 0.03, "tau": 0.001, "lr": 0.05, "norm": "group"},
        tierfed={},
        keys=("model.input=[1,1024]", "model.classes=9"),
        is_skewed=True,
    ),
}
