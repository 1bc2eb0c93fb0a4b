"""Finding swapped labels, from what one model takes each device's samples for.

Devices that label alike see the model confuse their classes alike, however poor it still is. If it takes one
device's class A for what it takes the others' B for, and the other way round, that device's labels are swapped.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tierfed.errors import ProtocolError
from tierfed.schema import Schema
from tierfed.scoring.metric import class_names
from tierfed.util.arrays import Array

MOST_GUESSES = 64
MOST_CLASSES = 256
FEWEST_GUESSES = 3
FEWEST_WITNESSES = 2
MOST_FROM_ONE_SAMPLE = 2.0
EVIDENCE_FOR_EACH = 2.0
"""The least log-likelihood ratio, in nats, by which each swapped label must fit another class better than its own."""
EVIDENCE_IN_ALL = 10.0
DECISIVE = 0.7
"""With no other device to compare with, this share of a label's samples must be taken for the same other class."""
MEMORY = 0.8
"""The share of the earlier rounds' evidence that still counts. A poor model gives too little in any one round."""
MOST_LEADS = 3
MOST_MIX_DISTANCE = 0.3
"""The greatest total variation distance at which two mixes of classes count as alike."""


class Lead(NamedTuple):
    """Two labels that may be swapped on a device, and the log-likelihood ratio for each way."""

    first: int
    second: int
    first_as_second: float
    second_as_first: float

    @property
    def evidence(self) -> float:
        return self.first_as_second + self.second_as_first


def can_guess(schema: Schema) -> bool:
    """Say whether the task's labels can be checked for swaps."""
    return schema.task == "classification" and schema.outputs <= MOST_CLASSES


def pack_guesses(labels: Array, guesses: Array) -> bytes:
    return np.stack([labels, guesses], axis=1).astype(np.uint8).tobytes()


def unpack_guesses(section: bytes, schema: Schema) -> Array:
    """Return a row for each sample: its label, and the model's answer."""
    if len(section) % 2 or len(section) > 2 * MOST_GUESSES or max(section, default=0) >= schema.outputs:
        raise ProtocolError("the guesses are not pairs of this job's classes")
    return np.frombuffer(section, np.uint8).reshape(-1, 2)


class Comparison:
    """A comparison of what one model took the samples of several devices for."""

    def __init__(self, guesses: Mapping[str, Array], classes: int) -> None:
        self._guesses = guesses
        self._total = np.zeros((classes, classes))
        self._holders = np.zeros(classes)
        for pairs in guesses.values():
            confusion = _confusion(pairs, classes)
            self._total += confusion
            self._holders[confusion.sum(axis=1) >= FEWEST_GUESSES] += 1

    def leads(self, device: str, earlier: Sequence[Lead] = ()) -> tuple[Lead, ...]:
        """Return the pairs of labels that look most like a swap, with this round's evidence added to the earlier."""
        labels, gains = self._gains(device)
        leads = [lead for lead in earlier if not {lead.first, lead.second} <= set(labels)]
        for lead in set(earlier) - set(leads):
            first = labels.index(lead.first)
            second = labels.index(lead.second)
            gains[first, second] += MEMORY * lead.first_as_second
            gains[second, first] += MEMORY * lead.second_as_first
        for first, second in np.argwhere(np.triu(gains + gains.T) > 0):
            evidence = np.round([gains[first, second], gains[second, first]], 1).tolist()
            leads.append(Lead(labels[first], labels[second], *evidence))
        return tuple(sorted(leads, key=lambda lead: -lead.evidence)[:MOST_LEADS])

    def swapped(self, device: str, leads: Sequence[Lead]) -> tuple[int, ...]:
        """Return labels of which each stands for the next, and the last for the first, or none."""
        for lead in leads:
            is_mutual = min(lead.first_as_second, lead.second_as_first) >= EVIDENCE_FOR_EACH
            if is_mutual and lead.evidence >= EVIDENCE_IN_ALL and self._answers_change_places(device, lead):
                return lead.first, lead.second
        labels, gains = self._gains(device)
        best = {row: int(gains[row].argmax()) for row in range(len(labels)) if gains[row].max() >= EVIDENCE_FOR_EACH}
        cycle = _cycle(best)
        if sum(gains[row].max() for row in cycle) >= EVIDENCE_IN_ALL:
            return tuple(labels[row] for row in cycle)
        return ()

    def _answers_change_places(self, device: str, lead: Lead) -> bool:
        """Say whether the model knows both classes on the other devices, and takes each for the other on this one.

        A device whose inputs merely differ, as a speaker's accent does, also gathers evidence. But that is about
        classes that the model has yet to learn, and its odd answers lie anywhere.
        """
        pair = [lead.first, lead.second]
        own = _confusion(self._guesses[device], len(self._total))
        is_known = (self._total - own)[pair].argmax(axis=1).tolist() == pair
        return is_known and bool((own[pair, pair[::-1]] > own[pair, pair]).all())

    def has_usual_mix(self, device: str, cycle: Sequence[int]) -> bool:
        """Say whether the device has about the others' share of each class, if the swapped labels count as one."""
        own = _confusion(self._guesses[device], len(self._total)).sum(axis=1)
        others = self._total.sum(axis=1) - own
        gaps = own / own.sum() - others / others.sum()
        distance = np.abs(np.delete(gaps, cycle)).sum() + abs(gaps[list(cycle)].sum())
        return bool(distance / 2 <= MOST_MIX_DISTANCE)

    def is_mended(self, device: str, cycle: Sequence[int]) -> bool:
        """Say whether labels that looked swapped now clearly fit their own classes better."""
        labels, gains = self._gains(device)
        if not set(cycle) <= set(labels):
            return False
        rows = [labels.index(label) for label in cycle]
        return bool(gains[rows, np.roll(rows, -1)].sum() <= -EVIDENCE_IN_ALL / 2)

    def _gains(self, device: str) -> tuple[list[int], Array]:
        """Return the labels that can be compared, and a square table over them.

        Row `a` and column `b` hold the evidence that the device's label `a` stands for the others' class `b`. That is
        a log-likelihood ratio, less half of what a true swap would give. So a device on which the model merely
        cannot tell the two apart gathers none.
        """
        own = _confusion(self._guesses[device], len(self._total))
        labels = np.flatnonzero((own.sum(axis=1) >= FEWEST_GUESSES) & (self._holders > FEWEST_WITNESSES))
        smoothed = self._total[labels] - own[labels] + 2 / len(self._total)
        chances = smoothed / smoothed.sum(axis=1, keepdims=True)
        ratios = np.log(chances[None] / chances[:, None]).clip(-MOST_FROM_ONE_SAMPLE, MOST_FROM_ONE_SAMPLE)
        observed = np.einsum("ak,abk->ab", own[labels], ratios)
        expected = own[labels].sum(axis=1, keepdims=True) * np.einsum("bk,abk->ab", chances, ratios)
        return labels.tolist(), observed - np.maximum(expected, 0) / 2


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
    """Return the first cycle of labels in which each stands for the next, or none."""
    for first in sorted(stands_for):
        cycle = [first]
        following = stands_for.get(first)
        while following is not None and following not in cycle:
            cycle.append(following)
            following = stands_for.get(following)
        if following == first:
            return tuple(cycle)
    return ()


def swap_cause(cycle: Sequence[int], schema: Schema) -> str:
    """Describe swapped labels in a user's words."""
    names = [class_names(schema)[label] for label in cycle]
    if len(names) == 2:
        return f"its labels {names[0]} and {names[1]} look swapped"
    return f"its labels look shifted: what it calls {names[0]}, the fleet calls {names[1]}"
