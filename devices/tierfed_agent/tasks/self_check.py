"""Under secure aggregation the gateway sees nothing of one device, so the device judges its own data."""

from tierfed.errors import RunError
from tierfed.screening.findings import WRONG_DATA, Finding, Severity, examine
from tierfed.screening.guesses import swap_cause, swapped_by_model, unpack_guesses
from tierfed_agent.tasks.context import TaskContext


def check_inputs(context: TaskContext) -> Finding | None:
    """Return how the inputs differ from those that the card expects, or decline the task if that is grave."""
    if not context.survey:
        return None
    finding = examine(context.survey, context.schema.usual, context.schema)
    if finding and finding.severity == Severity.WRONG:
        raise RunError(WRONG_DATA + finding.cause)
    return finding


def check_labels(context: TaskContext, guesses: bytes) -> None:
    """Decline the task if the shared model takes some of the device's labels for each other."""
    if not guesses:
        return
    schema = context.schema
    cycle = swapped_by_model(unpack_guesses(guesses, schema), schema.outputs)
    if cycle:
        raise RunError(WRONG_DATA + swap_cause(cycle, schema))
