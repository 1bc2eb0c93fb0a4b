"""Finding swapped labels, from what one model takes each device's samples for.

Devices that label alike see the model confuse their classes alike, however poor it still is. If it takes one
device's class A for what it takes the others' B for, and the other way round, that device's labels are swapped.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tierfed.arrays import Array
from tierfed.errors import ProtocolError
from tierfed.schema import Schema
from tierfed.scoring.metric import class_names

MOST_GUESSES = 64
MOST_CLASSES = 256
FEWEST_GUESSES = 3
DECISIVE = 0.7
"""The share of a class's samples that must get the same answer, for that answer to stand for the class."""
FEWEST_WITNESSES = 2

Answers = Mapping[int, int]
"""For each label, the answer that the model mostly gives. A label for which it wavers is absent."""


def can_guess(schema: Schema) -> bool:
    return schema.task == "classification" and schema.outputs <= MOST_CLASSES


def pack_guesses(labels: Array, guesses: Array) -> bytes:
    return np.stack([labels, guesses], axis=1).astype(np.uint8).tobytes()


def unpack_guesses(section: bytes, schema: Schema) -> Answers:
    if len(section) % 2 or len(section) > 2 * MOST_GUESSES or max(section, default=0) >= schema.outputs:
        raise ProtocolError("the guesses are not pairs of this job's classes")
    by_label = defaultdict[int, Counter[int]](Counter)
    for label, guess in zip(section[::2], section[1::2], strict=True):
        by_label[label][guess] += 1
    answers = {}
    for label, counts in by_label.items():
        [(guess, count)] = counts.most_common(1)
        if count >= max(FEWEST_GUESSES, DECISIVE * counts.total()):
            answers[label] = guess
    return answers


def accuracy_of(section: bytes) -> float | None:
    pairs = np.frombuffer(section, np.uint8).reshape(-1, 2)
    return float(np.mean(pairs[:, 0] == pairs[:, 1])) if len(pairs) else None


def consensus(devices: Sequence[Answers]) -> Answers:
    """Return the answers on which several devices agree, and against which there are fewer."""
    votes = Counter(pair for answers in devices for pair in answers.items())
    voters = Counter(label for answers in devices for label in answers)
    return {
        label: guess
        for (label, guess), count in votes.items()
        if count >= FEWEST_WITNESSES and 2 * count > voters[label]
    }


def swapped(own: Answers, usual: Answers) -> tuple[int, ...]:
    """Return labels of which each stands for the next, and the last for the first. It is empty if there are none."""
    uses = Counter(usual.values())
    label_of = {guess: label for label, guess in usual.items() if uses[guess] == 1}
    stands_for = {label: label_of[guess] for label, guess in own.items() if label_of.get(guess, label) != label}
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
