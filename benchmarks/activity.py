"""Accuracy, bytes and agent memory for examples/activity, on the test people.

Three seeds are emulated, as the job stands and uncompressed. One also runs as a broker and 21 agent processes over
MQTT. Finished runs are kept in --out, so an interrupted benchmark resumes.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from datasets import DATA, require
from runs import ROOT, files, heading, options, row, run, side_by_side, spread
from tierfed import load_job
from tierfed_broker import Status, read_status
from tierfed_emulator.emulation import expected_origin

JOB = "activity/job.toml"
SEEDS = 3
VARIANTS = {"compressed": [], "uncompressed": ["compress.density=1.0", "compress.bits=32"]}


def over_mqtt(data: Path, out: Path) -> tuple[Status, float]:
    """With the largest agent's peak memory."""
    out /= expected_origin(load_job(ROOT / "examples/activity/job.toml", files(data)), {}).name
    if not (out / "memory.json").exists():
        print(f"Running {out}", file=sys.stderr)
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        command = [sys.executable, ROOT / "examples/activity/run_fleet.py", "--data", data, "--out", out]
        with (out / "log").open("w") as log:
            subprocess.run(command, check=True, stdout=log, stderr=log)
    return read_status(out / "state"), max(json.loads((out / "memory.json").read_text()).values())


def figures(status: Status) -> dict[str, float]:
    traffic = status.traffic
    total = status.bytes_up + status.bytes_down
    parts = {
        "Updates": traffic.updates,
        "Norm statistics": traffic.norm,
        "Census and head sums": traffic.sums,
        "Reports": traffic.reports,
        "Weights": traffic.weights,
        "Card and graphs": traffic.graphs,
        "Finished models": traffic.models,
    }
    parts |= {"Other messages": total - sum(parts.values()), "All bytes, both ways": total}
    scores = {f"Accuracy of {tier}, %": 100 * accuracy for tier, accuracy in status.accuracy.items()}
    return scores | {f"{name}, kB": size / 1e3 for name, size in parts.items()}


def main() -> None:
    out = options(__doc__, "activity").parse_args().out
    require("har")
    data = DATA / "har"
    with side_by_side() as pool:
        started = {
            name: [
                pool.submit(run, JOB, [*files(data), f"seed={seed}", *settings], out / f"{name}-{seed}")
                for seed in range(SEEDS)
            ]
            for name, settings in VARIANTS.items()
        }
    runs = {name: [figures(seed.result()) for seed in seeds] for name, seeds in started.items()}
    status, memory = over_mqtt(data, out / "mqtt")
    heading("", *map(str.capitalize, runs), "Over MQTT")
    for figure, real in figures(status).items():
        row(figure, *(spread([figures[figure] for figures in seeds]) for seeds in runs.values()), f"{real:,.1f}")
    print(f"\nThe largest agent peaked at {memory / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
