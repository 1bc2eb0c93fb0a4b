"""Under secure aggregation the gateway sees nothing of one device, so the device judges its own data."""

from tierfed.errors import RunError
from tierfed.screening.findings import WRONG_DATA, Finding, Severity, examine
from tierfed.screening.guesses import swap_cause, swapped, unpack_guesses
from tierfed.screening.survey import Survey
from tierfed_agent.lesson import Lesson


def check_own_data(lesson: Lesson, survey: Survey | None, guesses: bytes) -> Finding | None:
    """Return what looks wrong, or decline the task if it is grave. The card and the shared model say what is right."""
    schema = lesson.schema
    finding = examine(survey, schema.usual, schema) if survey else None
    right_answers = {label: label for label in range(schema.outputs)}
    if cycle := swapped(unpack_guesses(guesses, schema), right_answers):
        finding = Finding(Severity.WRONG, swap_cause(cycle, schema))
    if finding and finding.severity == Severity.WRONG:
        raise RunError(WRONG_DATA + finding.cause)
    return finding
