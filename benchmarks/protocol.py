"""HeteRo-Select's published protocol: its data, its model, and 100 devices of mixed speeds and links."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

import tierfed
from datasets import DATA
from runs import BUNDLES, ROOT, files, trial
from tierfed.boards import Board
from tierfed.data import infer_schema
from tierfed_broker import Status
from tierfed_emulator.runs.exports import export_once

DEVICES = 100
STEP_SECONDS = (0.1, 0.5)
MEGABITS = (1, 5)


def run(
    out: Path,
    seed: int,
    settings: Sequence[str],
    data: str = "mnist",
    give_up: Callable[[Status], bool] = lambda _: False,
) -> Status:
    """Run the protocol. Each device is a board with its own step time, whose link is drawn afresh each round."""
    spread = np.ptp(MEGABITS) / np.sum(MEGABITS)
    fleet = ",".join(f"{{board='d{number}',rate_spread={spread}}}" for number in range(DEVICES))
    own = [*files(_folder(data, out.resolve())), f"fleet=[{fleet}]", f"seed={seed}"]
    job = tierfed.load_job(ROOT / "benchmarks/published.toml", [*own, *settings])
    card = export_once(job, infer_schema(job), BUNDLES).bundle.card
    operations = job.train.batch * card.models["main"].tiers[0].train_operations
    steps = np.random.default_rng(seed).uniform(*STEP_SECONDS, DEVICES)
    link = 1e6 / 8 * float(np.mean(MEGABITS))
    boards = {
        f"d{number}": Board(operations / step, 2**32, link, 0.0, 1.0, 0.0, 1.0)
        for number, step in enumerate(steps.tolist())
    }
    return trial(job, out, give_up, boards)


@cache
def _folder(data: str, out: Path) -> Path:
    """`validation` is MNIST with a sixth of its training set in place of its test set."""
    if data == "mnist":
        return DATA / "mnist"
    (out / data).mkdir(parents=True, exist_ok=True)
    train = dict(np.load(DATA / "mnist/train.npz"))
    unseen = np.random.default_rng(0).permutation(len(train["y"])) % 6 == 0
    for part, rows in (("train", ~unseen), ("test", unseen)):
        np.savez(out / data / f"{part}.npz", **{key: array[rows] for key, array in train.items()})
    return out / data
