"""The `train` task: train the tier on the device's samples, and upload the update."""

import numpy as np

from tierfed.errors import RunError
from tierfed.protocol.messages import Task
from tierfed_agent.tasks import plain
from tierfed_agent.tasks.asking import Asking, as_asking
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.outcome import Outcome
from tierfed_agent.tasks.procedure import Procedure, TaskKind
from tierfed_agent.tasks.train import DIVERGED, Trained


def _run(context: TaskContext, procedure: Procedure) -> Asking[Outcome]:
    draft = yield from plain.begin(context, procedure)
    trained = yield from as_asking(procedure.train(context))
    _check(trained, context)
    draft.weights = trained.weights
    draft.guesses = trained.guesses
    draft.outcome.sections |= trained.sections
    draft.outcome.steps = trained.steps
    draft.outcome.loss = trained.loss
    draft.outcome.own = procedure.own_weights(context, trained.weights)
    return (yield from plain.finish(context, procedure, draft))


def _check(trained: Trained, context: TaskContext) -> None:
    """Decline the task if training took no step, or left weights that are of no use."""
    tier = context.tier
    if not trained.steps:
        raise RunError(f"{context.meter.stopped} before the first step")
    if trained.weights.shape != (tier.parameters,):
        raise RunError(f"the trainer returned shape {trained.weights.shape}, where ({tier.parameters},) is expected")
    if not (np.isfinite(trained.loss) and np.isfinite(trained.weights).all()):
        raise RunError(DIVERGED)


def _reveals_unmasked(task: Task) -> str | None:
    return None if task.masked else "an update"


def _reveals_without_noise(task: Task) -> str | None:
    """Name the first part of the upload that has no noise. Only a clipped update, and its vote, can have any."""
    parts = {
        "an update": not (task.noise and task.bound),
        "a loss": not task.quiet,
        "norm statistics": task.measure,
        "its set of labels": task.mask_rows,
        "class means": task.means,
        "what earlier updates left unsent": task.feedback,
        "a summary of its inputs": task.survey or task.guess,
        "a verdict on its data": task.screen == "device",
    }
    return next((part for part, is_revealed in parts.items() if is_revealed), None)


KIND = TaskKind(
    run=_run,
    graphs=("train",),
    reveals_unmasked=_reveals_unmasked,
    reveals_without_noise=_reveals_without_noise,
    trains=True,
)
