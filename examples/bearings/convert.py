"""Write the Bearing Data Center's 12 kHz drive-end .mat files as plain logs: data/train/load-0/ball-7mil.csv.

The last quarter of each recording goes to data/test.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.io import loadmat

LOADS = 4
# The number of each fault's first file. The next three are the same fault at the higher motor loads.
FIRST_FILES = {
    **{"ball-7mil": 118, "ball-14mil": 185, "ball-21mil": 222},
    **{"inner-7mil": 105, "inner-14mil": 169, "inner-21mil": 209},
    **{"outer-7mil": 130, "outer-14mil": 197, "outer-21mil": 234},
}


def convert(raw: Path, out: Path) -> None:
    for fault, first in FIRST_FILES.items():
        for load in range(LOADS):
            signal = loadmat(raw / f"{first + load}.mat")[f"X{first + load}_DE_time"].ravel()
            for part, readings in zip(("train", "test"), np.split(signal, [len(signal) * 3 // 4]), strict=True):
                folder = out / part / f"load-{load}"
                folder.mkdir(parents=True, exist_ok=True)
                np.savetxt(folder / f"{fault}.csv", readings, "%.5g", header="vibration", comments="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw", type=Path, help="the folder that holds 105.mat and the others")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("data"))
    arguments = parser.parse_args()
    names = (f"{first + load}.mat" for first in FIRST_FILES.values() for load in range(LOADS))
    if missing := [name for name in names if not (arguments.raw / name).is_file()]:
        parser.error(f"{arguments.raw} lacks {', '.join(missing)}")
    convert(arguments.raw, arguments.out)
