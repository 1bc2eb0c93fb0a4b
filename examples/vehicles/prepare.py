"""Make train.csv, valid.csv and test.csv: made-up road segments of twelve electric vans, and the energy each took."""

import argparse
from pathlib import Path

import numpy as np

COLUMNS = "speed,slope,payload,outside,stops,wh_per_km,device"
# Four vans work each shift, whose usual speed, payload, temperature and stops a kilometre differ.
SHIFTS = {"couriers": (30, 300, 18, 3), "freight": (90, 900, 4, 0.1), "bakeries": (55, 150, 8, 1)}
NOISE = 10.0


def segments(rng: np.random.Generator, van: int, rows: int) -> np.ndarray:
    speed, payload, outside, stops = list(SHIFTS.values())[van // 4]
    speed = speed * rng.uniform(0.6, 1.3, rows)
    payload = payload * rng.uniform(0, 2, rows)
    slope = rng.normal(0, 2, rows)
    outside = rng.normal(outside, 6, rows)
    stops = rng.poisson(stops, rows)
    mass = 2200 + payload
    squared = (speed / 3.6) ** 2
    newtons = 9.81 * mass * (0.01 + slope / 100) + 0.8 * squared + 0.4 * stops * mass * squared / 2000
    driving = np.where(newtons > 0, newtons / 0.88, 0.6 * newtons) / 3.6
    heating = (300 + 120 * np.abs(outside - 20)) / speed
    energy = driving + heating + rng.normal(0, NOISE, rows)
    return np.column_stack([speed, slope, payload, outside, stops, energy, np.full(rows, van)])


def prepare(out: Path) -> None:
    rng = np.random.default_rng(0)
    for name, rows in (("train", 500), ("valid", 100), ("test", 100)):
        table = np.vstack([segments(rng, van, rows) for van in range(4 * len(SHIFTS))])
        np.savetxt(out / f"{name}.csv", table, "%.4g", ",", header=COLUMNS, comments="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    prepare(parser.parse_args().out)
