"""What each of a table's columns holds, as far as its first rows show."""

import re
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Literal, NamedTuple

from tierfed.data.csv.dialect import Sheet, pass_over
from tierfed.data.csv.numbers import MISSING, is_number
from tierfed.data.csv.times import has_clock, has_date, is_moment
from tierfed.data.wording import fold

SAMPLED_CELLS = 100_000
SAMPLED_ROWS = 1000

_UNIT = r"(s|sec|secs|seconds|ms|msec|millis|milliseconds|us|\u03bcs|usec|micros|microseconds|ns|nanos|nanoseconds)"
_TIME_NAME = re.compile(
    rf"((.* )?(time|timestamp|datetime|date|epoch|uptime|zeit|elapsed|ts)|t|time stamp|unix|millis|micros|seconds|ms)"
    rf"( ?{_UNIT}| (min|minutes|h|hours|days|utc|local))?"
)
_LEADING_NUMBER = re.compile(r"-?\d+([.,]\d+)?([eE][+-]?\d+)?")
_WITH_UNIT = re.compile(r"[^\w\s]{1,2} ?\d[\d.,' ]*\)?|[+-]?[\d.,' ]*\d ?[^\d\s]{1,6}\d?")


class Column(NamedTuple):
    """One column of a table."""

    name: str
    kind: Literal["numbers", "words", "time"]
    cells: list[str]
    """Its first cells, without the missing ones."""


def describe_columns(sheet: Sheet, missing: Sequence[str] = ()) -> list[Column]:
    """Describe each of the sheet's columns, in order. `missing` are the job's own spellings of a missing value."""
    absent = MISSING | set(map(fold, missing))
    count = max(20, min(SAMPLED_ROWS, SAMPLED_CELLS // len(sheet.names)))
    rows = [cells for _, cells in islice(sheet.rows(pass_over), count)]
    columns = []
    for place, name in enumerate(sheet.names):
        cells = [row[place] for row in rows if fold(row[place]) not in absent]
        columns.append(Column(name, _kind(name, cells), cells))
    return columns


def time_column(columns: Sequence[Column]) -> str | None:
    """Return the column that best says when a row was read: the one with the most different values."""
    times = [column for column in columns if column.kind == "time" and column.name]
    best = max(times, key=lambda column: (len(set(column.cells)), any(map(has_clock, column.cells))), default=None)
    return best.name if best else None


def time_places(sheet: Sheet, place: int) -> tuple[int, ...]:
    """Return where a sheet's times are: at this place, or at two if a date and its time of day have a column each."""
    _, cells = next(sheet.rows(pass_over), (0, []))
    dates = [other for other, cell in enumerate(cells) if is_moment(cell) and not has_clock(cell)]
    clocks = [other for other, cell in enumerate(cells) if has_clock(cell) and not has_date(cell)]
    if place in dates and clocks:
        return place, clocks[0]
    return (dates[0], place) if place in clocks and dates else (place,)


def words_of(name: str) -> str:
    """Spell a column's name as plain words: `elapsedTime_(ms)` is `elapsed time ms`."""
    return " ".join(re.findall(r"[^\W_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


def _kind(name: str, cells: Sequence[str]) -> Literal["numbers", "words", "time"]:
    others = [cell for cell in cells if not is_number(cell)]
    if 2 * len(others) <= len(cells):
        return "time" if _TIME_NAME.fullmatch(words_of(name)) and _mostly_rise(cells) else "numbers"
    if 2 * sum(map(is_moment, others)) > len(others):
        return "time"
    # Numbers with a unit are no categories. Reading them as numbers refuses them.
    return "numbers" if all(_WITH_UNIT.fullmatch(fold(cell)) for cell in others) else "words"


def _mostly_rise(cells: Sequence[str]) -> bool:
    """Say whether numbers run in order as a clock's do, but for its restarts. A reaction time does not."""
    values = [float(found[0].replace(",", ".")) for cell in cells if (found := _LEADING_NUMBER.search(cell))]
    rises = sum(later > earlier for earlier, later in pairwise(values))
    falls = sum(later < earlier for earlier, later in pairwise(values))
    return 4 * min(rises, falls) <= max(rises, falls)
