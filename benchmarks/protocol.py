"""HeteRo-Select's published protocol: its data, its models, and 100 devices of mixed speeds and links."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import scenarios
import tierfed
from datasets import DATA, cifar10
from runs import ROOT, files
from tierfed.boards import Board
from tierfed.data import infer_schema, read_data
from tierfed_broker import Status
from tierfed_emulator.splits import split

DEVICES = 100
STEP_SECONDS = (0.1, 0.5)
MEGABITS = (1, 5)
ALEXNET = (
    "model={build='tierfed_export.zoo:alexnet',input=[3,32,32],classes=10}",
    "data.mean=[125.307,122.961,113.8575]",
    "data.std=[51.5865,50.847,51.255]",
    "data.crop=4",
    "data.flip=true",
)


@dataclass(frozen=True)
class Setup:
    job: tierfed.Job
    bundle: tierfed.Bundle
    boards: dict[str, Board]

    def run(self, out: Path, **options) -> Status:
        return scenarios.run(self.job, out, boards=self.boards, **options)


Ranking = Callable[[tierfed.Job, Sequence], Sequence[float]]
"""From the job and each device's data to numbers, of which the highest gets the slowest link."""


def setup(
    out: Path, seed: int, settings: Sequence[str], data: str = "mnist", slowest: Ranking | None = None, links: float = 1
) -> Setup:
    """Each device is a board of its own, with a fixed step time. Its link is drawn afresh each round, unless ranked.

    `links` multiplies every link's rate.
    """
    spread = 0 if slowest else np.ptp(MEGABITS) / np.sum(MEGABITS)
    fleet = ",".join(f"{{board='d{number}',rate_spread={spread}}}" for number in range(DEVICES))
    own = [*files(_folder(data, out.resolve())), f"fleet=[{fleet}]", f"seed={seed}"]
    job = tierfed.load_job(ROOT / "benchmarks/published.toml", [*own, *settings])
    bundle = scenarios.bundle_of(job)
    operations = job.train.batch * bundle.card.models["main"].tiers[0].train_operations
    steps = np.random.default_rng(seed).uniform(*STEP_SECONDS, DEVICES)
    megabits = np.full(DEVICES, np.mean(MEGABITS))
    if slowest:
        shares = split(read_data(job.data.train, infer_schema(job)), job.data.split, DEVICES, seed)
        megabits[np.argsort(slowest(job, shares))] = np.linspace(*reversed(MEGABITS), DEVICES)
    boards = {
        f"d{number}": Board(operations / step, 2**32, 1e6 / 8 * links * link, 0.0, 1.0, 0.0, 1.0)
        for number, (step, link) in enumerate(zip(steps.tolist(), megabits.tolist(), strict=True))
    }
    return Setup(job, bundle, boards)


@cache
def _folder(data: str, out: Path) -> Path:
    """`validation` is MNIST with a sixth of its training set in place of its test set."""
    if data == "cifar10":
        return cifar10(out / "cifar10")
    if data == "mnist":
        return DATA / "mnist"
    (out / data).mkdir(parents=True, exist_ok=True)
    train = dict(np.load(DATA / "mnist/train.npz"))
    unseen = np.random.default_rng(0).permutation(len(train["y"])) % 6 == 0
    for part, rows in (("train", ~unseen), ("test", unseen)):
        np.savez(out / data / f"{part}.npz", **{key: array[rows] for key, array in train.items()})
    return out / data
