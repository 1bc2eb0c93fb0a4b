"""tierfed against Flower 1.42's deployment runtime, on the same model, data and devices.

Each side's device software is installed in a venv under --out. On Linux, PyPI's torch is a CUDA build of several GB,
which is unfair to Flower: have pip find the CPU build, as with PIP_EXTRA_INDEX_URL or PIP_FIND_LINKS.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

import tierfed
from datasets import DATA
from runs import ROOT, heading, options, row
from versus import sides
from versus.venvs import install, installed_bytes

FLOWER = ("flwr==1.42.0", "torch==2.13.0")
FLOWER_TENSORS = (1, 10, 25)
"""Its speed depends on how the million weights are divided, and it gets the best of these."""
MERGE_TURNS = 3


class Ratio(NamedTuple):
    name: str
    flower: float
    tierfed: float

    @property
    def times(self) -> float:
        return self.flower / self.tierfed


def merges(flower: Path) -> dict[str, dict[str, float]]:
    ways = {f"flower {tensors}": flower / "python" for tensors in FLOWER_TENSORS}
    ways |= dict.fromkeys(("tierfed 1", "tierfed 0.01"), sys.executable)
    environment = os.environ | sides.FLOWER_ENVIRONMENT | {"OPENBLAS_NUM_THREADS": "1"}
    found = {}
    for way, python in MERGE_TURNS * [*ways.items()]:
        printed = subprocess.check_output([python, sides.HERE / "merge.py", *way.split()], env=environment)
        found.setdefault(way, []).append(json.loads(printed))
    return {
        way: {name: median(figures[name] for figures in turns) for name in turns[0]} for way, turns in found.items()
    }


def measure(out: Path, keys: list[str]) -> dict:
    print("Installing", file=sys.stderr)
    programs = {
        "flower": install(out / "flower-venv", *FLOWER),
        "tierfed": install(out / "agent-venv", f"{ROOT}[agent]"),
    }
    if any(programs["flower"].parent.glob("lib/*/site-packages/nvidia")):
        sys.exit(f"pip gave Flower a CUDA build of torch; delete {out / 'flower-venv'}, and see --help")
    job = tierfed.load_job(sides.lay_out(DATA / "har", out / "job"), keys)
    files = sides.share_out(DATA / "har", out / "job", job.round.devices)
    found = {"rounds": job.rounds}
    for side, run in (("tierfed", sides.run_tierfed), ("flower", sides.run_flower)):
        print(f"Running {side}", file=sys.stderr)
        found[side] = asdict(run(programs[side], job, files)) | {"installed": installed_bytes(programs[side])}
        if found[side]["updates"] != job.rounds * len(files):
            sys.exit(f"not every device of {side} trained in every round; see the logs in {out / 'job' / side}")
    print("Merging", file=sys.stderr)
    return found | {"merges": merges(programs["flower"])}


def ratios(found: dict) -> list[Ratio]:
    def both(name: str, unit: float) -> tuple[float, float]:
        return found["flower"][name] / unit, found["tierfed"][name] / unit

    merged = found["merges"]
    seconds, memory = (min(merged[f"flower {n}"][name] for n in FLOWER_TENSORS) for name in ("seconds", "memory"))
    dense = merged["tierfed 1"]
    sparse = merged["tierfed 0.01"]
    return [
        Ratio("Device: peak memory, MB", *both("memory", 1e6)),
        Ratio("Device: installed size, MB", *both("installed", 1e6)),
        Ratio("Device: CPU a round, ms", *both("cpu", found["rounds"] / 1e3)),
        Ratio("Updates, kB", *both("update_bytes", 1e3)),
        Ratio("All bytes both ways, kB", *both("all_bytes", 1e3)),
        Ratio("Merging dense updates, ms", 1e3 * seconds, 1e3 * dense["seconds"]),
        Ratio("Merging dense updates, MB", memory / 1e6, dense["memory"] / 1e6),
        Ratio("Merging top-1% against dense, ms", 1e3 * seconds, 1e3 * sparse["seconds"]),
        Ratio("The whole job, s", *both("wall", 1)),
    ]


def main() -> None:
    parser = options(__doc__, "flower")
    parser.add_argument("--rounds", type=int, help="in place of those of versus/job.toml")
    parser.add_argument("--seed", type=int)
    given = parser.parse_args()
    if not (DATA / "har/train.npz").is_file():
        parser.error("set TIERFED_DATA to a folder whose har/ holds train.npz and test.npz")
    out = given.out.resolve()
    found = measure(out, [f"{key}={value}" for key in ("rounds", "seed") if (value := vars(given)[key]) is not None])
    (out / "figures.json").write_text(json.dumps(found, indent=1))
    flower = found["flower"]
    ours = found["tierfed"]
    table = ratios(found)
    heading("", "Flower", "tierfed", "Times less")
    row("Accuracy, %", f"{100 * flower['accuracy']:.1f}", f"{100 * ours['accuracy']:.1f}", "")
    for comparison in table:
        row(comparison.name, f"{comparison.flower:,.0f}", f"{comparison.tierfed:,.0f}", f"{comparison.times:.1f}")
    print(f"\nFlower's training loop takes {1e3 * flower['steps_cpu'] / found['rounds']:,.0f} ms of its CPU a round.")
    print(f"Export takes {ours['export']:.0f} s of tierfed's job.")


if __name__ == "__main__":
    main()
