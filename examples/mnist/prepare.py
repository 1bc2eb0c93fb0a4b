"""Make train.npz and test.npz from MNIST's four IDX files, gzipped or not.

python prepare.py path/to/folder
"""

import argparse
import gzip
import zlib
from pathlib import Path

import numpy as np

PARTS = {"train": "train", "test": "t10k"}


def read_idx(folder: Path, name: str, axes: int) -> np.ndarray:
    names = [f"{name}{mark}idx{axes}-ubyte{suffix}" for mark in "-." for suffix in (".gz", "")]
    path = next((folder / name for name in names if (folder / name).is_file()), folder / names[0])
    contents = path.read_bytes()
    if path.suffix == ".gz":
        contents = gzip.decompress(contents)
    if contents[:4] != bytes([0, 0, 8, axes]):
        raise ValueError(f"{path} is not an IDX file of bytes")
    return np.frombuffer(contents, np.uint8, offset=4 + 4 * axes).reshape(np.frombuffer(contents, ">u4", axes, 4))


def prepare(folder: Path, out: Path) -> None:
    for part, prefix in PARTS.items():
        x = read_idx(folder, f"{prefix}-images", 3)
        y = read_idx(folder, f"{prefix}-labels", 1)
        np.savez_compressed(out / f"{part}.npz", x=x[:, None], y=y)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("download", type=Path, help="the folder that holds train-images-idx3-ubyte.gz")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    try:
        prepare(arguments.download, arguments.out)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        parser.error(f"{error}; name the folder that holds MNIST's four files, whole")
