"""Spoken digits as folders of WAV files, through the zoo's log-mel model: its accuracy, int8, and the C client.

The job sets no key that it need not. Finished runs are kept in --out, so an interrupted benchmark resumes.
"""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import soundfile

from datasets import DATA
from runs import heading, options, row, run, spread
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
FLEETS = {
    "speakers": ("One agent for each speaker", []),
    "mixed": ("Agents, with the clips dealt out at random", ["data.train='digits/train'", "data.test='digits/test'"]),
    "native": ("One C client for each speaker, as an ESP32", ["fleet=[{board='esp32',count=6,client='native'}]"]),
}


def write_clips(folder: Path, by_speaker: bool) -> None:
    """Write `train/SPEAKER/DIGIT/n.wav` or `train/DIGIT/n.wav`, and `test` likewise, unless they are there."""
    if folder.exists():
        return
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    for part in ("train", "test"):
        data = np.load(DATA / f"spoken_digits/{part}.npz")
        for number, (clip, digit, speaker) in enumerate(zip(data["x"], data["y"], data["device"], strict=True)):
            home = partial / part / (f"speaker-{speaker}" if by_speaker else "") / str(digit)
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


def main() -> None:
    parser = options(__doc__, "spoken")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    out = given.out.resolve()
    if not (DATA / "spoken_digits/train.npz").is_file():
        parser.error("set TIERFED_DATA to a folder that holds spoken_digits/")
    write_clips(out / "speakers", by_speaker=True)
    write_clips(out / "digits", by_speaker=False)
    (out / "job.toml").write_text(JOB)
    seeds = range(given.seeds)

    heading("Fleet", "Tier", "Devices of that tier", "Accuracy, %")
    for name, (title, settings) in FLEETS.items():
        ends = [
            run(str(out / "job.toml"), [*settings, f"seed={seed}"], out / f"runs/{name}-{seed}", by_default=True)
            for seed in seeds
        ]
        for tier in ends[0].accuracy:
            if devices := sum(device.tier == tier for device in ends[0].devices.values()):
                row(title, tier, devices, spread([100 * end.accuracy[tier] for end in ends]))

    releases = [released(out / f"runs/speakers-{seed}") for seed in seeds]
    columns = next(iter(releases[0].values()))
    heading("Tier", *columns)
    for tier in releases[0]:
        row(tier, *(spread([figures[tier][column] for figures in releases]) for column in columns))


if __name__ == "__main__":
    main()
