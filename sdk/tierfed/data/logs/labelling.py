"""The label of each window, from those of its rows."""

import numpy as np

from tierfed.data.labels import Labels, label_numbers
from tierfed.data.logs.windows import Starts
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats, Indices


def window_labels(y: Labels | Floats, starts: Starts, schema: Schema) -> Array:
    """Return each window's `y`, by the rule of the schema's task."""
    if not isinstance(y, Labels):
        targets = np.empty((len(starts), schema.outputs), np.float32)
        for windows, rows in starts.blocks():
            targets[windows] = _targets(y, rows, schema)
        return targets
    numbers = label_numbers(y, schema)
    classes = np.empty(len(starts), np.int64)
    for windows, rows in starts.blocks():
        near = numbers[y.codes[rows[0] : rows[-1] + schema.window]]
        if schema.needs_labels:
            classes[windows] = _commonest(near, rows - rows[0], schema.window)
        else:  # One anomalous row makes an anomalous window.
            classes[windows] = _counts(near > 0, rows - rows[0], schema.window) > 0
    return classes


def _commonest(classes: Indices, starts: Indices, window: int) -> Indices:
    """Return the class that most of each window's rows have. A tie goes to that of its last row.

    Having no label counts as a class here.
    """
    last = classes[starts + window - 1]
    winners: Indices = last.copy()
    most = np.zeros(len(starts), np.int64)
    changes = np.flatnonzero(classes[1:] != classes[:-1])
    for number in np.unique(np.concatenate([classes[changes], classes[changes + 1]])):
        votes = 2 * _counts(classes == number, starts, window)
        votes[last == number] += 1
        winners[votes > most] = number
        most = np.maximum(most, votes)
    return winners


def _targets(y: Floats, starts: Indices, schema: Schema) -> Array:
    """Return a forecast's following rows, a regression's last row, or the labels that half the rows or more have."""
    if schema.horizon:
        following: Indices = (starts + schema.window)[:, None] + np.arange(schema.horizon)
        return y[following].reshape(len(starts), -1)
    if schema.task == "regression":
        return y[starts + schema.window - 1]
    near = y[starts[0] : starts[-1] + schema.window]
    known = _counts(~np.isnan(near), starts - starts[0], schema.window)
    marked = _counts(near == 1, starts - starts[0], schema.window)
    return np.where(2 * known < schema.window, np.nan, 2 * marked >= known)


def _counts(marks: Array, starts: Indices, window: int) -> Indices:
    """Count the marked rows in each window."""
    running = np.cumsum(marks, axis=0)
    counts: Indices = running[starts + window - 1] - running[starts] + marks[starts]
    return counts
