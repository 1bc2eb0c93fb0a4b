"""Make train.npz and test.npz from the Bearing Data Center's 12 kHz drive-end recordings.

python prepare.py path/to/mat/files
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.io import loadmat

WINDOW = 1024
LOADS = 4
# The number of each class's first file. The next three are the same fault at the higher motor loads.
FIRST_FILES = (118, 185, 222, 105, 169, 209, 130, 197, 234)


def prepare(raw: Path, out: Path) -> None:
    parts = {"train": [], "test": []}
    for label, first in enumerate(FIRST_FILES):
        for load in range(LOADS):
            signal = loadmat(raw / f"{first + load}.mat")[f"X{first + load}_DE_time"].ravel()
            windows = signal[: len(signal) // WINDOW * WINDOW].reshape(-1, 1, WINDOW)
            for name, some in zip(parts, np.split(windows, [len(windows) * 3 // 4]), strict=True):
                parts[name] += [(window, label, load) for window in some]
    for name, rows in parts.items():
        x, y, loads = (np.array(column) for column in zip(*rows, strict=True))
        np.savez_compressed(out / f"{name}.npz", x=x.astype(np.float16), y=y, device=loads)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw", type=Path, help="the folder that holds 105.mat and the others")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    names = (f"{first + load}.mat" for first in FIRST_FILES for load in range(LOADS))
    if missing := [name for name in names if not (arguments.raw / name).is_file()]:
        parser.error(f"{arguments.raw} lacks {', '.join(missing)}")
    prepare(arguments.raw, arguments.out)
