"""How often drift is noticed on real recordings, and how often a steady device raises a false alarm.

Each owner's samples are halved in the order of recording, so the halves share no readings. A device sees 30 hours of
the first half, and then two days of the second, changed or not. It runs the agent's own code, and looks eight times a
day.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from datasets import DATA, require
from runs import files, heading, options, row, run
from tierfed.catalog import Catalog
from tierfed.protocol.messages import Drift
from tierfed.schema import Schema
from tierfed.scoring import Predict
from tierfed_agent.client.drift_watch import DriftWatch
from tierfed_agent.drift.history import MOST_SAMPLES
from tierfed_agent.drift.tap import Tap
from tierfed_agent.inference.runtimes import load_model
from tierfed_agent.storage.cache import Cache

DAY = 86400.0
JOBS = {"har": "activity/job.toml", "bearings": "bearings/job.toml"}
SHORT_JOB = ["fleet=[{board='pi5',tier='small',count=4}]", "rounds=12", "round.devices=4", "train.steps=40"]
EVEN_SPLIT = "data.split=iid"
LOOKS_A_DAY = 8
BOUT = 8
"""The consecutive samples of one class that a device sees at a time."""
Mix = Callable[[np.random.Generator, int], np.ndarray]


def even(_: np.random.Generator, classes: int) -> np.ndarray:
    return np.full(classes, 1 / classes)


def skewed(rng: np.random.Generator, classes: int) -> np.ndarray:
    return rng.dirichlet(np.full(classes, 0.3))


def one_class_leads(rng: np.random.Generator, classes: int) -> np.ndarray:
    shares = np.full(classes, 0.3 / (classes - 1))
    shares[rng.integers(classes)] = 0.7
    return shares


@dataclass(frozen=True)
class Case:
    """What a device sees, and what changes after its reference. An offset is in the channel's standard deviations."""

    gain: float = 1.0
    offset: float = 0.0
    mix: Mix = even
    later_mix: Mix | None = None
    samples: int = MOST_SAMPLES
    """In a day."""
    same_recording: bool = False
    """The later days draw on the first half too, so that any alarm is by chance alone."""


CASES = {
    "The same recordings": Case(same_recording=True),
    "The same, with skewed classes": Case(same_recording=True, mix=skewed),
    "The same, with 64 samples a day": Case(same_recording=True, samples=64),
    "Later recordings": Case(),
    "Later, with skewed classes": Case(mix=skewed),
    "Later, with 64 samples a day": Case(samples=64),
    "Gain of 1.5": Case(gain=1.5),
    "Gain of 2": Case(gain=2),
    "Gain of 0, a dead sensor": Case(gain=0),
    "Offset of 1 standard deviation": Case(offset=1),
    "Offset of 2": Case(offset=2),
    "One class rises to 70%": Case(later_mix=one_class_leads),
}


def owners(name: str) -> Iterator[list[list[np.ndarray]]]:
    """Yield each owner's earlier and later samples, by class."""
    for part in ("train", "test") if name == "har" else ("train",):
        data = dict(np.load(DATA / name / f"{part}.npz"))
        for owner in np.unique(data["device"]):
            by_class = [data["x"][(data["device"] == owner) & (data["y"] == label)] for label in np.unique(data["y"])]
            yield [[x[: len(x) // 2 - 1] for x in by_class], [x[len(x) // 2 :] for x in by_class]]


def bouts(by_class: list[np.ndarray], shares: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    chosen = [by_class[label] for label in rng.choice(len(by_class), count // BOUT, p=shares)]
    stretches = [x[(rng.integers(len(x)) + np.arange(BOUT)) % len(x)] for x in chosen]
    return np.concatenate(stretches).astype(np.float32)


def verdicts(x: np.ndarray, per_day: int, model: Predict, schema: Schema) -> list[Drift]:
    """Show a device its samples, and return all the verdicts that it sends."""
    cache = Cache()
    now = 0.0
    watch = DriftWatch(cache, None)
    watch.follow(DAY, ["model"])
    tap = Tap(cache, lambda: now)
    sent = []
    step = per_day // LOOKS_A_DAY
    for start in range(0, len(x), step):
        now += DAY / LOOKS_A_DAY + 1
        batch = x[start : start + step]
        tap.saw(batch, model(batch), schema, "model")
        if drift := watch.look(schema, None, None, now):
            sent.append(drift)
    return [drift for drift in sent if drift.judged]


def measure(name: str, case: Case, model: Predict, schema: Schema, repeats: int) -> list[str]:
    """Return the devices that ever told of their inputs, that named the right one first, and of their predictions."""
    rng = np.random.default_rng(0)
    counts = np.zeros(3, int)
    devices = [owner for owner in owners(name) for _ in range(repeats)]
    for earlier, later in devices:
        mix = case.mix(rng, len(earlier))
        first = bouts(earlier, mix, case.samples * 5 // 4, rng)  # The reference must be whole before the change.
        later_mix = case.later_mix(rng, len(later)) if case.later_mix else mix
        then = bouts(earlier if case.same_recording else later, later_mix, 2 * case.samples, rng)
        channel = int(rng.integers(schema.channels))
        then[:, channel] = case.gain * then[:, channel] + case.offset * first[:, channel].std()
        sent = verdicts(np.concatenate([first, then]), case.samples, model, schema)
        assert sent, "the device never had enough samples"
        named = [drift.channel for drift in sent if drift.channel is not None]
        counts += [bool(named), named[:1] == [channel], any(drift.output is not None for drift in sent)]
    cells = [f"{count} of {len(devices)}" for count in counts]
    if (case.gain, case.offset) == (1, 0):
        cells[1] = "-"
    return cells


def main() -> None:
    out = options(__doc__, "drift").parse_args().out
    require(*JOBS)
    for name, job in JOBS.items():
        status = run(job, [*files(DATA / name), *SHORT_JOB, EVEN_SPLIT], out / name)
        catalog = Catalog.load(out / name / "models")
        assert catalog
        file = next(file for file in catalog.files if file.tier == "small")
        model = load_model(file.read(out / name / "models"), "onnx")
        print(f"\n{name}, with a model of {status.accuracy['small']:.1%}")
        heading("After the reference", "Inputs drift", "The right input is named", "Predictions drift")
        for title, case in CASES.items():
            row(title, *measure(name, case, model, catalog.data, repeats=1 if name == "har" else 5))


if __name__ == "__main__":
    main()
