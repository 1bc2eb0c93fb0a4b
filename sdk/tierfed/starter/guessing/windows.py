"""Telling a log from a table of independent rows, and guessing its window."""

import re
from collections.abc import Sequence
from math import floor, log2, sqrt

import numpy as np

from tierfed.data.csv.kinds import words_of
from tierfed.starter.guessing.draft import Draft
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
ENOUGH_WINDOWS = 2000
"""A log that would give fewer gets a shorter stride."""

_NAMING = re.compile(r"(.* )?(id|name|serial|number|no|code)")
_MOTION = re.compile(r"(.* )?([agm] ?[xyz]|[xyz]|(acc|gyr|mag|vib|imu|ecg|emg|eeg|ppg)[a-z]* ?[xyz\d]?)( .*)?")


def guess_window(excerpt: Excerpt, inputs: Sequence[Column], classes: Array | None, missing: Sequence[str]) -> int:
    """Return the rows in a window, or 0 if the rows are independent samples. `classes` gives each row's, if any."""
    rows = len(excerpt.runs)
    typical = usual_stretch(excerpt, classes)
    longest = min(typical / 2, rows / FEWEST_WINDOWS, LONG_WINDOW if _is_fast(excerpt) else USUAL_WINDOW)
    if typical >= SHORTEST_WINDOW * 2:
        longest = max(longest, SHORTEST_WINDOW)
    if longest < SHORTEST_WINDOW:
        return 0
    numbers = [column for column in inputs if column.kind == "numbers"][:MOST_COMPARED]
    are_of_motion = bool(numbers) and all(_MOTION.fullmatch(words_of(column.name)) for column in numbers)
    has_timed_classes = excerpt.time is not None and classes is not None
    is_log = has_timed_classes or (are_of_motion and typical >= USUAL_WINDOW)
    if is_log or (not _lists_things(excerpt) and _follow_on(numbers, excerpt, classes, missing)):
        return int(2 ** floor(log2(longest)))
    return 0


def write_window(draft: Draft, excerpt: Excerpt, window: int) -> None:
    if not window:
        draft.say("The rows look independent, so each is a sample. If they are readings of a log, set window.")
        return
    stride = window // 2
    while stride > max(1, window // 8) and len(excerpt.runs) < ENOUGH_WINDOWS * stride and not excerpt.is_partial:
        stride //= 2
    draft.guess("data.window", window, "the rows in a sample. Change input with it")
    draft.guess("data.stride", stride, "the rows from one window to the next")
    write_time(draft, excerpt)
    draft.say(f"The rows look like the readings of a log, and are cut into windows of {window}.")


def write_time(draft: Draft, excerpt: Excerpt) -> None:
    if excerpt.time:
        draft.set("data.time", excerpt.time.name, "no window spans a gap in it. Add rate to resample")


def usual_stretch(excerpt: Excerpt, classes: Array | None) -> float:
    """Count the rows of a typical stretch, in the class whose stretches are shortest.

    Very rare classes are passed over, unless only one class would be left.
    """
    stretches = _stretches(excerpt, classes)
    lengths = np.bincount(stretches)[stretches]
    groups = np.zeros(len(lengths), np.int64) if classes is None else classes[excerpt.order]
    counts = np.bincount(groups)
    enough = min(counts.mean() / 20, np.sort(counts[counts > 0])[-2:][0])
    return float(min(np.median(lengths[groups == group]) for group in np.flatnonzero(counts >= enough)))


def _lists_things(excerpt: Excerpt) -> bool:
    """Say whether each row has a name of its own and no time, as the products of a factory have."""
    names = (column for column in excerpt.columns if column.kind == "words")
    return not excerpt.time and any(
        column.variety == len(column.codes) and _NAMING.fullmatch(words_of(column.name)) for column in names
    )


def _is_fast(excerpt: Excerpt) -> bool:
    """Say whether there are a thousand readings a second or more, if the times are in seconds."""
    steps = np.diff(excerpt.times[excerpt.order])
    return bool((steps > 0).any() and np.median(steps[steps > 0]) <= 1.01e-3)


def _stretches(excerpt: Excerpt, classes: Array | None) -> Indices:
    """Number the stretches of the ordered rows, in which they have one owner, one class and no gap."""
    keys = [excerpt.sources] if classes is None else [excerpt.sources, classes]
    is_new = np.diff(np.column_stack(keys)[excerpt.order], axis=0).any(axis=1)
    steps = np.diff(excerpt.times[excerpt.order])
    if (steps > 0).any():
        is_new |= (steps < 0) | (steps > GAP * np.median(steps[steps > 0]))
    return np.cumsum(np.concatenate([[0], is_new]))


def _follow_on(columns: Sequence[Column], excerpt: Excerpt, classes: Array | None, missing: Sequence[str]) -> bool:
    """Say whether most columns' values depend on those of the rows before, within a stretch.

    A table that is only sorted, by its class or by one column, does not pass.
    """
    order = excerpt.order
    stretches = _stretches(excerpt, classes)
    sentinels = [float(spelling) for spelling in missing if spelling.lstrip("-").isdecimal()]
    related = 0
    for column in columns:
        values = np.where(np.isin(column.values, sentinels), np.nan, column.values)[order]
        is_known = ~np.isnan(values)
        means = np.bincount(stretches, np.nan_to_num(values)) / np.maximum(1, np.bincount(stretches, is_known))
        centred = np.where(is_known, values - means[stretches], 0)
        strongest = max(abs(centred[lag:] @ centred[:-lag]) for lag in LAGS)
        if strongest > min(0.7, 0.2 + 3 / sqrt(len(order))) * (centred @ centred):
            related += 1
    return 2 * related > len(columns)
