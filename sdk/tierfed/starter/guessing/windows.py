"""Telling a log from a table of independent rows, and guessing its window."""

import re
from collections.abc import Sequence
from math import floor, log2, sqrt

import numpy as np

from tierfed.data.csv.columns import OWNER
from tierfed.data.csv.kinds import words_of
from tierfed.starter.guessing.excerpt import Column, Excerpt
from tierfed.util.arrays import Array, Indices

SHORTEST_WINDOW = 4
USUAL_WINDOW = 128
LONG_WINDOW = 512
"""For readings that come as fast as those of vibration and sound do."""
FEWEST_WINDOWS = 40
GAP = 3
"""A step in time of so many times the median ends a stretch."""
LAGS = range(1, 9)
MOST_COMPARED = 32

_MOTION = re.compile(r"(.* )?([agm] ?[xyz]|[xyz]|(acc|gyr|mag|vib|imu|ecg|emg|eeg|ppg)[a-z]* ?[xyz\d]?)( .*)?")


def guess_window(excerpt: Excerpt, inputs: Sequence[Column], classes: Array | None) -> int:
    """Return the rows in a window, or 0 if the rows are independent samples. `classes` gives each row's, if any."""
    order, stretches = _stretches(excerpt, classes)
    lengths = np.bincount(stretches)[stretches]
    # A window must fit into a typical stretch of every class.
    groups = np.zeros(len(order), np.int64) if classes is None else classes[order]
    counts = np.bincount(groups)
    common = np.flatnonzero(counts >= counts.sum() / len(counts) / 20)
    typical = min(np.median(lengths[groups == group]) for group in common)
    longest = min(typical / 2, len(order) / FEWEST_WINDOWS, LONG_WINDOW if _is_fast(excerpt) else USUAL_WINDOW)
    if len(order) >= SHORTEST_WINDOW * 2 and typical >= SHORTEST_WINDOW * 2:
        longest = max(longest, SHORTEST_WINDOW)
    if longest < SHORTEST_WINDOW:
        return 0
    numbers = [column for column in inputs if column.kind == "numbers"][:MOST_COMPARED]
    are_of_motion = bool(numbers) and all(_MOTION.fullmatch(words_of(column.name)) for column in numbers)
    has_timed_classes = excerpt.time is not None and classes is not None
    if has_timed_classes or (are_of_motion and typical >= USUAL_WINDOW) or _follow_on(numbers, order, stretches):
        return int(2 ** floor(log2(longest)))
    return 0


def _is_fast(excerpt: Excerpt) -> bool:
    """Say whether there are a thousand readings a second or more, if the times are in seconds."""
    steps = np.diff(excerpt.time.values) if excerpt.time else np.zeros(0)
    return bool((steps > 0).any() and np.median(steps[steps > 0]) <= 1.01e-3)


def _stretches(excerpt: Excerpt, classes: Array | None) -> tuple[Indices, Indices]:
    """Order the rows by owner, and number the stretches in which they have one class and no gap."""
    owner = excerpt.named(OWNER)
    keys = [excerpt.runs, *([owner.codes] if owner else [])]
    order = np.lexsort(keys[::-1])
    if classes is not None:
        keys.append(classes)
    is_new = np.diff(np.column_stack(keys)[order], axis=0).any(axis=1)
    if excerpt.time:
        steps = np.diff(excerpt.time.values[order])
        if (steps > 0).any():
            is_new |= (steps < 0) | (steps > GAP * np.median(steps[steps > 0]))
    return order, np.cumsum(np.concatenate([[0], is_new]))


def _follow_on(columns: Sequence[Column], order: Indices, stretches: Indices) -> bool:
    """Say whether most columns' values depend on those of the rows before, within a stretch.

    A table that is only sorted, by its class or by one column, does not pass.
    """
    related = 0
    for column in columns:
        values = column.values[order]
        is_known = ~np.isnan(values)
        means = np.bincount(stretches, np.nan_to_num(values)) / np.maximum(1, np.bincount(stretches, is_known))
        centred = np.where(is_known, values - means[stretches], 0)
        strongest = max(abs(centred[lag:] @ centred[:-lag]) for lag in LAGS)
        if strongest > min(0.7, 0.2 + 3 / sqrt(len(order))) * (centred @ centred):
            related += 1
    return 2 * related > len(columns)
