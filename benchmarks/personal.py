"""Personal models on activity recognition, where each of 21 people has four windows of each activity to train on.

Windows overlap by half. So each person's recording of an activity is cut in order: training first, and then blocks
for test and validation in turn, with one window dropped at each cut. Every method gets six trials
on the validation windows of seed 0.
"""

import json
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np

from datasets import DATA
from runs import heading, options, row, spread
from tierfed.bundle import Bundle
from tierfed.digests import digest
from tierfed.job import Job
from tierfed.job.loader import override
from tierfed_agent import Predictor
from tierfed_emulator import emulate
from tierfed_emulator.runs.exports import bundle_digest
from tierfed_emulator.runs.inputs import export_inputs
from tierfed_export import export

TRAIN = 4
BLOCK = 6
PEOPLE = 7
BOARDS = {"main": "pi5", "second": "pi4", "third": "server"}
EVERY = range(6)
SCENARIOS = {
    "Data": ("all", [({}, EVERY)] * 3),
    "Models": ("head", [({}, EVERY), ({"channels": (8, 16, 32)}, EVERY), ({"channels": (32,), "kernel": 9}, EVERY)]),
    "Tasks": ("extractor", [({}, EVERY), ({}, range(3)), ({}, range(3, 6))]),
}
"""What is shared, and each group's model and activities."""
RATES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4)
TWO_RATES = (0.05, 0.2)
COUPLINGS = {"FedSAK": (0.01, (0.1, 0.3, 1)), "FedSAK, equal axes": (1, (0.005, 0.02, 0.07))}


def trials(method: str, share: str) -> list[list[str]] | None:
    plain = [[f"train.lr={lr}"] for lr in RATES]
    if method in COUPLINGS:
        inner, sizes = COUPLINGS[method]
        own = [f"personal={{share='{share}',merge='fedsak',inner={inner},coupling={size}}}" for size in sizes]
    elif method == "FedGH":
        if share == "extractor":
            return None
        own = [f"personal={{merge='fedgh',head_lr={lr}}}" for lr in (0.01, 0.05, 0.3)]
    else:
        layers = {"Local": "none", "Averaged layers": "extractor" if share == "all" else share}.get(method)
        return [[*settings, f"personal={{share='{layers}'}}"] for settings in plain] if layers else plain
    return [[f"train.lr={lr}", setting] for lr, setting in product(TWO_RATES, own)]


@cache
def windows(activities: range) -> list[dict[str, tuple[np.ndarray, np.ndarray]]]:
    """For each person, each side's samples."""
    with np.load(DATA / "har/train.npz") as file:
        x = file["x"].astype(np.float32)
        y = file["y"]
        owners = file["device"]
    people = []
    for person in np.unique(owners):
        runs = [np.flatnonzero((owners == person) & (y == label)) for label in activities]
        parts = {"train": [rows[:TRAIN] for rows in runs], "validate": [], "test": []}
        for rows in runs:
            for turn, start in enumerate(range(TRAIN + 1, len(rows), BLOCK + 1)):
                parts["validate" if turn % 3 == 1 else "test"].append(rows[start : start + BLOCK])
        sides = {side: np.concatenate(blocks) for side, blocks in parts.items()}
        halves = [
            {half.tobytes() for sample in x[rows] for half in np.split(sample, 2, axis=1)} for rows in sides.values()
        ]
        assert sum(map(len, halves)) == len(set().union(*halves)), "two sides share a part of a window"
        people.append({side: (x[rows], y[rows] - activities[0]) for side, rows in sides.items()})
    return people


