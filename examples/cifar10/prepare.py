"""Make train.npz and test.npz from the binary version of CIFAR-10.

python prepare.py path/to/cifar-10-binary.tar.gz
"""

import argparse
import tarfile
from pathlib import Path

import numpy as np

PARTS = {"train": [f"data_batch_{number}.bin" for number in range(1, 6)], "test": ["test_batch.bin"]}


def prepare(download: Path, out: Path) -> None:
    with tarfile.open(download) as archive:
        files = {
            Path(member.name).name: archive.extractfile(member).read()
            for member in archive
            if member.name.endswith(".bin")
        }
    parts = {part: b"".join(files[name] for name in names) for part, names in PARTS.items()}
    for part, contents in parts.items():
        rows = np.frombuffer(contents, np.uint8).reshape(-1, 1 + 3 * 32 * 32)  # The label, then red, green and blue.
        np.savez(out / f"{part}.npz", x=rows[:, 1:].reshape(-1, 3, 32, 32), y=rows[:, 0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("download", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    try:
        prepare(arguments.download, arguments.out)
    except (OSError, EOFError, KeyError, tarfile.TarError) as error:
        advice = "name cifar-10-binary.tar.gz, not the Python or Matlab version"
        parser.error(f"cannot use {arguments.download} ({error!r}); {advice}")
