"""Checking the codes in a job's data against the tables in which its model looks them up."""

import logging

import numpy as np

from tierfed.data import read_data
from tierfed.data.lazy import blocks
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed_export.model.code_ranges import channel_of
from tierfed_export.model.objectives import Objective

MOST_STRAYS = 0.01
"""Up to this share of an input's codes may lie beyond its table, and are taken for faulty readings."""
log = logging.getLogger(__name__)


def check_codes(objective: Objective, job: Job) -> None:
    """Refuse a table that is too small for the numbers in the data at hand. A negative code stands for none."""
    schema = objective.schema
    paths = [job.locate(path) for path in (job.data.train, job.data.test) if path is not None]
    path = next((path for path in paths if path.exists()), None)
    if not (objective.codes and path):
        return
    words = {place for places in schema.category_places().values() for place in places}
    ranges = {place: span for place, span in objective.codes.ranges.items() if place not in words}
    if not ranges:
        return
    places = list(ranges)
    highs = np.array([span.high for span in ranges.values()])
    data = read_data(path, schema)
    strays = np.zeros(len(places))
    largest = np.zeros(len(places))
    for block in blocks(data.x):
        codes = block.reshape(len(block), -1)[:, places]
        strays += (codes >= highs).sum(axis=0)
        largest = np.fmax(largest, np.fmax.reduce(codes))
    if not strays.any():
        return
    worst = int(np.where(strays > 0, largest, -1).argmax())
    channel = channel_of(places[worst], schema)
    columns = schema.columns or ()
    name = f"column {columns[channel]!r}" if len(columns) == schema.channels else f"input {channel}"
    finding = (
        f"{path}: {name} has codes up to {largest[worst]:,.0f}, "
        f"and the model's table has rows for those up to {highs[worst] - 1:,.0f}"
    )
    fix = f"give it {largest[worst] - highs[worst] + 1:,.0f} more"
    if strays.max() > MOST_STRAYS * len(data):
        raise UsageError(f"{finding}; {fix}")
    log.warning("%s. The few beyond them count as missing; to learn them, %s.", finding, fix)
