"""Write the RawData folder of the UCI HAPT download as a plain log for each person, in data/train and data/test.

The download keeps each sensor, and the labels, in files of their own.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

RATE = 50
ACTIVITIES = ("walking", "upstairs", "downstairs", "sitting", "standing", "lying")  # Later labels are transitions.
TEST_PEOPLE = (2, 4, 9, 10, 12, 13, 18, 20, 24)  # The publisher's own split.


def convert(raw: Path, out: Path) -> None:
    spans = defaultdict(list)
    for experiment, person, activity, first, last in np.loadtxt(raw / "labels.txt", dtype=int, ndmin=2):
        if activity <= len(ACTIVITIES):
            # The file counts from 1, with both ends included.
            spans[person, experiment].append((ACTIVITIES[activity - 1], range(first - 1, last)))
    logs = defaultdict(lambda: ["time,ax,ay,az,gx,gy,gz,activity"])
    for (person, experiment), labelled in spans.items():
        files = (raw / f"{sensor}_exp{experiment:02}_user{person:02}.txt" for sensor in ("acc", "gyro"))
        readings = np.hstack([np.loadtxt(file) for file in files])
        start = 3600 * experiment  # The recordings have no clock, so each gets an hour of its own.
        for activity, rows in labelled:
            for row in rows:
                values = ",".join(f"{value:.5f}" for value in readings[row])
                logs[person].append(f"{start + row / RATE:.2f},{values},{activity}")
    for person, lines in logs.items():
        folder = out / ("test" if person in TEST_PEOPLE else "train")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"person-{person:02}.csv").write_text("\n".join([*lines, ""]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw", type=Path, help="the folder that holds labels.txt")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("data"))
    arguments = parser.parse_args()
    if not (arguments.raw / "labels.txt").is_file():
        parser.error(f"{arguments.raw} has no labels.txt; name the download's RawData folder")
    convert(arguments.raw, arguments.out)
