"""Irradiance over time, in W/m2: a clear day's curve, or a file of measurements."""

import re
from dataclasses import dataclass
from itertools import islice
from math import pi, sin
from pathlib import Path
from typing import Protocol

import numpy as np

from tierfed.data.csv.dialect import Sheet, open_sheet
from tierfed.data.csv.numbers import Numbers, decimal_mark
from tierfed.data.wording import fold, listing, quote
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.util import time_of_day
from tierfed.util.arrays import Array

RATED = 1000.0
"""The irradiance at which a panel gives its rated watts, and that of a clear noon."""
MOST_ROWS = 600_000
LONGEST_STEP = 6 * 3600.0
_TIME = ("time", "time (hh:mm)", "timestamp", "datetime")
_IRRADIANCE = ("irradiance", "ghi", "ghi (w/m^2)")
_CLOCK = re.compile(r"(?<!\d)(\d{1,2}:\d\d(?::\d\d)?)(?:\.\d+)?\s*([ap]m)?")


class Sunshine(Protocol):
    """The irradiance at a time, which is given in seconds from the midnight before the run."""

    def __call__(self, clock: float) -> float: ...


@dataclass(frozen=True)
class ClearDays:
    """Sunshine that follows half a sine wave through the hours of daylight, the same every day."""

    daylight: str

    def __call__(self, clock: float) -> float:
        sunrise, length = time_of_day.span(self.daylight)
        return RATED * sin(pi * min(1.0, (clock - sunrise) % time_of_day.DAY / length))


@dataclass(frozen=True)
class Trace:
    """Measured sunshine, as evenly spaced values joined by lines. It starts again when it ends."""

    values: Array
    first: float
    step: float

    def __call__(self, clock: float) -> float:
        index, part = divmod((clock - self.first) / self.step, 1)
        before = self.values[int(index) % len(self.values)]
        after = self.values[int(index + 1) % len(self.values)]
        return float(before + part * (after - before))


def sunshine_of(job: Job) -> Sunshine:
    """Make the job's sunshine: its file of measurements, from `emulation.day` on, or else clear days."""
    emulation = job.emulation
    if emulation.sunshine is None:
        return ClearDays(emulation.daylight)
    path = job.locate(emulation.sunshine)
    if not path.is_file():
        raise UsageError(f"emulation.sunshine is {path}, which is not a file; paths are relative to the job file")
    trace = read_trace(path)
    days = round(len(trace.values) * trace.step / time_of_day.DAY)
    if emulation.day > days:
        raise UsageError(f"emulation.day is {emulation.day}, but {path} has {days} days")
    return Trace(trace.values, trace.first - (emulation.day - 1) * time_of_day.DAY, trace.step)


def read_trace(path: Path) -> Trace:
    """Read a CSV file of times and irradiances, which must cover whole days in even steps."""
    sheet = open_sheet(path, (*_TIME, *_IRRADIANCE))
    time = _column(sheet, _TIME)
    irradiance = _column(sheet, _IRRADIANCE)
    rows = [(line, (cells[time], cells[irradiance])) for line, cells in islice(sheet.rows(), MOST_ROWS + 1)]
    if not 2 <= len(rows) <= MOST_ROWS:
        raise UsageError(f"{path} must have from 2 to {MOST_ROWS:,} rows")
    try:
        numbers = Numbers(decimal_mark(((line, cells[1:]) for line, cells in rows), sheet.delimiter), ())
    except ValueError as error:
        raise UsageError(f"{path}, {error}") from error
    times, values = np.array([_read_row(path, line, *cells, numbers) for line, cells in rows]).T
    steps = np.diff(times) % time_of_day.DAY
    wrong = np.flatnonzero((steps != steps[0]) | (steps == 0) | (steps > LONGEST_STEP))
    if len(wrong):
        raise UsageError(f"{path}, line {rows[wrong[0] + 1][0]}: times must rise in even steps, of six hours at most")
    if len(values) * steps[0] % time_of_day.DAY:
        raise UsageError(f"{path} covers {len(values) * steps[0] / 3600:g} hours; give whole days, as it is repeated")
    if 0 < values.max() <= 2:
        raise UsageError(f"{path} peaks at {values.max():g}, which looks like kW/m2; give W/m2, where noon is 1000")
    return Trace(values.clip(min=0), float(times[0]), float(steps[0]))


def _column(sheet: Sheet, names: tuple[str, ...]) -> int:
    found = [index for index, name in enumerate(sheet.names) if fold(name) in names]
    if len(found) != 1:
        raise UsageError(f"{sheet.path} needs one column called {names[0]}; it has {listing(sheet.names)}")
    return found[0]


def _read_row(path: Path, line: int, time: str, cell: str, numbers: Numbers) -> tuple[float, float]:
    """Parse one row into its time of day, in seconds, and its irradiance."""
    try:
        found = _CLOCK.search(fold(time))
        seconds = time_of_day.seconds_of(found[1] if found else "")
    except ValueError as error:
        raise UsageError(f"{path}, line {line}: {quote(time)} has no time of day, such as 06:30") from error
    if found and found[2]:
        noon = time_of_day.DAY / 2
        seconds %= noon
        if found[2] == "pm":
            seconds += noon
    try:
        value = numbers.cell(cell)
    except ValueError:
        value = np.nan
    if not -50 <= value <= 2 * RATED:  # A pyranometer reads a little below zero at night.
        raise UsageError(f"{path}, line {line}: {quote(cell)} is not an irradiance from 0 to 2,000 W/m2")
    return seconds, value
