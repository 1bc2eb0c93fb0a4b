"""Bringing a log's readings to an even rate."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tierfed.data.csv.kinds import words_of
from tierfed.data.csv.reader import Table
from tierfed.data.labels import Labels
from tierfed.data.limits import check_size
from tierfed.data.logs.stretches import GAP, Stretches, find_stretches, usual_steps
from tierfed.data.wording import quote
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import BLOCK, Array, Floats

_UNITS = {
    1e-3: "ms|msec|millis|milliseconds",
    1e-6: "us|\u03bcs|usec|micros|microseconds",
    1e-9: "ns|nanos|nanoseconds",
    1.0: "s|sec|secs|seconds",
    60.0: "min|mins|minutes",
    3600.0: "h|hr|hrs|hours",
    86400.0: "days",
}
"""The seconds in each unit, and how a column's name may spell it."""
_SINCE_1970 = (1e9, 4.2e9)
"""A clock that counts the seconds since 1970 reads within this range."""
PLAUSIBLE_RISE = 4
IMPLAUSIBLE_RISE = 30
"""A unit under which `rate` would multiply the readings by more than this is the wrong one."""
_SLACK = 1e-3
"""The share of a step by which rounding may have moved a time."""


def resampled(table: Table, schema: Schema) -> tuple[Table, Stretches]:
    """Return the table at the schema's rate, and its stretches. The gaps stay those of the file's own rows.

    Numbers are interpolated along straight lines. Labels and categories are those of the nearest row.
    """
    assert table.times is not None and schema.rate
    step = 1 / schema.rate / _unit(table, schema)
    stretches = find_stretches(table, GAP * step)
    spans = np.nan_to_num(table.times[stretches.ends - 1] - table.times[stretches.firsts])
    counts = np.floor(spans / step + _SLACK) + 1
    total = int(min(counts.sum(), 1e18))
    check_size(f"{table.path} at rate = {schema.rate:g}", total, total * table.inputs.itemsize * table.inputs.shape[1])
    lengths = np.where(counts >= schema.window, counts, 0).astype(np.int64)
    ends = np.cumsum(lengths)

    is_category = np.array([name in schema.categories for name in schema.columns or ()])
    inputs = _Resampled(table.inputs, int(lengths.sum()), is_category)
    y = None if table.y is None else _Resampled(_values(table.y), len(inputs.values), schema.task != "regression")
    owners = None if table.owners is None else _Resampled(table.owners.codes, len(inputs.values), True)
    for index in np.flatnonzero(lengths):
        rows = slice(stretches.firsts[index], stretches.ends[index])
        start = ends[index] - lengths[index]
        rows_per_step = (rows.stop - rows.start - 1) * step / max(spans[index], step)
        for places in _places(table.times[rows], step, lengths[index]):
            for column in filter(None, (inputs, y, owners)):
                column.fill(start, rows, places, reach=int(rows_per_step / 2 + _SLACK))
            start += len(places)
    table = replace(
        table,
        inputs=inputs.values,
        y=_with_values(table.y, y.values) if y else None,
        owners=replace(table.owners, codes=owners.values) if table.owners and owners else None,
        times=None,
    )
    return table, Stretches(ends - lengths, ends, stretches.gaps)


def _values(y: Labels | Floats) -> Array:
    return y.codes if isinstance(y, Labels) else y


def _with_values(y: Labels | Floats | None, values: Array) -> Labels | Floats:
    return replace(y, codes=values) if isinstance(y, Labels) else values


class _Resampled:
    """Some columns at the new rate. Those that `is_discrete` marks take the nearest row's value."""

    def __init__(self, source: Array, rows: int, is_discrete: Array | bool) -> None:
        self.values = np.empty((rows, *source.shape[1:]), source.dtype)
        self._source = source
        self._is_discrete = is_discrete

    def fill(self, start: int, stretch: slice, places: Array, reach: int) -> None:
        """Fill rows from `start` on with the values at these fractional rows of a stretch."""
        source = self._source[stretch]
        values = source[np.rint(places).astype(np.int64)]
        if not np.all(self._is_discrete):
            values = np.where(self._is_discrete, values, _interpolated(source, places, reach))
        self.values[start : start + len(places)] = values


def _places(times: Array, step: float, count: int) -> Iterator[Array]:
    """Yield, in blocks, the fractional row of a stretch at which each new reading lies."""
    block = max(1, BLOCK * count // max(count, len(times)) // 8)
    for start in range(0, count, block):
        wanted = step * np.arange(start, min(start + block, count))
        first = max(0, int(np.searchsorted(times, times[0] + wanted[0], side="right")) - 1)
        first = int(np.searchsorted(times, times[first]))
        last = int(np.searchsorted(times, times[0] + wanted[-1]))
        # Rows that share a coarse time are spread evenly up to the next time.
        known, rows = np.unique(times[first : last + 1] - times[0], return_index=True)
        places = np.interp(wanted, known, first + rows)
        nearest = np.rint(places)
        yield np.where(np.abs(places - nearest) < _SLACK, nearest, places)


def _interpolated(readings: Floats, places: Array, reach: int) -> Array:
    before = np.floor(places).astype(np.int64)
    after = np.ceil(places).astype(np.int64)
    low = _smoothed(readings, before, reach)
    between: Array = low + (places - before)[:, None] * (_smoothed(readings, after, reach) - low)
    return between


def _smoothed(readings: Floats, rows: Array, reach: int) -> Array:
    """Average each row with `reach` rows on both sides, so that a lower rate does not alias fast changes."""
    if not reach:
        return readings[rows]
    reaches = np.minimum(reach, np.minimum(rows, len(readings) - 1 - rows))
    first = (rows - reaches).min()
    near = readings[first : (rows + reaches).max() + 1]

    def sums(values: Array) -> Array:
        running = np.cumsum(np.pad(values, [(1, 0), (0, 0)]), axis=0, dtype=np.float64)
        within: Array = running[rows + reaches + 1 - first] - running[rows - reaches - first]
        return within

    with np.errstate(invalid="ignore"):
        means: Array = sums(np.nan_to_num(near)) / sums(~np.isnan(near))
    return means


def _unit(table: Table, schema: Schema) -> float:
    """Return the seconds in one unit of the time column: by its name, by its size, or by what suits the rate."""
    assert table.times is not None and schema.time and schema.rate
    steps = usual_steps(table.times)
    if table.has_dates or not len(steps):
        return 1.0
    for unit, spellings in _UNITS.items():
        if re.search(rf"(^| |time|stamp)({spellings})( |$)", words_of(schema.time).replace("timestamps", "")):
            return unit
    size = np.nanmedian(table.times[:BLOCK])
    rises = {unit: float(np.median(steps)) * unit * schema.rate for unit in (1.0, 1e-3, 1e-6, 1e-9)}
    plausible = [unit for unit, rise in rises.items() if rise <= IMPLAUSIBLE_RISE]
    for unit in plausible:
        if _SINCE_1970[0] <= size * unit <= _SINCE_1970[1] and rises[unit] > 1e-4:
            return unit
    if plausible and rises[plausible[0]] <= PLAUSIBLE_RISE:
        return plausible[0]
    raise UsageError(
        f"{table.path}: column {quote(schema.time)} rises by {np.median(steps):g} a row, and beside rate = "
        f"{schema.rate:g} its unit is unclear; end its name with _s, _ms, _us or _ns, or correct rate under [data]"
    )