def job_of(scenario: str, seed: int, out: Path) -> Job:
    share, kinds = SCENARIOS[scenario]
    groups = {}
    for place, (name, (args, activities)) in enumerate(zip(BOARDS, kinds, strict=True)):
        own = [person["train"] for person in windows(activities)[place::3]]
        x, y = map(np.concatenate, zip(*own, strict=True))
        np.savez(file := out / f"{scenario}-{name}.npz", x=x, y=y, device=np.arange(PEOPLE).repeat(len(own[0][1])))
        model = {"build": f"{Path(__file__).with_name('personal_models.py')}:build", "input": [6, 128]}
        model |= {"classes": len(activities), "args": args}
        groups[name] = {"devices": f"{BOARDS[name]}-*", "model": model, "data": {"train": file, "holdout": 0}}
    main = groups.pop("main")
    return Job(
        **{
            "name": scenario,
            "seed": seed,
            "rounds": 20,
            "model": main["model"],
            "data": main["data"],
            "groups": groups,
        },
        tiers={"only": 1.0},
        train={"epochs": 3, "batch": 12, "schedule": "cosine"},
        round={"devices": 3 * PEOPLE, "selection": "random", "evaluate_every": 20},
        compress={"density": 1.0, "bits": 32},
        personal={"share": share} if share == "extractor" else {"merge": "fedgh"},
        fleet=[{"board": board, "count": PEOPLE} for board in BOARDS.values()],
    )


@cache
def bundle_of(scenario: str, seed: int, out: Path) -> Bundle:
    return export(job_of(scenario, seed, out))


def fedavg(bundle: Bundle, scenario: str, settings: list[str], out: Path) -> dict[str, Path]:
    """One model for the fleet if the groups' are the same, and otherwise one for each group."""
    folders = {}
    for name, board in BOARDS.items():
        own = bundle.for_group(name)
        count = PEOPLE
        keys = ["personal={}", "round.masked_rows=false", *settings]
        if scenario == "Data":
            parts = [np.load(bundle.job.for_group(group).data.train) for group in BOARDS]
            x, y = (np.concatenate([part[key] for part in parts]) for key in "xy")
            np.savez(out.parent / "all.npz", x=x, y=y, device=np.arange(count := 3 * PEOPLE).repeat(6 * TRAIN))
            keys.append(f"data.train='{out.parent / 'all.npz'}'")
        if count == PEOPLE or not folders:
            job = override(own.job, [*keys, f"fleet=[{{board='{board}',count={count}}}]", f"round.devices={count}"])
            emulate(job, folder := out / name, bundle=own, overwrite=True, report=False, workers=1)
        folders |= {f"{board}-{at}": folder for at in range(PEOPLE)}
    return folders


def scores(scenario: str, method: str, settings: list[str], seed: int, out: Path) -> dict[str, float]:
    """The people's mean accuracy, on each side."""
    bundle = bundle_of(scenario, seed, out)
    inputs = digest(repr((bundle.job, export_inputs(bundle.job), bundle_digest(bundle))).encode())
    if not (kept := out / f"{scenario} {method} {' '.join(settings)} {seed} {inputs}.json").exists():
        run = out / f"run-{scenario}"
        if method == "FedAvg":
            folders = fedavg(bundle, scenario, settings, run)
        else:
            job = override(bundle.job, settings)
            status = emulate(job, run, bundle=replace(bundle, job=job), overwrite=True, report=False, workers=1)
            folders = {name: run / "devices" / name for name in status.devices}
        found = {"validate": [], "test": []}
        for place, (board, (_, activities)) in enumerate(zip(BOARDS.values(), SCENARIOS[scenario][1], strict=True)):
            for at, person in enumerate(windows(activities)[place::3]):
                predictor = Predictor(folders[f"{board}-{at}"])
                for side, accuracies in found.items():
                    x, y = person[side]
                    accuracies.append(np.mean([int(prediction.label) for prediction in predictor.predict(x)] == y))
        kept.write_text(json.dumps({side: 100 * fmean(accuracies) for side, accuracies in found.items()}))
    return json.loads(kept.read_text())


def main() -> None:
    parser = options(__doc__, "personal")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    given = parser.parse_args()
    (out := given.out.resolve()).mkdir(parents=True, exist_ok=True)
    heading("What differs", "Method", "Test accuracy, %", "Validation", "Chosen")
    for scenario, method in product(given.only, ("Local", *COUPLINGS, "FedAvg", "Averaged layers", "FedGH")):
        if tried := trials(method, SCENARIOS[scenario][0]):
            best = max(tried, key=lambda keys: scores(scenario, method, keys, 0, out)["validate"])
            found = [scores(scenario, method, best, seed, out) for seed in range(3)]
            row(
                scenario,
                method,
                spread([outcome["test"] for outcome in found]),
                f"{found[0]['validate']:.1f}",
                " ".join(best),
            )


if __name__ == "__main__":
    main()
