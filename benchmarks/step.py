"""A whole training step on one thread: the agent's `sgd` against eager torch, taking turns, by CPU time.

Both gather a batch, find its gradient, clip it, and step with momentum and weight decay, at the job's defaults.
Each width is exported as the only tier, so neither side has a Scaler, and neither keeps running norm statistics.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, islice
from math import ceil, inf
from statistics import median
from time import process_time

import msgspec
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from runs import heading, row
from tierfed.bundle import Bundle
from tierfed.card import MAIN
from tierfed.data import Dataset
from tierfed.digests import digest
from tierfed.job import Job
from tierfed.protocol.messages import Task
from tierfed.training.batches import epoch
from tierfed.training.feeds import labels_held
from tierfed.util.arrays import Floats
from tierfed.util.onnx_session import Session
from tierfed_agent.hardware.interface import Readings
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.meter import Meter
from tierfed_agent.tasks.train import sgd
from tierfed_export import export
from tierfed_export.model import user_code
from tierfed_export.model.instantiate import build_modules

SAMPLES = 320
TURNS = 5
TURN_SECONDS = 0.12
FEWEST_STEPS = 4


@dataclass(frozen=True)
class Case:
    model: str
    width: float
    input: tuple[int, ...]
    outputs: int
    batch: int
    target: float = 1.3
    """The least speed-up. The default is for models under 30,000 parameters."""

    def job(self) -> Job:
        tokens = {"task": "next-token", "vocabulary": self.outputs}
        model = {"build": f"tierfed_export.zoo:{self.model}", "input": self.input}
        model |= tokens if self.model == "transformer" else {"classes": self.outputs}
        return Job(name="step", model=model, tiers={"only": self.width}, train={"batch": self.batch})


# The shapes and batches are those of the examples, where there is one. Each family includes about its widest small
# model, where arithmetic outweighs torch's overhead the most.
CASES = (
    Case("mlp", 1, (1, 8, 8), 10, 16),
    Case("mlp", 1 / 4, (6, 128), 6, 32),
    Case("sensor", 1 / 8, (6, 128), 6, 32),
    Case("sensor", 0.72, (6, 128), 6, 32),
    Case("keywords", 1 / 4, (1, 8000), 10, 32),
    Case("keywords", 1, (1, 8000), 10, 32),
    Case("cnn", 1 / 16, (1, 28, 28), 10, 10),
    Case("cnn", 1 / 8, (1, 28, 28), 10, 10),
    Case("transformer", 3 / 32, (32,), 65, 8),
    Case("resnet18", 3 / 64, (3, 32, 32), 10, 10),
    Case("resnet18", 1, (3, 32, 32), 10, 10, target=0.6),
)


class Mains:
    """Hardware with no battery, which never stops a task."""

    def read(self) -> Readings:
        return Readings()

    def battery(self) -> None:
        return None

    def clock(self) -> float:
        return process_time()

    def worked(self, operations: int) -> None:
        """Real hardware has already spent the time."""


def make_lesson(bundle: Bundle) -> TaskContext:
    schema = bundle.card.data
    model = bundle.card.models[MAIN]
    train = bundle.job.train
    weights = bundle.weights[MAIN]
    (tier,) = model.tiers
    rng = np.random.default_rng(0)
    if schema.has_tokens:
        x, y = rng.integers(schema.outputs, size=(2, SAMPLES, *schema.input))
    else:
        x = rng.normal(size=(SAMPLES, *schema.input))
        y = rng.integers(schema.outputs, size=SAMPLES)
    data = Dataset(x.astype(np.float32), y)
    session = Session(bundle.graph(tier, "train"), threads=1)
    task = Task(
        id="step",
        kind="train",
        model=MAIN,
        version=0,
        tier=tier.name,
        weights=digest(weights.tobytes()),
        size=weights.nbytes,
        seconds=inf,
        seed=0,
        batch=train.batch,
        reserve=0,
        lr=train.lr,
        momentum=train.momentum,
        decay=train.weight_decay,
        clip=train.clip,
    )
    labels = labels_held(schema, data)
    meter = Meter(Mains(), task.reserve, task.seconds)
    return TaskContext(task, model, schema, weights, data, np.arange(SAMPLES), labels, lambda *_: session, meter)


def in_agent(context: TaskContext, steps: int) -> Floats:
    return sgd(replace(context, task=msgspec.structs.replace(context.task, steps=steps))).weights


def in_torch(module: nn.Module, context: TaskContext, steps: int) -> Floats:
    """The same task: from the lesson's weights, with fresh momentum, over the same batches."""
    task = context.task
    parameters = list(module.parameters())
    order = np.random.default_rng(context.task.seed)
    nn.utils.vector_to_parameters(torch.tensor(context.weights), parameters)
    optimizer = torch.optim.SGD(parameters, task.lr, task.momentum, weight_decay=task.decay)
    x = torch.from_numpy(context.data.x)
    y = torch.from_numpy(context.data.y)
    x = x.long() if context.schema.has_tokens else x
    batches = chain.from_iterable(epoch(SAMPLES, task.batch, order) for _ in count())
    for rows in map(torch.from_numpy, islice(batches, steps)):
        optimizer.zero_grad()
        functional.cross_entropy(module(x[rows]).flatten(0, -2), y[rows].flatten()).backward()
        nn.utils.clip_grad_norm_(parameters, task.clip)
        optimizer.step()
    return nn.utils.parameters_to_vector(parameters).detach().numpy()


def step_seconds(train: Callable[[int], Floats], steps: int) -> float:
    started = process_time()
    train(steps)
    return (process_time() - started) / steps


def measure(case: Case) -> bool:
    """Print the case's row, and return whether it meets its target."""
    bundle = export(case.job())
    context = make_lesson(bundle)
    with user_code.load(bundle.job, context.schema) as code:
        (module,) = build_modules(code, bundle.job).values()
    torch.func.replace_all_batch_norm_modules_(module)  # The agent keeps no running statistics either.
    sides = partial(in_agent, context), partial(in_torch, module, context)

    ours, theirs = (train(2) - context.weights for train in sides)  # This also warms both up.
    if not context.tier.dropouts and np.linalg.norm(ours - theirs) > 0.05 * np.linalg.norm(theirs):
        sys.exit(f"{case}: the agent and torch take different steps")

    steps = max(FEWEST_STEPS, ceil(TURN_SECONDS / step_seconds(sides[1], 2)))
    turns = [[step_seconds(train, steps) for train in sides] for _ in range(TURNS)]
    ratios = [eager / agent for agent, eager in turns]
    met = median(ratios) >= case.target
    row(
        case.model,
        f"{case.width:g}",
        "x".join(map(str, (case.batch, *case.input))),
        f"{context.tier.parameters:,}",
        *(f"{1e3 * median(side):.3g}" for side in zip(*turns, strict=True)),
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{case.target}, {'met' if met else 'missed'}",
    )
    return met


def main() -> None:
    models = list(dict.fromkeys(case.model for case in CASES))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    chosen = parser.parse_args().models
    torch.set_num_threads(1)
    heading("Model", "Width", "Batch", "Parameters", "Agent, ms", "Torch, ms", "Times as fast", "Target")
    met = [measure(case) for case in CASES if case.model in chosen]
    print(f"\n{sum(met)} of {len(met)} meet their targets.")


if __name__ == "__main__":
    main()
