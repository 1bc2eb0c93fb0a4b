"""A device with far more samples than any other trains far longer, so one wrong update of its could undo the model.

Its update counts in full only once the model, as the others have taught it, agrees with its labels.
"""

from collections.abc import Mapping
from dataclasses import replace
from statistics import median

from tierfed.screening.guesses import can_guess
from tierfed_broker.aggregation import Update
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.uploads import DecodedUpload

ABOVE_CHANCE = 0.25
"""The model tells something once its accuracy has come this share of the way from chance to perfect."""
AS_GOOD = 0.75
"""The least share of the others' accuracy that the model must have on the device."""


def restrained(update: Update, assignment: Assignment, uploads: Mapping[str, DecodedUpload], share: float) -> Update:
    """Return the update, cut down to another device's L2 norm and weight if its own is outsized and unproven."""
    others = [upload for name, upload in uploads.items() if name != update.device]
    if not (assignment.is_outsized and can_guess(assignment.reader.schema) and others):
        return update
    if _is_proven(uploads[update.device], others, chance=1 / assignment.reader.schema.outputs):
        return update
    assignment.counted /= share
    largest_other_norm = max(other.update_norm for other in others)
    excess = update.change.magnitude / (largest_other_norm or 1.0)
    if excess <= 1:
        return update
    return replace(update, change=update.change.with_values(update.change.values / excess))


def _is_proven(own: DecodedUpload, others: list[DecodedUpload], chance: float) -> bool:
    """Say whether the model agrees with a device's labels well above chance, and nearly as well as with the others'."""
    accuracies = [other.accuracy for other in others if other.accuracy is not None]
    if own.accuracy is None:
        return False
    informative = chance + ABOVE_CHANCE * (1 - chance)
    return own.accuracy >= max(informative, AS_GOOD * median(accuracies or [0.0]))
