"""The data, models and fleets of field.py and race.py. Each job leaves all else to the defaults."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

import tierfed
from datasets import DATA
from runs import ROOT
from tierfed.util.atomic_write import write_atomically

ROUNDS = 60
SGD = ["train.momentum=0.9", "train.clip=1", "train.weight_decay=5e-4"]
"""Every baseline gets the optimizer that tierfed's local steps have."""
FAULTY_MACHINES = (0, 7)
Arrays = dict[str, np.ndarray]
Parts = tuple[Arrays, Arrays]
"""The samples to train on, and those to score on."""


def _read(name: str) -> Parts:
    train, test = (dict(np.load(DATA / name / f"{part}.npz")) for part in ("train", "test"))
    return train, test


def _cut(arrays: Arrays, held_out: np.ndarray) -> Parts:
    train, test = ({key: array[rows] for key, array in arrays.items()} for rows in (~held_out, held_out))
    return train, test


def _by_chance(arrays: Arrays, share: float, seed: int) -> Parts:
    return _cut(arrays, np.random.default_rng(seed).random(len(arrays["y"])) < share)


def activity(validate: bool) -> Parts:
    """Every fourth person validates."""
    train, test = _read("har")
    return _cut(train, np.isin(train["device"], np.unique(train["device"])[1::4])) if validate else (train, test)


