"""The device's half of split learning (Gupta and Raskar, 2018): it runs the first layers, and asks for the rest."""

import numpy as np

from tierfed.compression import weight_delta
from tierfed.errors import RunError
from tierfed.protocol.split_learning import SQUARES, Batch, decode_slope
from tierfed.submodels.extraction import frozen
from tierfed.training.feeds import dropout_masks
from tierfed.training.norm_statistics import NormStatistics
from tierfed.training.sgd import SGD
from tierfed.util.arrays import Floats, Indices
from tierfed_agent.tasks.asking import Ask, Asking
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.evaluate import rows_to_measure
from tierfed_agent.tasks.train import DIVERGED, Trained


def train_front(context: TaskContext) -> Asking[tuple[Trained, float]]:
    """And the squared length of the last gradient. Only the gateway knows the loss."""
    tier = context.tier
    noise = np.random.default_rng([context.task.seed, 1])
    forward = context.session(tier, "forward")
    backward = context.session(tier, "train")
    descent = SGD(context.task, context.weights, frozen(context.model, tier))
    steps = 0
    squares = 0.0
    for rows in context.batches():
        if not context.meter.may_continue():
            break
        x = context.inputs(rows, noise)["x"]
        inputs = {"weights": descent.weights, "x": x} | dropout_masks(tier, len(rows), noise)
        (activations,) = forward.run(inputs)
        context.meter.count(len(rows) * tier.infer_operations)
        theirs, slope = decode_slope((yield _ask(context, rows, activations, squares)), len(rows), tier.cut)
        (gradient,) = backward.run(inputs | {"slope": slope})
        descent.step(gradient, squares := theirs + descent.weigh(gradient))
        steps += 1
        context.meter.count(len(rows) * tier.train_operations)
    return Trained(descent.weights, steps, 0.0), squares


def measure_front(context: TaskContext) -> Asking[dict[str, NormStatistics]]:
    """The gateway measures its own layers on the activations."""
    tier = context.tier
    pooled = None
    for rows in rows_to_measure(context, tier):
        activations, *norm = context.session(tier, "norm").run({"weights": context.weights, "x": context.data.x[rows]})
        pooled = NormStatistics(len(rows), norm[0] if norm else np.zeros((2, 0))).pooled(pooled)
        yield _ask(context, rows, activations, 0.0)
    return {tier.name: pooled} if pooled else {}


def _ask(context: TaskContext, rows: Indices, activations: Floats, squares: float) -> Ask:
    if not (np.isfinite(activations).all() and np.isfinite(np.float32(squares))):
        raise RunError(DIVERGED)
    batch = Batch(squares, context.labels, context.data.y[rows], activations)
    return Ask(batch.encode(context.task.cut_bits), SQUARES.size + weight_delta.largest_size(activations.size, 1))
