"""Finding swapped labels, from what one model takes each device's samples for.

Devices that label alike see the model confuse their classes alike, however poor it still is. If it takes one
device's class A for what it takes the others' B for, and the other way round, that device's labels are swapped.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tierfed.arrays import Array
from tierfed.errors import ProtocolError
from tierfed.schema import Schema
from tierfed.scoring.metric import class_names

MOST_GUESSES = 64
MOST_CLASSES = 256
FEWEST_GUESSES = 3
FEWEST_WITNESSES = 2
EVIDENCE_FOR_EACH = 3.0
"""The least log-likelihood ratio, in nats, by which each swapped label must fit another class better than its own."""
EVIDENCE_IN_ALL = 12.0
DECISIVE = 0.7
"""With no other device to compare with, this share of a label's samples must be taken for the same other class."""


def can_guess(schema: Schema) -> bool:
    return schema.task == "classification" and schema.outputs <= MOST_CLASSES


def pack_guesses(labels: Array, guesses: Array) -> bytes:
    return np.stack([labels, guesses], axis=1).astype(np.uint8).tobytes()


def unpack_guesses(section: bytes, schema: Schema) -> Array:
    """Return a row for each sample: its label, and the model's answer."""
    if len(section) % 2 or len(section) > 2 * MOST_GUESSES or max(section, default=0) >= schema.outputs:
        raise ProtocolError("the guesses are not pairs of this job's classes")
    return np.frombuffer(section, np.uint8).reshape(-1, 2)


class Comparison:
    """What one model took the samples of several devices for."""

    def __init__(self, guesses: Mapping[str, Array], classes: int) -> None:
        self._guesses = guesses
        self._total = np.zeros((classes, classes))
        self._holders = np.zeros(classes)
        for pairs in guesses.values():
            confusion = _confusion(pairs, classes)
            self._total += confusion
            self._holders += confusion.sum(axis=1) >= FEWEST_GUESSES

    def swapped(self, device: str) -> tuple[int, ...]:
        """Return labels of which each stands for the next, and the last for the first, or none."""
        labels, gains = self._gains(device)
        if len(labels) < 2:
            return ()
        mutual = np.where(np.minimum(gains, gains.T) >= EVIDENCE_FOR_EACH, gains + gains.T, 0)
        if mutual.max() >= EVIDENCE_IN_ALL:
            return tuple(sorted(labels[int(place)] for place in np.unravel_index(mutual.argmax(), mutual.shape)))
        best = {row: int(gains[row].argmax()) for row in range(len(labels)) if gains[row].max() >= EVIDENCE_FOR_EACH}
        cycle = _cycle(best)
        return tuple(labels[row] for row in cycle) if sum(gains[row].max() for row in cycle) >= EVIDENCE_IN_ALL else ()

    def is_mended(self, device: str, cycle: Sequence[int]) -> bool:
        """Say whether labels that looked swapped now clearly fit their own classes better."""
        labels, gains = self._gains(device)
        if not set(cycle) <= set(labels):
            return False
        rows = [labels.index(label) for label in cycle]
        return bool(gains[rows, np.roll(rows, -1)].sum() <= -EVIDENCE_FOR_EACH)

    def _gains(self, device: str) -> tuple[list[int], Array]:
        """Return the labels that can be compared, and a square table over them.

        Row `a` and column `b` hold how much likelier the answers for the device's label `a` are if those samples
        are of the others' class `b`, and not of their class `a`.
        """
        own = _confusion(self._guesses[device], len(self._total))
        labels = np.flatnonzero((own.sum(axis=1) >= FEWEST_GUESSES) & (self._holders > FEWEST_WITNESSES))
        smoothed = self._total[labels] - own[labels] + 2 / len(self._total)
        likelihoods = own[labels] @ np.log(smoothed / smoothed.sum(axis=1, keepdims=True)).T
        return labels.tolist(), likelihoods - likelihoods.diagonal()[:, None]


def swapped_by_model(pairs: Array, classes: int) -> tuple[int, ...]:
    """Return labels that a trained model decisively takes for each other, or none."""
    confusion = _confusion(pairs, classes)
    is_decisive = confusion.max(axis=1) >= np.maximum(FEWEST_GUESSES, DECISIVE * confusion.sum(axis=1))
    answers = {int(label): int(confusion[label].argmax()) for label in np.flatnonzero(is_decisive)}
    return _cycle({label: answer for label, answer in answers.items() if answer != label})


def _confusion(pairs: Array, classes: int) -> Array:
    confusion = np.zeros((classes, classes))
    np.add.at(confusion, (pairs[:, 0], pairs[:, 1]), 1)
    return confusion


def _cycle(stands_for: Mapping[int, int]) -> tuple[int, ...]:
    for first in sorted(stands_for):
        cycle = [first]
        while (following := stands_for.get(cycle[-1])) is not None and following not in cycle:
            cycle.append(following)
        if following == first:
            return tuple(cycle)
    return ()


def swap_cause(cycle: Sequence[int], schema: Schema) -> str:
    names = [class_names(schema)[label] for label in cycle]
    if len(names) == 2:
        return f"its labels {names[0]} and {names[1]} look swapped"
    return f"its labels look shifted: what it calls {names[0]}, the fleet calls {names[1]}"
