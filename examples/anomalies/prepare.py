"""Make train.csv and test.csv: made-up readings from eight pumps, with faults only in the test file."""

import argparse
from pathlib import Path

import numpy as np

PUMPS = 8
COLUMNS = "rpm,flow,pressure,current,temperature,vibration"
# Each fault scales some readings. Most stay within their usual range, but no longer fit the others.
FAULTS = {"leak": (1, 1.1, 0.7, 1, 1, 1), "blockage": (1, 0.6, 1.1, 1, 1, 1), "bearing": (1, 1, 1, 1.1, 1.15, 1.5)}


def readings(rng: np.random.Generator, rows: int) -> np.ndarray:
    speed = rng.uniform(0.6, 1, rows)
    valve = rng.uniform(0.5, 1, rows)
    power = speed**3 * (0.5 + valve / 2)
    pressure = 6 * speed**2 * (1.3 - valve**2 / 2)
    clean = np.stack([2900 * speed, 40 * speed * valve, pressure, 2 + 12 * power, 35 + 25 * power, 3 * speed], axis=1)
    return clean * rng.normal(1, 0.01, clean.shape)


def write(path: Path, x: np.ndarray, heading: str, last: np.ndarray) -> None:
    np.savetxt(path, np.column_stack([x.round(2), last.astype(str)]), "%s", ",", header=heading, comments="")


def prepare(out: Path) -> None:
    rng = np.random.default_rng(0)
    write(out / "train.csv", readings(rng, 500 * PUMPS), f"{COLUMNS},device", np.arange(PUMPS).repeat(500))
    labels = np.array(["normal"] * 1200 + [*FAULTS] * 400)
    x = readings(rng, len(labels)) * [FAULTS.get(label, (1,) * 6) for label in labels]
    write(out / "test.csv", x, f"{COLUMNS},label", labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    prepare(parser.parse_args().out)