def bearings(validate: bool) -> Parts:
    """The last quarter of each recording validates."""
    train, test = _read("bearings")
    if not validate:
        return train, test
    recordings = 100 * train["y"].astype(int) + np.unique(train["device"], return_inverse=True)[1]
    held_out = np.zeros(len(recordings), bool)
    for recording in np.unique(recordings):
        rows = np.flatnonzero(recordings == recording)
        held_out[rows[-len(rows) // 4 :]] = True
    return _cut(train, held_out)


def rare_faults(validate: bool) -> Parts:
    """Class 0 stands for normal running, cut into overlapping windows. One sample in fifty is of any other class."""
    train, test = bearings(validate)
    is_normal = train["y"] == 0
    normal = np.lib.stride_tricks.sliding_window_view(train["x"][is_normal].ravel(), 1024)[::100, None]
    faults = np.random.default_rng(0).permutation(train["x"][~is_normal])[: len(normal) // 49]
    made = {
        "x": np.concatenate([normal, faults]),
        "y": np.repeat([0, 1], [len(normal), len(faults)]),
        "device": np.append(np.arange(len(normal)) * 10 // len(normal), np.resize(FAULTY_MACHINES, len(faults))),
    }
    return made, {"x": test["x"], "y": (test["y"] != 0).astype(int)}


def spoken_digits(validate: bool) -> Parts:
    """The recordings at 4 kHz. An eighth of them validates."""
    train, test = _read("spoken_digits")
    for arrays in (train, test):
        arrays["x"] = arrays["x"].reshape(-1, 1, 4000, 2).mean(3, dtype=np.float32)
    return _by_chance(train, 1 / 8, 0) if validate else (train, test)


def heart(validate: bool) -> Parts:
    """A quarter of the patients is for the test, and a quarter of the rest validates."""
    tables = [np.genfromtxt(path, delimiter=",", skip_header=1) for path in sorted((DATA / "heart").glob("*.csv"))]
    rows = np.concatenate(tables)
    device = np.repeat(range(len(tables)), list(map(len, tables)))
    train, test = _by_chance({"x": rows[:, :-1], "y": rows[:, -1].astype(int), "device": device}, 1 / 4, 0)
    return _by_chance(train, 1 / 4, 1) if validate else (train, test)


def mnist(validate: bool) -> Parts:
    train, test = _read("mnist")
    return _by_chance(train, 1 / 6, 0) if validate else (train, test)


@dataclass(frozen=True)
class Problem:
    """A data set and its model."""

    name: str
    source: str
    """The data set that it reads."""
    parts: Callable[[bool], Parts] = field(compare=False)
    build: str
    widths: tuple[float, ...]
    arguments: str = "{}"
    is_scaled: bool = False
    """Its job states the mean and the deviation of its inputs, which are far from 0 and 1."""
    metric: str = "accuracy"

    @cache  # noqa: B019
    def arrays(self, validate: bool) -> Parts:
        return self.parts(validate)

    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the deviation along the first axis of a sample."""
        x = self.arrays(False)[0]["x"][:5000].astype(np.float64)
        axes = (0, *range(2, x.ndim))
        if not self.is_scaled:
            return np.zeros(x.shape[1]), np.ones(x.shape[1])
        return np.nanmean(x, axes).round(3), np.nanstd(x, axes).round(3)

    def write(self, out: Path) -> None:
        """Write the job and its data into `out`, for validation and for the test, unless they are there."""
        for validate in (False, True):
            stem = self._stem(out, validate)
            if not stem.with_suffix(".toml").exists():
                for part, arrays in zip(("train", "test"), self.arrays(validate), strict=True):
                    np.savez(packed := io.BytesIO(), **arrays)
                    write_atomically(Path(f"{stem}-{part}.npz"), packed.getvalue())
                write_atomically(stem.with_suffix(".toml"), self._job_file(stem.name).encode())

    def job(self, out: Path, validate: bool, settings: list[str]) -> tierfed.Job:
        """Load the job that was written into `out`, with these settings."""
        return tierfed.load_job(self._stem(out, validate).with_suffix(".toml"), settings)

    def _stem(self, out: Path, validate: bool) -> Path:
        return out.resolve() / "problems" / f"{self.name}-{'validation' if validate else 'test'}"

    def _job_file(self, stem: str) -> str:
        train, _ = self.arrays(False)
        mean, std = self.scaling()
        tiers = ", ".join(f"tier{place} = {width}" for place, width in enumerate(self.widths))
        return f"""
            name = "{self.name}"
            rounds = {ROUNDS}
            tiers = {{ {tiers} }}
            [model]
            build = '{self.build}'
            args = {self.arguments}
            input = {list(train["x"].shape[1:])}
            classes = {train["y"].max() + 1}
            [data]
            train = "{stem}-train.npz"
            test = "{stem}-test.npz"
            mean = {mean.tolist()}
            std = {std.tolist()}
        """


_OWN = f"{ROOT}/benchmarks/field_models.py"
ACTIVITY = Problem("activity", "har", activity, f"{ROOT}/examples/activity/model.py:build", (1.0, 0.5, 0.125))
BEARINGS = Problem("bearings", "bearings", bearings, f"{ROOT}/examples/bearings/model.py:build", (1.0, 0.25))
RARE = Problem("rare-on-two", "bearings", rare_faults, f"{_OWN}:faults", (1.0, 0.25), metric="balanced_accuracy")
SPEECH = Problem(
    "spoken-digits", "spoken_digits", spoken_digits, "tierfed_export.zoo:keywords", (1.0, 0.25), is_scaled=True
)
HEART = Problem("heart", "heart", heart, "tierfed_export.zoo:mlp", (1.0, 0.25), "{ hidden = [32] }", is_scaled=True)
MNIST = Problem("mnist", "mnist", mnist, f"{_OWN}:lenet", (1.0,), is_scaled=True)


@dataclass(frozen=True)
class Fleet:
    """A problem's data, split over so many devices at each of its widths."""

    title: str
    problem: Problem
    split: str
    devices_of_a_tier: int

    def job(self, out: Path, validate: bool, seed: int, settings: list[str], one_tier: bool = False) -> tierfed.Job:
        """With `one_tier`, every device trains the widest model."""
        tiers = [0 if one_tier else place for place in range(len(self.problem.widths))]
        entries = ",".join(f"{{board='pi4',count={self.devices_of_a_tier},tier='tier{place}'}}" for place in tiers)
        own = [f"seed={seed}", f"data.split={self.split}", f"fleet=[{entries}]", f"round.evaluate_every={ROUNDS}"]
        if one_tier:
            own.append("tiers={tier0=1.0}")
        return self.problem.job(out, validate, own + settings)


FLEETS = {
    "bearings": Fleet("Bearings, one class a device", BEARINGS, "labels:1", 9),
    "dirichlet": Fleet("Bearings, Dirichlet 0.1", BEARINGS, "dirichlet:0.1", 9),
    "rare": Fleet("2% faults, on two machines of ten", RARE, "device", 5),
    "activity": Fleet("Activity, one class a device", ACTIVITY, "labels:1", 6),
    "speech": Fleet("Spoken digits, by speaker", SPEECH, "device", 3),
    "heart": Fleet("Heart disease, by hospital", HEART, "device", 2),
}
NIID_BENCH = {
    "mnist-one": Fleet("MNIST, one digit a device", MNIST, "labels:1", 10),
    "mnist-two": Fleet("MNIST, two digits a device", MNIST, "labels:2", 10),
}
