"""Export's estimate of an agent's memory against the peak of real agents, and whether `--memory` holds. Linux only.

Each case is a whole job, with a gateway and its agents as processes on loopback: the census, three rounds, the passes
that finish each tier, their evaluation, and the download of the finished model. One more agent keeps to the narrow
tier, since a mixed fleet gives the wide agents more to do.
"""

import shutil
import sys
from contextlib import ExitStack, closing
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fleets import TIERFED, Process, free_port, listening, settings, wait_for
from runs import heading, options, row
from tierfed.bundle import Bundle
from tierfed.card import MAIN
from tierfed.job import Job
from tierfed.schema import Schema
from tierfed.workload import agent_peak
from tierfed_broker import read_status

CLASSES = 10
SAMPLES = 120
MOST_OVER = 1.25
ZOO = "tierfed_export.zoo"
LSTM = f"{Path(__file__).parent}/published_models/sensors.py:DeepConvLstm"
MODELS = {
    "Tiny MLP": {"build": f"{ZOO}:mlp", "input": [64]},
    "MLP": {"build": f"{ZOO}:mlp", "input": [1000], "args": {"hidden": [3000, 3000]}},
    "Small MLP": {"build": f"{ZOO}:mlp", "input": [256], "args": {"hidden": [1024, 720]}},
    "CNN": {"build": f"{ZOO}:cnn", "input": [1, 28, 28]},
    "ResNet-18": {"build": f"{ZOO}:resnet18", "input": [3, 32, 32]},
    "ResNet-18, frozen": {"build": f"{ZOO}:resnet18", "input": [3, 32, 32], "freeze": ["0", "[1-8].*"]},
    "MobileNetV1": {"build": f"{ZOO}:mobilenet_v1", "input": [3, 96, 96]},
    "DeepConvLSTM": {"build": LSTM, "input": [9, 64]},
    "Transformer": {"build": f"{ZOO}:transformer", "input": [64], "task": "next-token", "vocabulary": 2000},
}
SHORT = ("rounds=3", "train.steps=2", "train.norm_samples=64", "round.deadline=900", "round.evaluate_every=2")


class Case(NamedTuple):
    model: str
    remark: str = ""
    keys: tuple[str, ...] = ()
    tier: str = "large"
    agents: int = 1
    is_skewed: bool = False
    """Each agent then has classes of its own, so that the job takes gradient rounds."""


CASES = (
    Case("Tiny MLP"),
    Case("Small MLP"),
    Case("Small MLP", "secure aggregation", ("privacy.secure_aggregation=true",), agents=3),
    Case("MLP"),
    Case("MLP", "half the width", tier="small"),
    Case("MLP", "Adam", ("train.optimizer=adam",)),
    Case("MLP", "gradient rounds", agents=2, is_skewed=True),
    Case("MLP", "secure aggregation", ("privacy.secure_aggregation=true",), agents=3),
    Case("MLP", "no compression", ("compress={density=1,bits=32}",)),
    Case("CNN"),
    Case("CNN", "batch 96", ("train.batch=96",)),
    Case("ResNet-18", "batch 8", ("train.batch=8",)),
    Case("ResNet-18, frozen"),
    Case("MobileNetV1"),
    Case("DeepConvLSTM"),
    Case("Transformer", "Adam", ("train.optimizer=adam",)),
)


def exported(name: str, out: Path) -> Path:
    """Return the folder of a model's bundle."""
    folder = out / "bundles" / name
    if not folder.exists():
        from tierfed_export import export

        model = MODELS[name] if "task" in MODELS[name] else MODELS[name] | {"classes": CLASSES}
        export(Job(name="memory", model=model, tiers={"large": 1.0, "small": 0.5})).save(folder)
    return folder


def write_samples(path: Path, schema: Schema, classes: np.ndarray, seed: int) -> int:
    """Write samples that are easily learnt, so that a model is handed out. Return the bytes that they take."""
    rng = np.random.default_rng(seed)
    y = rng.choice(classes, SAMPLES)
    if schema.has_tokens:
        np.savez(path, x=(y[:, None] + np.arange(schema.input[0] + 1)) % CLASSES)
        return 12 * SAMPLES * schema.input[0]
    centres = np.random.default_rng(0).normal(size=(CLASSES, *schema.input))
    x = (centres[y] + 0.3 * rng.normal(size=(SAMPLES, *schema.input))).astype(np.float32)
    np.savez(path, x=x, y=y)
    return x.nbytes


