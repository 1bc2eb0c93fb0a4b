"""Writing a first project: a job for the user's data, or one with a model and made-up sensor data."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

from tierfed.errors import UsageError
from tierfed.starter.guessing.draft import Draft
from tierfed.starter.guessing.drafting import write_job

FILES = ("job.toml", "model.py", "train.npz", "test.npz")


def init(folder: Path | str = ".") -> Path:
    """Write a job file, a model and sample data to a folder, and return the job file's path. Nothing is overwritten."""
    folder = Path(folder)
    _check_free(folder, FILES)
    folder.mkdir(parents=True, exist_ok=True)
    for name, template in (("job.toml", "job.toml"), ("model.py", "model.py.txt")):
        (folder / name).write_bytes(files(__package__).joinpath(template).read_bytes())
    rng = np.random.default_rng(0)
    for name, samples in (("train.npz", 1400), ("test.npz", 400)):
        y = rng.integers(4, size=samples)
        cycles = 2.0 + 4 * y[:, None, None]  # A machine that vibrates at one of four speeds.
        x = np.sin(2 * np.pi * (cycles * np.arange(64) / 64 + rng.random((samples, 3, 1))))
        np.savez(folder / name, x=(x + rng.normal(0, 0.8, x.shape)).astype(np.float32), y=y)
    return folder / "job.toml"


def init_for(folder: Path | str, data: Path | str, *, encoding: str | None = None, label: Sequence[str] = ()) -> Draft:
    """Write a `job.toml` for the user's data, and return its draft, with what was found. Nothing is overwritten."""
    _check_free(Path(folder), ["job.toml"])
    return write_job(Path(folder) / "job.toml", Path(data), encoding, label)


def _check_free(folder: Path, names: Sequence[str]) -> None:
    if taken := [name for name in names if (folder / name).exists()]:
        raise UsageError(f"{folder / taken[0]} already exists; name a new folder: tierfed init FOLDER")
