"""The `measure` task: batch-norm calibration, which uploads the statistics of the device's samples."""

from tierfed.errors import RunError
from tierfed.protocol.messages import Task
from tierfed_agent.tasks import plain
from tierfed_agent.tasks.asking import Asking
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.outcome import Outcome
from tierfed_agent.tasks.procedure import Procedure, TaskKind


def _run(context: TaskContext, procedure: Procedure) -> Asking[Outcome]:
    draft = yield from plain.begin(context, procedure)
    if not draft.norms:
        raise RunError(context.meter.stopped or "there was nothing to measure")
    return (yield from plain.finish(context, procedure, draft))


def _reveals_unmasked(task: Task) -> str | None:
    if task.masked:
        return None
    return plain.extras_revealed(task) or "a measure task"


KIND = TaskKind(
    run=_run,
    reveals_unmasked=_reveals_unmasked,
    reveals_without_noise=lambda task: "norm statistics",
    retains_weights=True,
)
