"""The `gradient` task: upload one gradient of a solved head's squared error, in place of local steps.

It is taken on the samples whose features went into that head. With no step on the device, nothing can drift.
"""

import numpy as np

from tierfed.errors import RunError
from tierfed.heads.layout import HeadLayout
from tierfed.heads.sampling import FEWEST_SUMMED, are_summable
from tierfed.util.arrays import Floats
from tierfed_agent.tasks import plain
from tierfed_agent.tasks.asking import Asking
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.outcome import Outcome
from tierfed_agent.tasks.passes import drawn_by_class, metered_batches, tier_passes
from tierfed_agent.tasks.procedure import Procedure, TaskKind


def _run(context: TaskContext, procedure: Procedure) -> Asking[Outcome]:
    draft = yield from plain.begin(context, procedure)
    total = _summed_gradient(context, draft.outcome)
    head = HeadLayout.of(context.model, context.tier)
    total[head.weight] = 0
    total[head.bias] = 0
    total *= -context.task.lr
    draft.change = total
    if context.task.masked:
        draft.outcome.steps = 1  # The number of batches would hint at the number of its classes.
    return (yield from plain.finish(context, procedure, draft))


def _summed_gradient(context: TaskContext, outcome: Outcome) -> Floats:
    """Return the sum of every tier's gradient over the task's samples, and note the steps and the loss."""
    passes = list(tier_passes(context, "gradient"))
    rows = drawn_by_class(context)
    rows = rows[are_summable(context.data.y[rows])]
    total = np.zeros_like(context.weights)
    own_loss = 0.0
    samples = 0
    for batch in metered_batches(context, rows, sum(each.tier.train_operations for each in passes)):
        inputs = {"x": context.samples(batch), "y": context.data.y[batch]}
        for each in passes:
            loss, gradient = each.session.run(each.inputs | inputs)
            each.placement.add(total, gradient)
            del gradient  # The next one can then take its place.
            if each.tier == context.tier:
                own_loss += float(loss)
        samples += len(batch)
        outcome.steps += 1
    # Under a mask, a device with nothing to sum sends zeros, since declining would tell the gateway of its classes.
    if samples < FEWEST_SUMMED and (len(rows) or not context.task.masked):
        raise RunError(context.meter.stopped or f"it has no class with {FEWEST_SUMMED} samples")
    if not np.isfinite(total).all():
        raise RunError("the model's gradient is not finite")
    outcome.loss = own_loss / samples if samples else None
    return total


KIND = TaskKind(
    run=_run,
    graphs=("gradient",),
    nested_graph="gradient",
    reveals_unmasked=lambda task: None if task.masked else "a gradient",
    trains=True,
)
