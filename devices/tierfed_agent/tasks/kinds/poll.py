"""The `poll` task: report the loss on the device's samples, for selection policies that rank devices by it."""

from tierfed_agent.tasks import plain
from tierfed_agent.tasks.asking import Asking
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.evaluate import mean_loss
from tierfed_agent.tasks.outcome import Outcome
from tierfed_agent.tasks.procedure import Procedure, TaskKind


def _run(context: TaskContext, procedure: Procedure) -> Asking[Outcome]:
    draft = yield from plain.begin(context, procedure)
    draft.outcome.loss = mean_loss(context)
    return (yield from plain.finish(context, procedure, draft))


KIND = TaskKind(
    run=_run,
    graphs=("train",),
    reveals_unmasked=plain.extras_revealed,  # Secure aggregation does not hide a mean loss.
    reveals_without_noise=lambda task: "a loss",
    retains_weights=True,
)
