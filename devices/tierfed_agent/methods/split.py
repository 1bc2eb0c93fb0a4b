"""The device's half of split learning (Gupta and Raskar, 2018): it runs the first layers, and asks for the rest."""

from dataclasses import replace

import numpy as np

from tierfed.card import FRONT
from tierfed.compression import weight_delta
from tierfed.errors import RunError
from tierfed.protocol import upload
from tierfed.protocol.split_learning import SQUARES, Batch, decode_activation_gradient
from tierfed.submodels.extraction import frozen
from tierfed.training.feeds import dropout_masks
from tierfed.training.norm_statistics import NormStatistics
from tierfed.training.optimizers import optimizer_for
from tierfed.util.arrays import Floats, Indices
from tierfed_agent.tasks.asking import Ask, Asking
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.evaluate import rows_to_measure
from tierfed_agent.tasks.procedure import Procedure
from tierfed_agent.tasks.train import DIVERGED, Trained


def vary(procedure: Procedure) -> Procedure:
    """Return the procedure for a task on the layers before the cut layer, which the wire calls the front."""
    graphs = procedure.graphs
    if procedure.kind.trains:
        graphs += ("forward",)
    return replace(
        procedure,
        graphs=graphs,
        preparations=(*procedure.preparations, _mark_residual),
        calibrate=_calibrate,
        train=_train,
        guess=lambda context: b"",  # The device's layers give no classes.
    )


def _mark_residual(context: TaskContext) -> None:
    """Keep the error feedback of these layers apart from that of a whole model."""
    context.residual_prefix = f"{FRONT}/"


def _train(context: TaskContext) -> Asking[Trained]:
    """Train the device's layers, with one exchange for each step. Only the gateway knows the loss.

    Gradients are clipped by the L2 norm of both halves together. So each question carries the squared norm of the
    step before, and the upload carries that of the last step.
    """
    tier = context.tier
    noise = np.random.default_rng([context.task.seed, 1])
    forward = context.session(tier, "forward")
    backward = context.session(tier, "train")
    optimizer = optimizer_for(context.task, context.weights, frozen(context.model, tier))
    steps = 0
    squared_norm = 0.0
    for rows in context.batches():
        if not context.meter.may_continue():
            break
        x = context.inputs(rows, noise)["x"]
        inputs = {"weights": optimizer.weights, "x": x} | dropout_masks(tier, len(rows), noise)
        (activations,) = forward.run(inputs)
        context.meter.count(len(rows) * tier.infer_operations)
        answer = yield _ask(context, rows, activations, squared_norm)
        gateway_squared_norm, activation_gradient = decode_activation_gradient(answer, len(rows), tier.cut)
        (gradient,) = backward.run(inputs | {"slope": activation_gradient})
        squared_norm = gateway_squared_norm + optimizer.weigh(gradient)
        optimizer.step(gradient, squared_norm)
        del gradient  # The next one can then take its place.
        steps += 1
        context.meter.count(len(rows) * tier.train_operations)
    return Trained(optimizer.weights, steps, 0.0, sections={upload.SQUARES: SQUARES.pack(squared_norm)})


def _calibrate(context: TaskContext) -> Asking[dict[str, NormStatistics]]:
    """Measure the batch-norm statistics of the device's layers, and send activations for the gateway to do its own."""
    if not context.task.measure:
        return {}
    tier = context.tier
    pooled = None
    for rows in rows_to_measure(context, tier):
        activations, *norm = context.session(tier, "norm").run({"weights": context.weights, "x": context.samples(rows)})
        moments = norm[0] if norm else np.zeros((2, 0))
        pooled = NormStatistics(len(rows), moments).pooled(pooled)
        yield _ask(context, rows, activations, 0.0)
    return {tier.name: pooled} if pooled else {}


def _ask(context: TaskContext, rows: Indices, activations: Floats, squared_norm: float) -> Ask:
    """Make the question that carries one batch's activations at the cut layer, and its labels."""
    if not (np.isfinite(activations).all() and np.isfinite(np.float32(squared_norm))):
        raise RunError(DIVERGED)
    batch = Batch(squared_norm, context.labels, context.data.y[rows], activations)
    largest_answer = SQUARES.size + weight_delta.largest_size(activations.size, 1)
    return Ask(batch.encode(context.task.cut_bits), largest_answer)
