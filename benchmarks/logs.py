"""How fast a raw log is read, in how much memory, and whether training from logs matches training from windows.

Finished runs and the logs are kept in --out, so an interrupted benchmark resumes.
"""

import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from datasets import DATA
from runs import ROOT, files, heading, options, row, run, spread
from tierfed import load_job
from tierfed.data import infer_schema, read_data
from tierfed.schema import Schema

ROWS = 5_000_000
COLUMNS = ("ax", "ay", "az", "gx", "gy", "gz")
ACTIVITIES = ("walking", "upstairs", "downstairs", "sitting", "standing", "lying")
RATE = 50
WINDOW = 128
STRIDE = 64
SEEDS = 6
REPEATS = 3


def write_rows(file, times: np.ndarray, readings: np.ndarray, labels: np.ndarray, digits: int) -> None:
    form = f"%s{f',%.{digits}g' * len(COLUMNS)},%s\n"
    rows = zip(times.tolist(), *readings.T.tolist(), labels.tolist(), strict=True)
    file.writelines(form % cells for cells in rows)


def made_up_log(path: Path, rows: int, with_dates: bool) -> Path:
    """A log with a new activity every 20 seconds, and a gap every ten minutes."""
    if not path.exists():
        rng = np.random.default_rng(0)
        with path.with_suffix(".partial").open("w") as file:
            file.write(f"time,{','.join(COLUMNS)},label\n")
            for numbers in np.split(np.arange(rows), rows // 50_000):
                millis = 1000 // RATE * numbers + 5000 * (numbers // (600 * RATE))
                times = (np.datetime64("2025-03-04T08:00:00.000") + millis).astype(str) if with_dates else millis / 1000
                labels = np.array(ACTIVITIES)[numbers // (20 * RATE) % len(ACTIVITIES)]
                write_rows(file, times, rng.normal(size=(len(numbers), len(COLUMNS))), labels, digits=4)
        path.with_suffix(".partial").replace(path)
    return path


def seconds(work: Callable[[], object]) -> float:
    """The least processor time of some runs."""
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def peak_bytes(work: Callable[[], object]) -> int:
    """By how much the work raises the resident memory of a fresh process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(_rise_in_memory, work).result()


def _rise_in_memory(work: Callable[[], object]) -> int:
    before = _memory("VmRSS")
    work()
    return _memory("VmHWM") - before


def _memory(figure: str) -> int:
    return 1024 * int(re.search(rf"{figure}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reading(out: Path) -> None:
    heading("Rows", "Times", "Stride", "Seconds", "Against `numpy.loadtxt`", "Peak memory against the readings'")
    cases = [(ROWS, False, STRIDE, None), (ROWS, False, 1, None), (ROWS // 10, False, STRIDE, None)]
    for rows, with_dates, stride, rate in [*cases, (ROWS, True, STRIDE, None), (ROWS, False, STRIDE, 25)]:
        path = made_up_log(out / f"{rows}-{'dates' if with_dates else 'seconds'}.csv", rows, with_dates)
        schema = Schema(
            task="classification",
            input=(len(COLUMNS), WINDOW),
            outputs=len(ACTIVITIES),
            labels=ACTIVITIES,
            columns=COLUMNS,
            time="time",
            window=WINDOW,
            stride=stride,
            rate=rate,
        )
        ours = partial(read_data, path, schema)
        # It is spared the times and the labels.
        theirs = partial(np.loadtxt, path, np.float32, delimiter=",", skiprows=1, usecols=range(1, 1 + len(COLUMNS)))
        taken = seconds(ours)
        times = ("Dates" if with_dates else "Seconds") + (f", resampled to {rate} Hz" if rate else "")
        memory = peak_bytes(ours) / (rows * len(COLUMNS) * 4)
        row(f"{rows:,}", times, stride, f"{taken:.2f}", f"{taken / seconds(theirs):.1f}", f"{memory:.2f}")


def activity_logs(out: Path) -> Path:
    """Join the activity windows into one log for each person. Where a window does not overlap the last, time leaps."""
    for part in ("train", "test"):
        (out / part).mkdir(parents=True, exist_ok=True)
        with np.load(DATA / "har" / f"{part}.npz") as stored:
            x, y, people = (stored[name] for name in ("x", "y", "device"))
        for person in np.unique(people):
            with (out / part / f"{person}.csv").open("w") as file:
                file.write(f"time,{','.join(COLUMNS)},activity\n")
                written = 0
                for index in np.flatnonzero(people == person):
                    follows = index and np.array_equal(x[index - 1][:, STRIDE:], x[index][:, :-STRIDE])
                    readings = x[index].T[-STRIDE:] if follows else x[index].T
                    written += 0 if follows else 10 * RATE
                    times = (written + np.arange(len(readings))) / RATE
                    write_rows(file, times, readings, np.full(len(readings), ACTIVITIES[y[index]]), digits=6)
                    written += len(readings)
    return out


def check_windows(settings: list[str]) -> None:
    """Make sure that the logs give just the windows that they were made from."""
    job = load_job(ROOT / "examples/activity/job.toml", settings)
    data = read_data(job.data.train, infer_schema(job))
    order = np.argsort(data.owners[:].astype(int), kind="stable")
    with np.load(DATA / "har/train.npz") as stored:
        stored_order = np.argsort(stored["device"], kind="stable")
        np.testing.assert_array_equal(data.x[order].astype(np.float16), stored["x"][stored_order])
        np.testing.assert_array_equal(data.y[order], stored["y"][stored_order])


def training(out: Path) -> None:
    logs = activity_logs(out / "activity")
    sources = {
        "Windows in an `.npz`": files(DATA / "har"),
        "A log for each person": [f"data.{part}='{logs.resolve() / part}'" for part in ("train", "test")],
    }
    check_windows(sources["A log for each person"])
    scores = {name: [] for name in sources}
    for seed in range(SEEDS):
        for number, (name, settings) in enumerate(sources.items()):
            status = run("activity/job.toml", [*settings, f"seed={seed}"], out / f"{number}-{seed}", by_default=True)
            scores[name].append(status.accuracy)
    heading("Accuracy, %", "Large", "Medium", "Small")
    for name, seeds in scores.items():
        row(name, *(spread([100 * score[tier] for score in seeds]) for tier in ("large", "medium", "small")))


def main() -> None:
    parser = options(__doc__, "logs")
    parts = {"reading": reading, "training": training}
    parser.add_argument("--only", choices=parts, help="run one part")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for name, part in parts.items():
        if given.only in (None, name):
            part(given.out)


if __name__ == "__main__":
    main()
