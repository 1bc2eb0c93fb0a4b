"""From a log's table to its samples."""

from dataclasses import replace
from math import ceil

import numpy as np

from tierfed.data.csv.reader import Table
from tierfed.data.dataset import Remark
from tierfed.data.labels import Labels
from tierfed.data.lazy import LazyArray
from tierfed.data.limits import check_size
from tierfed.data.logs.labelling import window_labels
from tierfed.data.logs.resampling import resampled
from tierfed.data.logs.stretches import Stretches, by_owner, find_stretches
from tierfed.data.logs.windows import Starts, WindowOwners, Windows
from tierfed.data.samples import Samples
from tierfed.errors import UsageError
from tierfed.schema import Schema


def cut_log(table: Table, schema: Schema) -> Samples:
    """Cut a table into windows, none of which spans two owners, a gap or a broken line."""
    table = by_owner(table)
    if not schema.rate:
        stretches = find_stretches(table)
    elif table.times is None:
        raise UsageError(f'{table.path}: rate needs the time of each row; add time = "<column>" under [data]')
    else:
        table, stretches = resampled(table, schema)
    starts = Starts(stretches, schema)
    memory = table.inputs.nbytes + len(starts) * max(8, 4 * schema.outputs if schema.has_targets else 0)
    check_size(table.path, len(starts), memory)

    owners = None
    if table.owners:
        owners = LazyArray([WindowOwners(np.array(table.owners.spellings, np.str_), table.owners.codes, starts)])
    row_labels = table.y
    samples = Samples(
        x=LazyArray([Windows(table.inputs, starts, schema)]),
        y=row_labels,
        owners=owners,
        words=table.words,
        remarks=(*table.remarks, *_remarks(table, stretches, len(starts), schema)),
        reach=ceil((schema.window + schema.horizon) / schema.stride) - 1,
        memory=memory,
    )
    if isinstance(row_labels, Labels):  # They are numbered later, by a schema that knows all the classes.
        return replace(samples, number=lambda labels, settled: window_labels(labels, starts, settled))
    return samples if row_labels is None else replace(samples, y=window_labels(row_labels, starts, schema))


def _remarks(table: Table, stretches: Stretches, windows: int, schema: Schema) -> list[Remark]:
    remarks = []
    if gaps := len(stretches.gaps):
        text = f"{table.path} has {gaps:,} {'gap' if gaps == 1 else 'gaps'} in {schema.time!r}, which no window spans."
        remarks.append(Remark(table.path, "gaps", gaps, text))
    if len(stretches.firsts) and not windows:
        text = f"{table.path} gives no sample: it has no {schema.window + schema.horizon} readings in a row"
        text += " without a gap." if gaps else "."
        remarks.append(Remark(table.path, "skipped file", 1, text))
    lengths = stretches.ends - stretches.firsts
    unused = int(lengths[lengths < schema.window + schema.horizon].sum())
    if windows and 2 * unused > lengths.sum():
        text = (
            f"{table.path}: {unused:,} of {lengths.sum():,} readings lie in stretches that are too short for a window."
        )
        remarks.append(Remark(table.path, "skipped rows", unused, text))
    return remarks
