"""The `evaluate` task: score a model on the held-out samples, and measure the ranges of its activations."""

from tierfed.compression import codec
from tierfed.protocol import upload
from tierfed.protocol.messages import Task
from tierfed.util.arrays import Floats
from tierfed_agent.tasks import plain
from tierfed_agent.tasks.asking import Asking
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.evaluate import measure_ranges, score
from tierfed_agent.tasks.outcome import Outcome
from tierfed_agent.tasks.procedure import Procedure, TaskKind


def _run(context: TaskContext, procedure: Procedure) -> Asking[Outcome]:
    draft = yield from plain.begin(context, procedure)
    norm = _norm_sent(context)
    tally = score(context, norm)
    draft.classes = tally.classes
    draft.outcome.sections |= upload.encode_tally(tally, context.task.classes)
    ranges = measure_ranges(context, norm)
    if ranges is not None:
        draft.outcome.sections[upload.RANGES] = upload.encode_ranges(ranges)
    return (yield from plain.finish(context, procedure, draft))


def _norm_sent(context: TaskContext) -> Floats | None:
    """Return the batch-norm means and variances to evaluate with, if the task names any."""
    if not context.task.norm:
        return None
    decoded = codec.decode(context.blobs[context.task.norm], 2 * context.tier.norm_channels)
    return decoded.dense().reshape(2, -1)


def _reveals_unmasked(task: Task) -> str | None:
    """Name what is sent beside the plain score, which secure aggregation does not hide."""
    if task.masked:
        return None
    if task.samples and not task.measure:
        return "activation ranges"
    return plain.extras_revealed(task)


KIND = TaskKind(
    run=_run,
    graphs=("evaluate",),
    reveals_unmasked=_reveals_unmasked,
    reveals_without_noise=lambda task: "a score",
)
