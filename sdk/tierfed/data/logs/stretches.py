"""A log's unbroken stretches: the rows of one owner, with no gap in their times and no broken line among them."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tierfed.data.csv.reader import Table
from tierfed.data.labels import Labels
from tierfed.errors import UsageError
from tierfed.util.arrays import BLOCK, Array, Indices

GAP = 1.5
"""A gap is a step so many times as long as the log's long steps. One lost reading in an even log makes one."""
JITTER = 3.0
"""Steps of up to so many times the median count among a log's usual ones."""
SAMPLED_STEPS = 1 << 14
"""The usual step is that of a log's first rows, so that it stays the same as the log grows."""


class Stretches(NamedTuple):
    """The first row of each stretch, and the row after its last."""

    firsts: Indices
    ends: Indices
    gaps: Indices
    """The rows before which the time leaps or runs backward."""


def by_owner(table: Table) -> Table:
    """Return a table in which each owner's rows lie together, in their order."""
    if table.owners is None or len(_changes(table.owners.codes)) < len(table.owners.spellings):
        return table
    order = np.argsort(table.owners.codes, kind="stable")
    y = table.y
    if y is not None:
        y = replace(y, codes=y.codes[order]) if isinstance(y, Labels) else y[order]
    return replace(
        table,
        inputs=table.inputs[order],
        y=y,
        owners=replace(table.owners, codes=table.owners.codes[order]),
        times=None if table.times is None else table.times[order],
        # Nothing says whose a broken line was, so it breaks every owner's rows.
        breaks=_changes(np.searchsorted(table.breaks, order, side="right")),
    )


def find_stretches(table: Table, shortest_gap: float = 0.0) -> Stretches:
    """Find the stretches of a table whose owners' rows lie together. No step below `shortest_gap` is a gap."""
    none = np.empty(0, np.int64)
    owners = none if table.owners is None else _changes(table.owners.codes)
    gaps = none
    if table.times is not None:
        edges = [0, *owners.tolist(), len(table.times)]
        # Owners may log at different rates.
        gaps = np.concatenate(
            [first + _gaps(table, table.times[first:end], shortest_gap) for first, end in pairwise(edges)]
        )
    edges_of_all = np.unique(np.concatenate([[0, len(table.inputs)], owners, gaps, table.breaks]))
    return Stretches(edges_of_all[:-1], edges_of_all[1:], gaps)


def usual_steps(times: Array) -> Array:
    """Return the first steps from one time to the next, without gaps, and without those of a time that repeats."""
    steps = np.diff(times[: SAMPLED_STEPS + 1])
    steps = steps[steps > 0]
    if not len(steps):
        return steps
    usual: Array = steps[steps <= JITTER * np.quantile(steps, 0.5, method="lower")]
    return usual


def _gaps(table: Table, times: Array, shortest: float) -> Indices:
    first_steps = np.diff(times[: SAMPLED_STEPS + 1])
    if (first_steps < 0).sum() > max(1, (first_steps > 0).sum()):
        raise UsageError(f"{table.path}: its times mostly run backward; sort its rows, with the oldest first")
    usual = usual_steps(times)
    longest = max(GAP * np.quantile(usual, 0.9, method="lower"), shortest) if len(usual) else np.inf
    found = [np.empty(0, np.int64)]
    for start in range(0, len(times), BLOCK):
        steps = np.diff(times[start : start + BLOCK + 1])
        found.append(start + 1 + np.flatnonzero(~((steps >= 0) & (steps <= longest))))  # A missing time is a gap too.
    return np.concatenate(found)


def _changes(values: Array) -> Indices:
    """Return the rows whose value differs from the one before."""
    return np.flatnonzero(values[1:] != values[:-1]) + 1
