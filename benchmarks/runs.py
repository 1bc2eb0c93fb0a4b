"""Emulated runs that are kept, so that an interrupted benchmark resumes. A run whose inputs have changed is redone."""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from msgspec import json

import tierfed
from tierfed.boards import BOARDS, Board
from tierfed.util.atomic_write import write_atomically
from tierfed_broker import Status, read_status
from tierfed_emulator import emulate
from tierfed_emulator.emulation import expected_origin
from tierfed_emulator.runs.exports import Exports
from tierfed_emulator.runs.origin import read_origin

ROOT = Path(__file__).parents[1]
BUNDLES: Exports = {}
"""What this process has exported so far, for later runs of the same model."""
_ENDS = ("done", "failed")


class _TooCostly(Exception):
    """Stops a tuning trial that can no longer be the best."""


def options(purpose: str, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=purpose)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/benchmarks" / name, help="where runs are kept")
    return parser


def files(folder: Path, suffix: str = "npz") -> list[str]:
    return [f"data.{part}='{folder.resolve() / part}.{suffix}'" for part in ("train", "test")]


def side_by_side() -> ProcessPoolExecutor:
    """Return a pool with a process for each core. Emulated figures do not depend on the machine's load."""
    os.environ["OMP_NUM_THREADS"] = "1"
    return ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))


def run(job: str, settings: list[str], out: Path, may_fail: bool = False) -> Status:
    """Run an example in the folder `out`, unless that already holds this very run."""
    ends = _ENDS if may_fail else ("done",)
    loaded = tierfed.load_job(ROOT / "examples" / job, settings)
    if read_origin(out) != expected_origin(loaded, BUNDLES) or read_status(out).phase not in ends:
        _emulate(loaded, out)
    status = read_status(out)
    if status.phase not in ends:
        raise SystemExit(f"{out}: {status.note}")
    return status


def trial(
    job: tierfed.Job,
    out: Path,
    give_up: Callable[[Status], bool] = lambda _: False,
    boards: Mapping[str, Board] = BOARDS,
) -> Status:
    """Run a job in a folder under `out` that is named after its inputs. It is cut short once `give_up` says so."""

    def watch(status: Status) -> None:
        if give_up(status) and not status.reached and status.phase not in _ENDS:
            write_atomically(kept, status.to_json().encode())
            raise _TooCostly

    folder = out / expected_origin(job, BUNDLES, boards).name
    kept = folder.with_suffix(".json")
    status = json.decode(kept.read_bytes(), type=Status) if kept.exists() else None
    if not status or not (status.phase in _ENDS or give_up(status)):
        with suppress(_TooCostly):
            write_atomically(kept, _emulate(job, folder, progress=watch, boards=boards).to_json().encode())
    return json.decode(kept.read_bytes(), type=Status)


def _emulate(job: tierfed.Job, out: Path, **keys: object) -> Status:
    """Emulate on every core, or on one if this process is itself one of a pool."""
    print(f"Running {out}", file=sys.stderr)
    workers = 1 if multiprocessing.parent_process() else None
    return emulate(job, out, bundles=BUNDLES, overwrite=True, workers=workers, report=False, **keys)


def spread(values: list[float]) -> str:
    return f"{fmean(values):,.1f} ({min(values):,.1f} to {max(values):,.1f})"


def heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
