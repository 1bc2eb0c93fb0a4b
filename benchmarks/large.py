"""What a large model costs a real gateway and its agents in memory, disk writes and CPU, beside the last release."""

import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

import released
from fleets import TIERFED, bytes_written, cpu_seconds, free_port, listening, proc_field, settings, wait_for
from runs import heading, options, row

PARTS = ("memory", "costs", "skew")
INPUTS = 784
CLASSES = 10
HIDDEN = {"tiny": 8, "million": 680, "twelve": 3090}
"""The units of each of the two hidden layers."""
BATCH = 32
STEPS = 16
MORE_STEPS = 80
AGENTS = 2
PLAIN_ROUNDS = ((3, 9), (12, 19))
"""Between these rounds the devices only train. After every tenth they also score each tier."""
ALL_ROUNDS = (3, 23)
SKEWS = {
    "Half of the classes on each device": (AGENTS, CLASSES // AGENTS),
    "One class on each of ten, so gradient rounds": (CLASSES, 1),
}
"""The number of agents, and of the classes that each has."""
MODEL = """
from torch import nn
def build(width):
    units = round({hidden} * width)
    hidden = [nn.Linear({inputs}, units), nn.ReLU(), nn.Linear(units, units), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(units, {classes}))
"""
JOB = f"""
name = "large"
[model]
build = "model.py:build"
input = [{INPUTS}]
classes = {CLASSES}
[tiers]
large = 1.0
medium = 0.5
small = 0.25
[train]
batch = {BATCH}
steps = {STEPS}
[round]
deadline = 600
"""


@dataclass
class Usage:
    """What one process took: its peak over the whole job, and what it had spent by the end of each round."""

    peak: int
    spent: dict[int, np.ndarray]

    def each_round(self, *spans: tuple[int, int]) -> np.ndarray:
        """The mean bytes written and CPU seconds of the rounds in these spans."""
        total = sum(self.spent[last] - self.spent[first] for first, last in spans)
        return total / sum(last - first for first, last in spans)


def weights_of(size: str) -> int:
    hidden = HIDDEN[size]
    return (INPUTS + 1) * hidden + (hidden + 1) * hidden + (hidden + 1) * CLASSES


def write_data(out: Path, agents: int = AGENTS, classes_each: int = CLASSES) -> None:
    """Each class is a cloud around a point of its own. The clouds overlap, so that the loss does not vanish."""
    rng = np.random.default_rng(0)
    centres = rng.normal(scale=0.08, size=(CLASSES, INPUTS))
    out.mkdir(parents=True, exist_ok=True)
    for agent in range(agents):
        y = rng.permutation((agent * classes_each + np.arange(4096) % classes_each) % CLASSES)
        np.savez(out / f"{agent}.npz", x=(centres[y] + rng.normal(size=(len(y), INPUTS))).astype(np.float32), y=y)


def export(out: Path, size: str, environment: dict[str, str]) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    if not (out / "bundle").exists():
        (out / "model.py").write_text(MODEL.format(hidden=HIDDEN[size], inputs=INPUTS, classes=CLASSES))
        (out / "job.toml").write_text(JOB)
        command = [*TIERFED, "export", out / "job.toml", "--out", out / "bundle"]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    return out / "bundle"


def run(bundle: Path, data: Path, environment: dict[str, str], rounds: int, *keys: str) -> tuple[Usage, Usage]:
    """Run a whole job, with a widest-tier agent for each data file. Return the gateway's usage, and an agent's."""
    agents = len(list(data.glob("*.npz")))
    out = bundle.with_name("run")
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    port = free_port()
    with ExitStack() as stack:

        def start(name: str, *command: object) -> int:
            log = stack.enter_context((out / f"{name}.log").open("w"))
            arguments = [*TIERFED, *map(str, command), "--state", out / name]
            process = stack.enter_context(subprocess.Popen(arguments, stdout=log, stderr=log, env=environment))
            stack.callback(process.kill)
            return process.pid

        def logged(pattern: str) -> None:
            wait_for(lambda: re.search(pattern, (out / "gateway.log").read_text()), 900)

        overrides = settings(f"rounds={rounds}", f"round.devices={agents}", *keys)
        pids = [start("gateway", "broker", bundle, "--listen", f"127.0.0.1:{port}", *overrides)]
        wait_for(lambda: listening(port))
        for agent in range(agents):
            where = ("--mqtt", f"mqtt://127.0.0.1:{port}", "--data", data / f"{agent}.npz")
            pids.append(start(f"agent-{agent}", "agent", "--id", f"agent-{agent}", "--tier", "large", *where))
        marks = {}
        for number in range(1, rounds):
            logged(rf"round +{number}/")
            marks[number] = [np.array([bytes_written(pid), cpu_seconds(pid)]) for pid in pids]
        logged("The job is done")
        for agent in range(agents):
            wait_for(lambda agent=agent: any((out / f"agent-{agent}/models").glob("*.onnx")), 900)
        peaks = [1024 * proc_field(pid, "status", "VmHWM") for pid in pids]
    gateway = Usage(peaks[0], {number: mark[0] for number, mark in marks.items()})
    return gateway, Usage(max(peaks[1:]), {number: np.mean(mark[1:], axis=0) for number, mark in marks.items()})


def memory(out: Path, data: Path, environment: dict[str, str]) -> dict[str, float]:
    """Idle is the peak in the same job with a tiny model."""
    idle, full = (run(export(out / size, size, environment), data, environment, 6) for size in ("tiny", "twelve"))
    return {
        f"{who}: peak above idle at 12 million weights, bytes a weight": (busy.peak - calm.peak) / weights_of("twelve")
        for who, calm, busy in zip(("Gateway", "Agent"), idle, full, strict=True)
    }


def costs(out: Path, data: Path, environment: dict[str, str]) -> dict[str, float]:
    """The time of training is what more steps add to a round, so it is measured alike in any version."""
    bundle = export(out / "million", "million", environment)
    gateway, agent = run(bundle, data, environment, 24)
    _, longer = run(bundle, data, environment, 10, f"train.steps={MORE_STEPS}")
    _, added = longer.each_round(PLAIN_ROUNDS[0]) - agent.each_round(PLAIN_ROUNDS[0])
    training = STEPS * added / (MORE_STEPS - STEPS)
    figures = {}
    for who, usage in (("Gateway", gateway), ("Agent", agent)):
        written, cpu_with_scoring = usage.each_round(ALL_ROUNDS)
        _, cpu = usage.each_round(*PLAIN_ROUNDS)
        figures[f"{who}: written in a round, bytes a weight"] = written / weights_of("million")
        figures[f"{who}: CPU in a round, ms"] = 1e3 * cpu
        figures[f"{who}: the same with its share of the scoring, ms"] = 1e3 * cpu_with_scoring
    figures["Agent: training's share of a round's CPU, %"] = 100 * training / cpu
    figures["The same with the scoring, %"] = 100 * training / cpu_with_scoring
    return figures


def skewed_memory(out: Path, environment: dict[str, str]) -> None:
    heading("Peak above idle at 12 million weights, bytes a weight", "Gateway", "Agent")
    for title, (agents, classes_each) in SKEWS.items():
        data = out / f"skewed-{agents}"
        write_data(data, agents, classes_each)
        row(title, *(f"{peak:.1f}" for peak in memory(out, data, environment).values()))


def main() -> None:
    versions = released.environments()
    parser = options(__doc__, "large")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--versions", nargs="+", choices=versions, default=list(versions))
    parser.add_argument("--turns", type=int, default=3, help="the costs are the median of so many runs")
    given = parser.parse_args()
    out = given.out.resolve()
    write_data(out)
    if {"memory", "costs"} & set(given.only):
        heading("", *given.versions)
    for measure, turns in ((memory, 1), (costs, given.turns)):
        if measure.__name__ not in given.only:
            continue
        results = {name: [] for name in given.versions}
        for name in turns * given.versions:
            print(f"Measuring the {measure.__name__} of {name}", file=sys.stderr)
            results[name].append(measure(out / name, out, versions[name]))
        for figure in results[given.versions[0]][0]:
            row(figure, *(f"{median(turn[figure] for turn in results[name]):.1f}" for name in results))
    if "skew" in given.only:
        skewed_memory(out / "Now", versions["Now"])


if __name__ == "__main__":
    main()
