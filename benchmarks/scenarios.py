"""The fleet and the tasks on which scheduling is measured. They were fixed before any policy was tuned."""

import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np
from msgspec import json

import tierfed
from datasets import DATA
from runs import ROOT, TRAINED_ONLY, UPLOADS_ONLY
from tierfed import boards
from tierfed.data import infer_schema
from tierfed.util.atomic_write import write_atomically
from tierfed_broker import Status
from tierfed_emulator import emulate
from tierfed_emulator.emulation import expected_origin
from tierfed_emulator.runs.exports import Exports, export_once

BOARDS = ("pi4", "pi-zero2", "esp32")
PANELS = {"pi4": "solar=20,battery_wh=100", "pi-zero2": "solar=5,battery_wh=20", "esp32": "solar=1"}
BATTERIES = ((1.0, True), (0.9, False), (0.6, True), (0.5, False), (1.0, True), (0.6, True), (0.3, False))
"""For the seven of each board: the starting charge, and whether it has a panel."""
SUNSHINE = [
    f"emulation.sunshine='{files('pvlib') / 'data/723170TYA.CSV'}'",
    "emulation.day=172",
    "emulation.start=10:00",
]
"""Greensboro's measured year, on the morning of 21 June."""
UNSEEN = ((2, 3), (4, 5), (1, 6))
"""For each validation fold of the activity data, the places among each seven whose people are held out."""
COMMON = [
    "train.lr=0.4",
    "train.schedule=constant",
    "train.norm_samples=64",
    "slicing.finish=0",
    "round.quorum=1",
    *TRAINED_ONLY,
]
SPEECH = (
    "model={build='tierfed_export.zoo:keywords',input=[1,4000],classes=10}",
    "data.split=dirichlet:0.5",
    "data.mean=0",
    "data.std=2000",
    "train.batch=16",
)

Pins = Mapping[str, str | None]
"""Each board that takes part, with its widest tier. The others keep their data, and are excluded."""


class TooCostly(Exception):
    pass


@dataclass(frozen=True)
class Task:
    name: str
    target: float
    folds: tuple[float, ...]
    """The target on each fold of validation data."""
    rounds: int
    trials: int
    rates: tuple[float, ...]
    settings: tuple[str, ...] = ()

    def job(self, out: Path, settings: list[str], pins: Pins, seed: int, validate: bool, keys: str = "") -> tierfed.Job:
        """To validate, the seed is also the fold. `keys` go into every entry of the fleet."""
        places = [place for place in range(7) if not (validate and self.name == "har" and place in UNSEEN[seed])]
        entries = []
        excluded = []
        for board in BOARDS:
            excluded += [f"{board}-{number}" for number in range(len(places)) if board not in pins]
            for charge, panel in (BATTERIES[place] for place in places):
                pin = f"tier='{pins[board]}'" if pins.get(board) else ""
                solar = PANELS[board] if panel else ""
                entry = f"board='{board}',link='wifi',battery={charge}", solar, pin, keys
                entries.append("{" + ",".join(filter(None, entry)) + "}")
        train, test = _data(self.name, seed if validate else None, out.resolve())
        own = [f"data.train='{train}'", f"data.test='{test}'", f"fleet=[{','.join(entries)}]"]
        own += [f"round.exclude={excluded}", f"seed={seed + 100 if validate else seed}"]
        own += [f"target={self.folds[seed] if validate else self.target}", f"rounds={self.rounds}"]
        return tierfed.load_job(
            ROOT / "examples/activity/job.toml", [*self.settings, *COMMON, *UPLOADS_ONLY, *SUNSHINE, *own, *settings]
        )


# The people of the last two folds are easier, and would pass 85% in the first round under any policy.
HAR = Task("har", target=0.85, folds=(0.85, 0.9, 0.9), rounds=40, trials=10, rates=(0.1, 0.2, 0.05))
DIGITS = Task("spoken_digits", 0.8, folds=(0.8,), rounds=100, trials=6, rates=(0.3, 0.6, 0.15), settings=SPEECH)
TASKS = {task.name: task for task in (HAR, DIGITS)}


def run(job: tierfed.Job, out: Path, give_up: Callable[[Status], bool] = lambda _: False, **options) -> Status:
    """The run, from `out` if it is there and current. It is cut short once `give_up` says so."""

    def watch(status: Status) -> None:
        if give_up(status) and not status.reached and status.phase not in ("done", "failed"):
            kept.write_text(status.to_json())
            raise TooCostly

    folder = out / expected_origin(job, BUNDLES, options.get("boards", boards.BOARDS)).name
    kept = folder.with_suffix(".json")
    status = json.decode(kept.read_bytes(), type=Status) if kept.exists() else None
    if not status or not (status.phase in ("done", "failed") or give_up(status)):
        with suppress(TooCostly):
            done = emulate(
                job, folder, bundles=BUNDLES, overwrite=True, workers=1, report=False, progress=watch, **options
            )
            kept.write_text(done.to_json())
    return json.decode(kept.read_bytes(), type=Status)


BUNDLES: Exports = {}


def bundle_of(job: tierfed.Job) -> tierfed.Bundle:
    return export_once(job, infer_schema(job), BUNDLES).bundle


@cache
def _data(name: str, fold: int | None, out: Path) -> tuple[Path, Path]:
    """For validation, people are held out of the activity data, and an eighth of the recordings of the digits."""
    train, test = (dict(np.load(DATA / name / f"{part}.npz")) for part in ("train", "test"))
    if fold is not None:
        unseen = np.random.default_rng(fold).random(len(train["y"])) < 1 / 8
        if name == "har":
            unseen = np.isin(np.unique(train["device"], return_inverse=True)[1] % 7, UNSEEN[fold])
        train, test = ({key: array[rows] for key, array in train.items()} for rows in (~unseen, unseen))
    out.mkdir(parents=True, exist_ok=True)
    paths = out / f"{name}-{fold}-train.npz", out / f"{name}-{fold}-test.npz"
    for path, arrays in zip(paths, (train, test), strict=True):
        if name == "spoken_digits":  # At 4 kHz, the narrowest tier fits an ESP32.
            arrays["x"] = arrays["x"].reshape(-1, 1, 4000, 2).mean(3, dtype=np.float32)
        np.savez(packed := io.BytesIO(), **arrays)
        write_atomically(path, packed.getvalue())
    return paths
