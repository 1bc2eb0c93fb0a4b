"""Copy the recordings of the Free Spoken Digit Dataset into folders, such as data/train/jackson/7."""

import argparse
import shutil
from pathlib import Path


def convert(recordings: list[Path], out: Path) -> None:
    for recording in recordings:
        digit, speaker, take = recording.stem.split("_")
        # The test takes are the publisher's.
        part = "test" if int(take) < 5 else "valid" if int(take) < 10 else "train"
        folder = out / part / speaker / digit
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(recording, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="the folder that holds 0_george_0.wav")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("data"))
    arguments = parser.parse_args()
    if not (files := sorted(arguments.recordings.glob("[0-9]_*_*.wav"))):
        parser.error(f"{arguments.recordings} lacks files such as 7_jackson_32.wav; name the recordings folder")
    convert(files, arguments.out)
