"""Where the benchmarks find their data sets, which are no part of the project.

As a command, it checks that the named sets are there. It first packs any that is missing from what that set's example
has made of the publisher's download.
"""

import argparse
import io
import os
from pathlib import Path

import numpy as np

from tierfed import load_job
from tierfed.data import infer_schema, read_data
from tierfed.util.atomic_write import write_atomically

EXAMPLES = Path(__file__).parents[1] / "examples"
DATA = Path(os.environ.get("TIERFED_DATA", Path(__file__).parents[2] / "shared/data"))
_ARRAYS = ("train.npz", "test.npz")
FILES = {
    "har": _ARRAYS,
    "bearings": _ARRAYS,
    "spoken_digits": _ARRAYS,
    "mnist": _ARRAYS,
    "heart": ("budapest.csv", "cleveland.csv", "long_beach.csv", "switzerland.csv"),
    "cifar10": ("train_jpeg.tar.xz", "test_jpeg.tar.xz"),
}
"""What each set's folder holds."""
_PACKED_FROM = {"har": "activity", "bearings": "bearings", "spoken_digits": "acoustic"}
"""The example whose logs or clips give a set's arrays."""


def require(*names: str) -> None:
    """Exit, and say what to do, unless all of these data sets are there."""
    if missing := [name for name in names if not _is_there(name)]:
        raise SystemExit(
            f"{DATA} lacks these data sets: {', '.join(missing)}. They do not come with tierfed. "
            'Set TIERFED_DATA to a folder, and fill it as "Data" in docs/benchmarks.md says'
        )


def _is_there(name: str) -> bool:
    return all((DATA / name / file).is_file() for file in FILES[name])


def pack(name: str, example: Path) -> None:
    """Write a set's arrays, with the very samples that its example's job reads."""
    job = load_job(example / "job.toml")
    schema = infer_schema(job)
    for part in ("train", "test"):
        folders = [example / "data" / part]
        if part == "train" and (example / "data/valid").is_dir():
            folders.append(example / "data/valid")
        samples = [read_data(folder, schema) for folder in folders]
        x = np.concatenate([data.x[:] for data in samples])
        y = np.concatenate([data.y for data in samples])
        owners = np.unique(np.concatenate([data.owners[:] for data in samples]), return_inverse=True)[1]
        stored = (x * 2**15).round().astype(np.int16) if name == "spoken_digits" else x.astype(np.float16)
        np.savez(packed := io.BytesIO(), x=stored, y=y, device=owners)
        write_atomically(DATA / name / f"{part}.npz", packed.getvalue())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=FILES)
    names = parser.parse_args().names
    for name, example in _PACKED_FROM.items():
        if name in names and not _is_there(name) and (EXAMPLES / example / "data/train").is_dir():
            print(f"Packing examples/{example}/data into {DATA / name}")
            pack(name, EXAMPLES / example)
    require(*names)


if __name__ == "__main__":
    main()
