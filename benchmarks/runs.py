"""Emulated runs that are kept, so that an interrupted benchmark resumes. A run whose inputs have changed is redone."""

import argparse
import sys
from pathlib import Path
from statistics import fmean

import tierfed
from tierfed_broker import Status, read_status
from tierfed_broker.cli.progress import ProgressLines
from tierfed_emulator import emulate
from tierfed_emulator.emulation import expected_origin
from tierfed_emulator.runs.exports import Exports
from tierfed_emulator.runs.origin import read_origin

ROOT = Path(__file__).parents[1]
UPLOADS_ONLY = ("compress={density=0.02,bits=4,download_bits=32,min_values=1,adapt=false}",)
"""For benchmarks of other things than compression, so that its defaults do not move them."""
TRAINED_ONLY = ("train.refit=false", "train.gradient_rounds=false")
"""Likewise, these keep to local steps and the trained head."""
RATES = {
    "activity/job.toml": ("train.lr=0.4", "train.schedule=cosine"),
    "bearings/job.toml": ("train.lr=0.3", "train.schedule=cosine"),
    "bearings/split.toml": ("train.lr=0.05", "train.schedule=cosine"),
    "cifar10/job.toml": ("train.lr=0.1",),
    "mnist/job.toml": ("train.lr=0.01", "train.schedule=step"),
    "text/small.toml": ("train.lr=0.1", "train.schedule=cosine"),
}
"""And these fix each example's learning rate: as its paper has it, or as it was chosen on validation data."""


def options(purpose: str, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=purpose)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/benchmarks" / name, help="where runs are kept")
    return parser


def files(folder: Path, suffix: str = "npz") -> list[str]:
    return [f"data.{part}='{folder.resolve() / part}.{suffix}'" for part in ("train", "test")]


def run(job: str, settings: list[str], out: Path, may_fail: bool = False, by_default: bool = False) -> Status:
    """Run an example. Unless that is `by_default`, it has the rate in `RATES` and keeps its trained head."""
    if not by_default:
        settings = [*RATES.get(job, ()), *TRAINED_ONLY, *settings]
    ends = ("done", "failed") if may_fail else ("done",)
    loaded = tierfed.load_job(ROOT / "examples" / job, settings)
    bundles: Exports = {}
    if read_origin(out) != expected_origin(loaded, bundles) or read_status(out).phase not in ends:
        print(f"Running {out}", file=sys.stderr)
        emulate(loaded, out, bundles=bundles, overwrite=True, progress=ProgressLines())
    status = read_status(out)
    if status.phase not in ends:
        sys.exit(f"{out}: {status.note}")
    return status


def spread(values: list[float]) -> str:
    return f"{fmean(values):,.1f} ({min(values):,.1f} to {max(values):,.1f})"


def heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
