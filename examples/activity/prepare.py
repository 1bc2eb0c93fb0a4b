"""Make train.npz and test.npz from the RawData folder of the UCI HAPT download.

python prepare.py path/to/RawData
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np

WINDOW = 128
STRIDE = 64
ACTIVITIES = 6  # Labels from 7 up are transitions between postures.
TEST_PEOPLE = (2, 4, 9, 10, 12, 13, 18, 20, 24)  # The publisher's own split.


def prepare(raw: Path, out: Path) -> None:
    @cache
    def recording(experiment: int, person: int) -> np.ndarray:
        files = (raw / f"{sensor}_exp{experiment:02}_user{person:02}.txt" for sensor in ("acc", "gyro"))
        return np.hstack([np.loadtxt(file) for file in files]).T

    windows = [
        (recording(experiment, person)[:, start : start + WINDOW], activity - 1, person)
        for experiment, person, activity, first, last in np.loadtxt(raw / "labels.txt", dtype=int, ndmin=2)
        if activity <= ACTIVITIES
        for start in range(first - 1, last - WINDOW + 1, STRIDE)  # The file counts from 1, with both ends included.
    ]
    x, y, people = (np.array(column) for column in zip(*windows, strict=True))
    unseen = np.isin(people, TEST_PEOPLE)
    for name, rows in (("train", ~unseen), ("test", unseen)):
        np.savez_compressed(out / f"{name}.npz", x=x[rows].astype(np.float16), y=y[rows], device=people[rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw", type=Path, help="the folder that holds labels.txt")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    if not (arguments.raw / "labels.txt").is_file():
        parser.error(f"{arguments.raw} has no labels.txt; name the download's RawData folder")
    prepare(arguments.raw, arguments.out)