def run(case: Case, bundle: Path, out: Path, *agent_options: object) -> tuple[float, float, str]:
    """Return the megabytes of the agents' greatest peak and of one's samples, and the tier that the first trained."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    schema = Bundle.load(bundle).card.data
    port = free_port()
    keys = settings(*SHORT, f"round.devices={case.agents + 1}", *case.keys)
    with ExitStack() as stack:

        def start(name: str, *command: object) -> Process:
            process = Process(out / f"{name}.log", [*TIERFED, *command, "--state", out / name])
            return stack.enter_context(closing(process))

        gateway = start("gateway", "broker", bundle, "--listen", f"127.0.0.1:{port}", "--exit-when-done", *keys)
        wait_for(lambda: listening(port))
        agents = []
        for number, own_options in enumerate([*case.agents * [agent_options], ("--tier", "small")]):
            classes = np.arange(CLASSES)[number :: case.agents + 1] if case.is_skewed else np.arange(CLASSES)
            size = write_samples(out / f"{number}.npz", schema, classes, number + 1)
            where = ("--mqtt", f"mqtt://127.0.0.1:{port}", "--data", out / f"{number}.npz")
            agents.append(start(f"agent-{number}", "agent", "--id", f"agent-{number}", *where, *own_options))
        wait_for(lambda: gateway.running.poll() is not None, 1200)
        peak = max(agent.megabytes("VmHWM") for agent in agents[: case.agents])
    status = read_status(out / "gateway")
    if status.phase != "done":
        sys.exit(f"The job did not end; see the logs in {out}")
    return peak, size / 1e6, status.devices["agent-0"].tier


def estimates(case: Case, bundle: Path) -> dict[str, float]:
    """Return the megabytes that export prints for each tier."""
    loaded = Bundle.load(bundle).with_settings(case.keys)
    model = loaded.card.models[MAIN]
    return {tier.name: agent_peak(tier, model, loaded.job) / 1e6 for tier in model.tiers}


def main() -> None:
    parser = options(__doc__, "memory")
    parser.add_argument("--cases", nargs="*", type=int, default=range(len(CASES)), help="by their places in CASES")
    parser.add_argument("--bounded", nargs="*", choices=MODELS, default=["MLP"], help="models to give --memory")
    given = parser.parse_args()
    out = given.out.resolve()
    verdicts = []

    heading("Model", "Weights", "Estimate, MB", "Peak, MB", "Estimate over peak")
    for case in (CASES[place] for place in given.cases):
        bundle = exported(case.model, out)
        estimate = estimates(case, bundle)[case.tier]
        # With memory to spare, a narrow tier's agent would also run the widest forward, to finish it.
        limit = () if case.tier == "large" else ("--memory", ceil(estimate) + 1)
        peak, samples, _ = run(case, bundle, out / "run", "--tier", case.tier, *limit)
        peak -= samples
        weights = Bundle.load(bundle).card.models[MAIN].tier(case.tier).all_parameters
        verdicts.append(peak <= estimate <= MOST_OVER * peak)
        name = ", ".join(filter(None, (case.model, case.remark)))
        row(name, f"{weights:,}", f"{estimate:.0f}", f"{peak:.0f}", f"{estimate / peak:.2f}")

    heading("Model", "`--memory`", "Tier trained", "Peak, MB")
    for model in given.bounded:
        bundle = exported(model, out)
        widest = estimates(Case(model), bundle)["large"]
        for limit in (ceil(widest) + 1, ceil(0.85 * widest)):
            peak, _, tier = run(Case(model), bundle, out / "run", "--memory", limit)
            verdicts.append(peak <= limit)
            row(model, limit, tier, f"{peak:.0f}")
    if not all(verdicts):
        sys.exit(f"\n{verdicts.count(False)} of {len(verdicts)} are out of bounds.")


if __name__ == "__main__":
    main()
