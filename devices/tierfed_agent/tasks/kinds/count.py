"""The `count` task: report how many samples of each class the device trains on."""

import numpy as np

from tierfed.heads.census import Census
from tierfed_agent.tasks import plain
from tierfed_agent.tasks.asking import Asking
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.outcome import Outcome
from tierfed_agent.tasks.procedure import Procedure, TaskKind


def _run(context: TaskContext, procedure: Procedure) -> Asking[Outcome]:
    draft = yield from plain.begin(context, procedure)
    draft.census = Census.of_device(np.bincount(context.data.y[context.rows], minlength=context.schema.outputs))
    return (yield from plain.finish(context, procedure, draft))


KIND = TaskKind(run=_run, reveals_unmasked=lambda task: None if task.masked else "the counts of its classes")
