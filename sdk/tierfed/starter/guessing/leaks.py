"""Finding the columns that give a table's label away, and that a device will not have when it predicts."""

from collections.abc import Sequence
from itertools import dropwhile, groupby

import numpy as np

from tierfed.starter.guessing import roles
from tierfed.starter.guessing.excerpt import Column, Excerpt
from tierfed.util.arrays import Array

NEARLY_ALWAYS = 0.9
CHANCE = 1e-4
"""A coincidence that is likelier than this shows nothing."""
RARE = 0.25
MOST_FLAGS = 16
"""So many columns of two values are the inputs themselves, as one-hot categories are. Only a near copy leaks there."""
ROWS_PER_VALUE = 10
MOST_COMPARED = 128
"""Only so many classes or labels are compared with each flag."""


def find_leaks(inputs: Sequence[Column], labels: Sequence[Column], excerpt: Excerpt) -> list[Column]:
    """Return the inputs that are the label in other words, one of its kinds, or a sum of it and others."""
    if not labels or not all(map(roles.is_discrete, labels)):
        return []
    flags = [column for column in inputs if column.variety == 2]
    only_copies = len(flags) > MOST_FLAGS or any(label.variety > 2 for label in labels)
    events = [event for label in labels for event in _events(label)]
    if len(labels) > 1:
        events.append(np.any(events, axis=0))
    is_labelled = np.all([label.is_known for label in labels], axis=0)
    events = [event[is_labelled] for event in events[-MOST_COMPARED:]]
    leaks = {flag for flag in flags if _flags_any(_unusual(flag)[is_labelled], events, only_copies)}
    if len(flags) <= MOST_FLAGS:
        leaks |= _further_outcomes(leaks, flags, labels, excerpt)
    if len(labels) == 1:
        later = set(excerpt.columns[excerpt.columns.index(labels[0]) :])
        leaks |= {column for column in inputs if _spells(column, labels[0], column in later)}
    return [column for column in inputs if column in leaks]


def _further_outcomes(
    leaks: set[Column], flags: Sequence[Column], labels: Sequence[Column], excerpt: Excerpt
) -> set[Column]:
    """Return the flags that follow a leak in the label's own row of flags. They may be too rare to show it."""
    outcomes = {*flags, *labels}
    further = set[Column]()
    for _, group in groupby(excerpt.columns, outcomes.__contains__):
        neighbours = list(group)
        if not set(labels).isdisjoint(neighbours):
            further.update(dropwhile(lambda column: column not in leaks, neighbours))
    return further - set(labels)


def _unusual(column: Column) -> Array:
    """Mark the rows that have a value other than the column's commonest."""
    commonest = np.bincount(column.codes[column.is_known]).argmax()
    is_unusual: Array = column.is_known & (column.codes != commonest)
    return is_unusual


def _events(label: Column) -> list[Array]:
    """Mark the rows of all but the commonest class, and if there are several of those, the rows of each class."""
    classes = np.unique(label.codes[label.is_known]) if label.variety > 2 else ()
    return [_unusual(label), *(label.codes == code for code in classes)]


def _flags_any(flag: Array, events: Sequence[Array], only_copies: bool) -> bool:
    for event in events:
        is_kind = _implies(flag, event)
        is_sum = _implies(event, flag)
        if is_kind and is_sum:
            return True
        if not only_copies and (is_kind or (is_sum and flag.mean() < RARE)):
            return True
    return False


def _implies(first: Array, second: Array) -> bool:
    """Say whether rows that are marked in the first are nearly always marked in the second, and not by chance."""
    both = np.count_nonzero(first & second)
    if not both or both < NEARLY_ALWAYS * np.count_nonzero(first):
        return False
    return bool(second.mean() < 0.6 and second.mean() ** both < CHANCE)


def _spells(column: Column, label: Column, is_after_label: bool) -> bool:
    """Say whether a column has a value for each class, or looks like an outcome and all but settles the class."""
    if len(column.codes) < ROWS_PER_VALUE * len(column.spellings) or not column.is_whole:
        return False
    counts = np.zeros((len(column.spellings), len(label.spellings)))
    np.add.at(counts, (column.codes, label.codes), 1)
    if 1 < np.count_nonzero(counts) == len(counts) == len(label.spellings):
        return True
    is_outcome = roles.sounds_like_label(column) or (is_after_label and column.kind == "words")
    errors_without = counts.sum() - counts.sum(axis=0).max()
    errors_with = counts.sum() - counts.max(axis=1).sum()
    return bool(is_outcome and errors_with < (1 - NEARLY_ALWAYS) * errors_without)
