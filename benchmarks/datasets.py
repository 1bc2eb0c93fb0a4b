"""Write the benchmarks' copy of CIFAR-10 as the .npz files that examples/cifar10 reads. Needs Pillow.

The copy is JPEG files in tars, and so is lossy: say so beside any figure from it.
"""

import argparse
import os
import tarfile
from pathlib import Path

import numpy as np

DATA = Path(os.environ.get("TIERFED_DATA", Path(__file__).parents[2] / "shared/data"))


def cifar10(out: Path) -> Path:
    """The folder that holds train.npz and test.npz, written unless they are there."""
    out.mkdir(parents=True, exist_ok=True)
    for part in ("train", "test"):
        if not (out / f"{part}.npz").exists():
            x, y = _images(DATA / "cifar10" / f"{part}_jpeg.tar.xz")
            np.savez(out / "partial.npz", x=x, y=y)
            (out / "partial.npz").replace(out / f"{part}.npz")
    return out


def _images(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """In a fixed shuffled order, so that any first part holds every class."""
    from PIL import Image

    with tarfile.open(path) as archive:
        images = {
            member.name: np.array(Image.open(archive.extractfile(member))) for member in archive if member.isfile()
        }
    names = np.random.default_rng(0).permutation(sorted(images))
    classes = np.unique([Path(name).parent.name for name in names], return_inverse=True)[1]
    return np.stack([images[name].transpose(2, 0, 1) for name in names]).copy(order="C"), classes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    cifar10(parser.parse_args().out)
