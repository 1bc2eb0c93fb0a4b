"""The steps of plain federated learning, which the tasks in `kinds/` share.

Any of these tasks may also ask for batch-norm statistics and for checks on the data. So each calls `begin`, does its
own work on the draft, and calls `finish`.
"""

from tierfed.protocol import upload
from tierfed.protocol.messages import Task
from tierfed.submodels import slices
from tierfed.training.norm_statistics import FEWEST_MEASURED
from tierfed_agent.tasks.asking import Asking, as_asking
from tierfed_agent.tasks.compress import compress
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.evaluate import guess, measure_norms
from tierfed_agent.tasks.outcome import Draft, Outcome
from tierfed_agent.tasks.procedure import Procedure, TaskKind
from tierfed_agent.tasks.self_check import check_inputs, check_labels
from tierfed_agent.tasks.train import Trainer


def plain_procedure(kind: TaskKind, trainer: Trainer) -> Procedure:
    """Return the procedure for a task that uses none of the methods."""
    return Procedure(
        kind=kind,
        graphs=kind.graphs,
        preparations=(),
        calibrate=measure_norms,
        train=trainer,
        own_weights=lambda context, trained: None,
        guess=guess,
        add_update=_add_compressed_update,
        deliver=_deliver_unmasked,
    )


def begin(context: TaskContext, procedure: Procedure) -> Asking[Draft]:
    """Check the inputs and measure batch-norm statistics, as far as the task asks for either."""
    finding = check_inputs(context) if context.task.screen == "device" else None
    norms = yield from as_asking(procedure.calibrate(context))
    return Draft(Outcome(finding=finding), context.weights, norms)


def finish(context: TaskContext, procedure: Procedure, draft: Draft) -> Asking[Outcome]:
    """Check the labels and make features ahead, as far as the task asks for that, and make the draft an upload."""
    if not draft.guesses:
        draft.guesses = procedure.guess(context)
    if context.task.screen == "device":
        check_labels(context, draft.guesses)
    if context.front_ends and context.task.ahead:
        context.front_ends.run_ahead(context.tiers, context.used_rows, context.task.ahead)
    context.release_memory()
    return (yield from as_asking(procedure.deliver(context, procedure, draft)))


def extras_revealed(task: Task) -> str | None:
    """Name the first thing that the task asks for beside its own result, and that secure aggregation should hide."""
    if task.measure:
        return "norm statistics"
    return data_details_revealed(task)


def data_details_revealed(task: Task) -> str | None:
    """Name the first detail of the device's classes or inputs that the task asks for."""
    if task.classes:
        return "its scores by class"
    if task.survey or task.guess:
        return "a summary of its inputs"
    return None


def _deliver_unmasked(context: TaskContext, procedure: Procedure, draft: Draft) -> Outcome:
    task = context.task
    sections = draft.outcome.sections
    if task.asks_for_survey and context.survey:
        sections[upload.INPUTS] = context.survey.pack()
    if draft.guesses:
        sections[upload.GUESSES] = draft.guesses
    as_bfloat16 = draft.has_trained and bool(task.check)  # Beside compressed weights, that is precise enough.
    for tier, statistics in draft.norms.items():
        if statistics.samples >= FEWEST_MEASURED:
            sections[upload.norm_section(tier)] = upload.encode_norm(statistics, as_bfloat16)
    for tier, sums in draft.features.items():
        sections[upload.features_section(tier)] = sums.encode(brief=bool(task.check))
    if draft.census:
        sections[upload.COUNTS] = draft.census.encode()
    if draft.fit:
        sections[upload.FIT] = draft.fit.encode()
    procedure.add_update(context, draft)
    return draft.outcome


def _add_compressed_update(context: TaskContext, draft: Draft) -> None:
    if draft.change is not None:
        sizes = slices.sizes(context.model, context.tier)
        draft.outcome.sections[upload.UPDATE] = context.task.coding.encode(draft.change, sizes, seed=context.task.seed)
    elif draft.has_trained:
        sections, residual = compress(context, draft.weights, context.state.residual)
        draft.outcome.sections |= sections
        draft.outcome.residual = residual
