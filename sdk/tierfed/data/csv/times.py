"""Dates and times as loggers and spreadsheets write them, read as seconds."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from math import nan

import numpy as np

from tierfed.data.csv.numbers import MISSING
from tierfed.data.wording import fold
from tierfed.util.arrays import Array
from tierfed.util.time_of_day import DAY

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_EPOCH = date(1970, 1, 1).toordinal()
_DATE = r"""
    (?P<year_first>\d{4}[-/.]\d\d?[-/.]\d\d? | (?:1[89]|20)\d\d-(?:0\d|1[0-2]))
  | (?P<year_last>\d\d?[-/]\d\d?[-/]\d\d(?:\d\d)? | \d\d?\.\d\d?\.\d{4} | \d\d?\.\d\d?\.\d\d(?=[ ]))
  | (?P<named>\d\d?[-. ]+[a-z]{3,9}[-., ]+\d\d(?:\d\d)? | [a-z]{3,9}\.?[ ]\d\d?,?[ ]\d{4})
  | (?P<days>\d{1,5})[ ]days?
"""
_CLOCK = r"""
    (?P<clock>\d{1,4}:\d\d?:\d\d? | \d{1,4}:\d\d | \d\d?\.\d\d\.\d\d) (?:[.,:](?P<fraction>\d+))?
    [ ]?(?P<half>[ap]m)?
    [ ]?(?:z|utc|gmt)?(?P<zone>[+-]\d\d(?::?\d\d)?)?
"""
_MOMENT = re.compile(rf"\[?(?:{_DATE})?(?:(?:^|(?<=\[)|,?[ t_]){_CLOCK})?\]?", re.VERBOSE)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? ")
_YEAR_AFTER_CLOCK = re.compile(r"^([a-z]{3} \d\d?) ([\d:.]+)(?: [a-z]{3,4})? (\d{4})$")
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?(Z|[+-]\d\d:\d\d)?")


def is_moment(cell: str) -> bool:
    """Say whether a cell is a date, a time of day, or both."""
    return has_date(cell) or has_clock(cell)


def has_date(cell: str) -> bool:
    found = _parts(fold(cell))
    return bool(found and (found["year_first"] or found["year_last"] or found["named"] or found["days"]))


def has_clock(cell: str) -> bool:
    found = _parts(fold(cell))
    return bool(found and found["clock"])


def _parts(word: str) -> re.Match[str] | None:
    """Find the parts of a date and time. One that starts with a weekday is first put in the usual order."""
    if word[:1].isalpha():
        word = _YEAR_AFTER_CLOCK.sub(r"\1 \3 \2", _WEEKDAY.sub("", " ".join(word.split())))
    return _MOMENT.fullmatch(word)


class DateParser:
    """A parser for one column of dates and times. `all_cells` gives the whole column, should a date be ambiguous."""

    def __init__(self, all_cells: Callable[[], Iterable[str]]) -> None:
        self._all_cells = all_cells
        self._days: dict[str, int] = {}
        self._latest = nan

    def plain_column(self, cells: Sequence[str]) -> Array | None:
        """Parse dates and times in the ISO order, and in one time zone, quickly. Return None for any others."""
        first = _ISO.fullmatch(cells[0])
        if not first:
            return None
        zone = first[1] or ""
        text = "\n".join(cells) + "\n"
        if zone:
            text = text.replace(zone + "\n", "\n")
        dashes = 2 * len(cells)
        if "+" in text or "Z" in text or text.count("-") != dashes or (zone and len(cells) != _ending(cells, zone)):
            return None
        try:
            moments = np.array(text.split("\n")[:-1] if zone else cells, "datetime64[us]")
        except ValueError:
            return None
        return moments.astype(np.int64) / 1e6 - _offset(zone.strip("Z"))

    def cell(self, cell: str) -> float:
        """Parse one cell, or raise a ValueError that completes a sentence about it."""
        word = " ".join(cell.lower().split()) if cell.isascii() else fold(cell)
        if word in MISSING or word == "nat":
            return nan
        found = _parts(word)
        if not found:
            raise ValueError("is not a date or a time; write it as in 2025-03-04 08:00:00")
        seconds = _seconds_of_day(found)
        written = found["year_first"] or found["year_last"] or found["named"]
        if written:
            if written not in self._days:
                self._days[written] = _day(written, bool(found["year_last"]) and self._is_day_first)
            seconds += DAY * self._days[written]
        elif found["days"]:
            seconds += DAY * int(found["days"])
        elif seconds < self._latest:  # A time of day that falls by over half a day has passed midnight.
            seconds += DAY * round((self._latest - seconds) / DAY)
        self._latest = seconds
        return seconds

    @cached_property
    def _is_day_first(self) -> bool:
        """Settle dates such as 03/04/2025 by the first that is possible in only one order.

        If there is none, take the order in which the dates lie closer together, as a log's do.
        """
        days: dict[bool, set[int]] = {True: set(), False: set()}
        previous = ""
        for cell in self._all_cells():
            if cell[:8] != previous and (found := _parts(fold(cell))) and found["year_last"]:
                previous = cell[:8]
                possible = []
                for order in days:
                    with suppress(ValueError):
                        days[order].add(_day(found["year_last"], order))
                        possible.append(order)
                if len(possible) == 1 or "." in found["year_last"]:
                    return possible != [False]
        return min(days, key=lambda order: max(days[order], default=0) - min(days[order], default=0))


def _ending(cells: Sequence[str], zone: str) -> int:
    return sum(cell.endswith(zone) for cell in cells)


def _day(written: str, is_day_first: bool) -> int:
    """Return a date as days since 1970."""
    numbers = [int(number) for number in re.findall(r"\d+", written)]
    name = re.search("[a-z]{3}", written)
    try:
        if name:
            day, year = numbers
            month = _MONTHS.index(name[0]) + 1
        elif written[:4].isdecimal():
            year, month, day = (*numbers, 1)[:3]
        else:
            day, month, year = numbers if is_day_first else (numbers[1], numbers[0], numbers[2])
        return date(year if year >= 100 else 2000 + year, month, day).toordinal() - _EPOCH
    except ValueError as error:
        raise ValueError("is not a possible date; write every date in one order, as in 2025-03-04") from error


def _seconds_of_day(found: re.Match[str]) -> float:
    if not found["clock"]:
        return 0.0
    parts = [int(part) for part in re.split("[:.]", found["clock"])]
    if len(parts) == 2:  # With a fraction, these are minutes and seconds, as a spreadsheet shows them.
        parts = [0, *parts] if found["fraction"] else [*parts, 0]
    hours, minutes, seconds = parts
    if found["half"]:
        hours = hours % 12 + (12 if found["half"] == "pm" else 0)
    fraction = float(f"0.{found['fraction'] or 0}")
    return 3600 * hours + 60 * minutes + seconds + fraction - _offset(found["zone"] or "")


def _offset(zone: str) -> int:
    """Return the seconds by which a zone such as +01:00 is ahead of UTC."""
    digits = zone[1:].replace(":", "")
    seconds = 3600 * int(digits[:2] or 0) + 60 * int(digits[2:] or 0)
    return -seconds if zone.startswith("-") else seconds
