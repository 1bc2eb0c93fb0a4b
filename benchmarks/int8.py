"""What int8 costs each tier, calibrated on samples and on the ranges that the devices gathered.

With no runs named, it takes those that benchmarks/activity.py left, and the activity data.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from datasets import DATA
from runs import ROOT, heading, row
from tierfed.catalog import ModelFile
from tierfed_release import release

Pair = tuple[ModelFile, ModelFile]
"""A tier's float file and its int8 one."""


def measure(run: Path, test: Path, samples: Path | None) -> dict[str, Pair]:
    print(f"Releasing {run}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as out:
        done = release(run, out, formats=["tflite", "tflite-int8"], test=test, calibrate=samples)
    for skip in done.skipped:
        sys.exit(f"{run} has no {skip.format} for {skip.tier}: {skip.reason}")
    if any("the test data's inputs" in note for note in done.notes):
        sys.exit(f"{run}: the devices gathered no ranges, so int8 was calibrated on the test data")
    print(*done.notes, sep="\n", file=sys.stderr)
    files = {(file.tier, file.format): file for file in done.files}
    return {tier: (files[tier, "tflite"], files[tier, "tflite-int8"]) for tier, _ in files}


def summary(pairs: list[Pair]) -> list[str]:
    lost = [100 * (plain.score.accuracy - small.score.accuracy) for plain, small in pairs]
    sides = list(zip(*pairs, strict=True))
    return [
        *(f"{fmean(file.size for file in side) / 1e3:,.1f}" for side in sides),
        *(f"{100 * fmean(file.score.accuracy for file in side):.2f}" for side in sides),
        f"{fmean(lost):.2f}",
        f"{max(lost):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="*", metavar="STATE_OR_RUN")
    parser.add_argument("--test", type=Path, default=DATA / "har/test.npz")
    parser.add_argument("--calibrate", type=Path, default=DATA / "har/train.npz")
    given = parser.parse_args()
    runs = given.runs or sorted(ROOT.glob("runs/benchmarks/activity/compressed-*"))
    if not runs:
        parser.error("name finished runs, or run benchmarks/activity.py first")
    heading("Ranges from", "Tier", "Float, kB", "Int8, kB", "Float, %", "Int8, %", "Points lost, mean", "Worst")
    for origin, samples in {"Devices": None, "Samples": given.calibrate}.items():
        tiers: dict[str, list[Pair]] = defaultdict(list)
        for run in runs:
            for tier, pair in measure(run, given.test, samples).items():
                tiers[tier].append(pair)
        for tier, pairs in tiers.items():
            row(origin, tier, *summary(pairs))


if __name__ == "__main__":
    main()
