"""A device's checks on its own data: which samples it uses, and what it tells the gateway about them."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from tierfed.data import Dataset
from tierfed.protocol.messages import Task
from tierfed.schema import Schema
from tierfed.screening.glitches import glitched
from tierfed.screening.survey import Readings, Survey
from tierfed.util.arrays import Indices
from tierfed_agent.data.holdout import split_rows


@dataclass(frozen=True)
class Screened:
    """The samples that a task may use. Those with a glitch are in neither set of rows."""

    rows: Indices
    held_out: Indices
    survey: Survey | None


_latest = WeakKeyDictionary[Dataset, tuple[object, Screened]]()
"""For each data set, the settings that it was last screened with, and the answer."""


def screen(data: Dataset, schema: Schema, task: Task, device: str) -> Screened:
    """Sort the samples for a task. The answer is remembered for as long as the data and the task's settings stay."""
    settings = (schema, task.holdout, task.leaves_out_glitches, task.limit, device)
    if data not in _latest or _latest[data][0] != settings:
        _latest[data] = settings, _screen(data, schema, task, device)
    return _latest[data][1]


def _screen(data: Dataset, schema: Schema, task: Task, device: str) -> Screened:
    rows, held_out = split_rows(data, task.holdout, device)
    if not task.leaves_out_glitches or schema.has_tokens:
        return Screened(rows, held_out, None)
    limit = task.limit
    if not limit and schema.usual:
        limit = schema.usual.limit
    left_out = glitched(data, schema, limit)
    survey = Readings.of(data, schema, left_out).survey(schema)
    if left_out[rows].all():  # Nothing is left to train on, so nothing is held out.
        return Screened(np.flatnonzero(~left_out), held_out[:0], survey)
    return Screened(rows[~left_out[rows]], held_out[~left_out[held_out]], survey)
