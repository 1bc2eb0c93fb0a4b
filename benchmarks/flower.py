"""tierfed against Flower 1.42, on the same models, data and devices. Runs are kept in --out, so it resumes.

Each side's device software is installed in a venv under --out. On Linux, PyPI's torch is a CUDA build of several GB,
which is unfair to Flower: have pip find the CPU build, as with PIP_EXTRA_INDEX_URL or PIP_FIND_LINKS.
"""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, median

from datasets import require
from runs import ROOT, heading, options, row
from search import described
from versus import sides, tuning
from versus.scenarios import HERE, SCENARIOS, Scenario
from versus.sides import Figures
from versus.venvs import install, installed_bytes

FLOWER = ("flwr==1.42.0", "torch==2.13.0")
SIDES = {"tierfed": sides.run_tierfed, "start_client": sides.run_long_lived, "SuperNode": sides.run_supernodes}
FLOWER_TENSORS = (1, 10, 25)
"""Its speed depends on how the million weights are divided, and it gets the best of these."""
MERGE_TURNS = 5


def checkout_digest() -> str:
    """Return a digest of tierfed's source, so that a kept run of other code is done again."""
    files = sorted(path for folder in ("sdk", "export", "broker", "devices") for path in (ROOT / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def kept_run(side: str, programs: Path, scenario: Scenario, seed: int, out: Path) -> Figures:
    inputs = [checkout_digest(), *scenario.settings(seed)] if side == "tierfed" else [*FLOWER, scenario.plan(seed)]
    kept = out / "figures.json"
    if not kept.exists() or json.loads(kept.read_text())["inputs"] != inputs:
        print(f"Running {out}", file=sys.stderr)
        scenario.lay_out(out, seed)
        figures = SIDES[side](programs, scenario, seed, out)
        if figures.updates != scenario.rounds * scenario.devices:
            sys.exit(f"not every device trained in every round; see the logs in {out}")
        kept.write_text(json.dumps({"inputs": inputs, "figures": asdict(figures)}, indent=1))
    return Figures(**json.loads(kept.read_text())["figures"])


def ranged(values: list[float], digits: int, middle: Callable = fmean) -> str:
    return f"{middle(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def job_table(scenario: Scenario, runs: dict[str, list[Figures]]) -> None:
    """Print a column for each side. Each of Flower's costs is followed by its mean over tierfed's."""

    def line(name: str, digits: int, figure: Callable[[Figures], float], is_cost: bool = True) -> None:
        ours, *theirs = ([figure(run) for run in seeds] for seeds in runs.values())
        cells = [ranged(ours, digits)]
        for values in theirs:
            cells += [ranged(values, digits), f"{fmean(values) / fmean(ours):.1f}" if is_cost else ""]
        row(name, *cells)

    rivals = [title for side in runs if side != "tierfed" for title in (f"Flower, {side}", "Times")]
    heading(scenario.title, "tierfed", *rivals)
    line("Accuracy, %", 1, lambda run: 100 * run.accuracy, is_cost=False)
    line("A device's peak memory, MB", 0, lambda run: run.memory / 1e6)
    line("All bytes, both ways, MB", 2, lambda run: run.all_bytes / 1e6)
    line("Wall time, s", 1, lambda run: run.wall)
    line("A device's CPU, s", 1, lambda run: run.cpu / scenario.devices)
    line("Of that, training, %", 0, lambda run: 100 * run.training / run.cpu, is_cost=False)
    export = fmean(run.export for run in runs["tierfed"])
    print(f"\nExport takes {export:.1f} s of tierfed's wall time.", end=" ")
    print(f"Flower has {described(scenario.flower)}, and tierfed {described(scenario.tierfed) or 'its defaults'}.")


def merge_table(flower: Path) -> None:
    """The sides take turns, so that noise hits both. Each figure is the median of the turns, with their range."""
    ways = {f"flower {tensors}": flower / "python" for tensors in FLOWER_TENSORS}
    ways |= dict.fromkeys(("tierfed 1", "tierfed 0.01"), sys.executable)
    environment = os.environ | sides.FLOWER_ENVIRONMENT | {"OPENBLAS_NUM_THREADS": "1"}
    milliseconds = {way: [] for way in ways}
    megabytes = {}
    for way, python in MERGE_TURNS * [*ways.items()]:
        found = json.loads(subprocess.check_output([python, HERE / "merge.py", *way.split()], env=environment))
        milliseconds[way].append(1e3 * found["seconds"])
        megabytes[way] = found["memory"] / 1e6
    best = min((f"flower {tensors}" for tensors in FLOWER_TENSORS), key=lambda way: median(milliseconds[way]))
    heading("Merging 100 updates of a million weights", "CPU, ms", "Times as fast", "Peak memory, MB")
    titles = {best: "Flower, dense", "tierfed 1": "tierfed, dense", "tierfed 0.01": "tierfed, the top 1% at 2 bits"}
    for way, title in titles.items():
        times = median(milliseconds[best]) / median(milliseconds[way])
        row(title, ranged(milliseconds[way], 1, median), f"{times:.1f}", f"{megabytes[way]:.0f}")


def main() -> None:
    parser = options(__doc__, "flower")
    parser.add_argument("--only", nargs="+", choices=[*SCENARIOS, "merge"], default=[*SCENARIOS, "merge"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--against", nargs="*", choices=list(SIDES)[1:], help="only these ways to run Flower")
    parser.add_argument("--rounds", type=int, help="in place of each job's own, for a quick look")
    parser.add_argument("--tune", action="store_true", help="choose each side's settings on validation data instead")
    given = parser.parse_args()
    scenarios = {name: SCENARIOS[name] for name in given.only if name != "merge"}
    if scenarios:
        require("har", "mnist", "bearings")
    out = given.out.resolve()
    flower = install(out / "flower-venv", *FLOWER)
    if any(flower.parent.glob("lib/*/site-packages/nvidia")):
        sys.exit(f"pip gave Flower a CUDA build of torch; delete {flower.parent}, and see --help")
    if given.tune:
        for name, scenario in scenarios.items():
            tuning.tune(flower, scenario, out / name / "tuning")
        return
    if scenarios:
        agent = install(out / "agent-venv", f"{ROOT}[agent]")
        ours, theirs = (installed_bytes(programs) / 1e6 for programs in (agent, flower))
        print(f"A device installs {ours:,.0f} MB for tierfed, and {theirs:,.0f} MB for Flower and torch.")
    for name, scenario in scenarios.items():
        scenario = replace(scenario, rounds=given.rounds or scenario.rounds)
        runs = {side: [] for side in ("tierfed", *(scenario.against if given.against is None else given.against))}
        for seed in given.seeds:  # The sides take turns, so that a slow spell of the machine hits them all.
            for side, found in runs.items():
                programs = agent if side == "tierfed" else flower
                found.append(kept_run(side, programs, scenario, seed, out / name / f"{side}-{seed}"))
        job_table(scenario, runs)
    if "merge" in given.only:
        merge_table(flower)


if __name__ == "__main__":
    main()
