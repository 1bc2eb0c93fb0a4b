"""How an emulated job's CPU time and memory grow with its devices, its weights and each device's samples.

Every device trains in every round. Each run has a process of its own, and export is left out. Fixed costs flatter the
first tenfold step, so there is a second.
"""

import json
import subprocess
import sys
from pathlib import Path
from time import process_time

import numpy as np

import tierfed
from runs import heading, options, row
from tierfed_emulator import emulate

BASE = {"devices": 5, "weights": 20_000, "samples": 32}
INPUTS = 90
CLASSES = 9
ROUNDS = 5
MODEL = f"""
from torch import nn
def build(width, hidden):
    return nn.Sequential(nn.Linear({INPUTS}, hidden), nn.ReLU(), nn.Linear(hidden, {CLASSES}))
"""
JOB = """
name = "growth"
rounds = {rounds}
model = {{ build = "model.py:build", input = [{inputs}], classes = {classes}, args = {{ hidden = {hidden} }} }}
tiers = {{ whole = 1.0 }}
data = {{ train = "train.npz", test = "test.npz", split = "iid" }}
round = {{ devices = {devices} }}
fleet = [{{ board = "server", count = {devices} }}]
"""


def prepare(out: Path, devices: int, weights: int, samples: int) -> None:
    from tierfed_export import export

    out.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    hidden = weights // (INPUTS + 1 + CLASSES)
    for part, count in (("train", devices * samples), ("test", 200)):
        x = rng.standard_normal((count, INPUTS), np.float32)
        np.savez(out / f"{part}.npz", x=x, y=x[:, :CLASSES].argmax(axis=1))
    (out / "model.py").write_text(MODEL)
    keys = {"rounds": ROUNDS, "inputs": INPUTS, "classes": CLASSES, "hidden": hidden, "devices": devices}
    (out / "job.toml").write_text(JOB.format(**keys))
    export(tierfed.load_job(out / "job.toml")).save(out / "bundle")


def megabytes(which: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(which)) * 1024 / 1e6


def run_here(out: Path) -> None:
    job = tierfed.load_job(out / "job.toml")
    before = megabytes("VmRSS")
    started = process_time()
    bundle = tierfed.Bundle.load(out / "bundle")
    status = emulate(job, out / "run", bundle=bundle, overwrite=True, workers=1, report=False)
    assert [len(entry.devices) for entry in status.history] == [job.round.devices] * ROUNDS, status.note
    print(json.dumps([process_time() - started, megabytes("VmHWM") - before]))


def measure(out: Path, **sizes: int) -> list[float]:
    prepare(out, **BASE | sizes)
    return json.loads(subprocess.check_output([sys.executable, __file__, "--here", "--out", out]))


def main() -> None:
    parser = options(__doc__, "growth")
    parser.add_argument("--here", action="store_true", help="run the job that --out holds, in this process")
    parser.add_argument("--steps", type=int, default=2, help="tenfold steps of each size")
    given = parser.parse_args()
    if given.here:
        run_here(given.out)
        return
    heading("Job", "CPU, s", "Times the step before", "Memory added, MB", "Times the step before")
    base = measure(given.out / "base")
    row(", ".join(f"{size:,} {name}" for name, size in BASE.items()), f"{base[0]:.2f}", "", f"{base[1]:.0f}", "")
    for name, size in BASE.items():
        before = base
        for larger in (size * 10**step for step in range(1, given.steps + 1)):
            seconds, memory = found = measure(given.out / f"{larger}-{name}", **{name: larger})
            cells = f"{seconds:.2f}", f"{seconds / before[0]:.1f}", f"{memory:.0f}", f"{memory / before[1]:.1f}"
            row(f"{larger:,} {name}", *cells)
            before = found


if __name__ == "__main__":
    main()
