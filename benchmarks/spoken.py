"""Spoken digits as folders of WAV files, through the zoo's log-mel model: its accuracy, as float and as int8.

The job sets no key that it need not. Finished runs are kept in --out, so an interrupted benchmark resumes.
"""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import soundfile

from datasets import DATA, require
from runs import heading, options, row, run, side_by_side, spread
from tierfed.catalog import CATALOG, Catalog
from tierfed_release import release

RATE = 8000
JOB = """name = "spoken"

[model]
build = "tierfed_export.zoo:spectrogram"
input = [1, 8000]
classes = 10

[data]
train = "speakers/train"
test = "speakers/test"
label_from = "folder"
"""


def write_clips(folder: Path) -> None:
    """Write `train/SPEAKER/DIGIT/n.wav`, and `test` likewise, unless they are there."""
    if folder.exists():
        return
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    for part in ("train", "test"):
        data = np.load(DATA / f"spoken_digits/{part}.npz")
        for number, (clip, digit, speaker) in enumerate(zip(data["x"], data["y"], data["device"], strict=True)):
            home = partial / part / f"speaker-{speaker}" / str(digit)
            home.mkdir(parents=True, exist_ok=True)
            soundfile.write(home / f"{number}.wav", clip[0], RATE)
    partial.rename(folder)


def released(state: Path) -> dict[str, dict[str, float]]:
    """Each tier's figures as float, as int8 and in TFLite Micro. The devices' own ranges calibrate int8."""
    out = state.with_name(f"{state.name}-release")
    if not (out / CATALOG).exists() or Catalog.load(out).run != Catalog.load(state / "models").run:
        print(f"Releasing {state}", file=sys.stderr)
        done = release(state, out, formats=["tflite", "tflite-int8", "c"])
        print(*done.notes, sep="\n", file=sys.stderr)
        if done.skipped or any("float model" in note or "test data's inputs" in note for note in done.notes):
            shutil.rmtree(out)
            sys.exit(f"{state} gave no int8 array from the devices' ranges: {done.skipped}")
    files = {(file.tier, file.format): file for file in Catalog.load(out).files}
    figures = {}
    for tier in dict.fromkeys(tier for tier, _ in files):
        plain = files[tier, "tflite"]
        small = files[tier, "tflite-int8"]
        arena = re.search(r"ARENA_BYTES (\d+)", (out / f"{tier}.h").read_text())
        figures[tier] = {
            "Float, %": 100 * plain.score.accuracy,
            "Int8, %": 100 * small.score.accuracy,
            "Points lost": 100 * (plain.score.accuracy - small.score.accuracy),
            "Float, kB": plain.size / 1e3,
            "Int8, kB": small.size / 1e3,
            "Arena in TFLite Micro, kB": int(arena[1]) / 1e3,
        }
    return figures


def measure(out: Path, seed: int) -> dict[str, dict[str, float]]:
    state = out / f"runs/speakers-{seed}"
    run(str(out / "job.toml"), [f"seed={seed}"], state)
    return released(state)


def main() -> None:
    parser = options(__doc__, "spoken")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    out = given.out.resolve()
    require("spoken_digits")
    write_clips(out / "speakers")
    (out / "job.toml").write_text(JOB)
    with side_by_side() as pool:
        releases = list(pool.map(measure, [out] * given.seeds, range(given.seeds)))
    columns = next(iter(releases[0].values()))
    heading("Tier", *columns)
    for tier in releases[0]:
        row(tier, *(spread([figures[tier][column] for figures in releases]) for column in columns))


if __name__ == "__main__":
    main()
