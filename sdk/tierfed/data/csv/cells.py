"""Turning a block of a table's text into columns: by numpy if it is plain, and otherwise cell by cell."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierfed.data.csv.dialect import SPACES, OnBroken, Row, Sheet, pass_over
from tierfed.data.csv.lines import Block
from tierfed.data.csv.numbers import NotANumber, Numbers, decimal_mark, is_number
from tierfed.data.csv.times import DateParser
from tierfed.data.wording import quote
from tierfed.errors import UsageError
from tierfed.util.arrays import Array

TIME = -1
"""The key of the times among a block's columns. They keep float64, and their column may be an input too."""
_USUALLY_MISSING = ("", "NA", "?")
_TOTALS = frozenset({"total", "totals", "subtotal", "grand total"})


@dataclass
class Cells:
    """The rows of one block, by column."""

    lines: Sequence[int]
    """Each row's line in the file."""
    columns: dict[int, Any]
    """For each place in use, an array of numbers or a sequence of words."""
    headers: Sequence[int] = ()
    """The lines that repeat the header."""


class CellParser:
    """A parser for the columns that a job uses, at their places in one sheet."""

    def __init__(
        self, sheet: Sheet, numbers: Sequence[int], words: Sequence[int], time: Sequence[int], missing: Sequence[str]
    ) -> None:
        self._sheet = sheet
        self._number_places = list(dict.fromkeys(numbers))
        self._word_places = words
        self._time_places = time
        self._missing = missing
        edge = re.escape(sheet.delimiter)
        self._lacks_a_cell = re.compile(f"{edge}(?:{edge}|$)|^{edge}|NA|[?]").search
        self._numbers = Numbers(".", missing)
        self._is_mark_known = False
        self._dates = DateParser(lambda: (self._time_in(cells) for _, cells in self._all_rows()))
        self.has_dates: bool | None = None
        """Whether the time column holds dates and times, and not numbers. None until a row has shown it."""

    def parse(self, block: Block, on_broken: OnBroken, is_log: bool) -> Cells:
        return self._plainly(block) or self._carefully(block, on_broken, is_log)

    def _plainly(self, block: Block) -> Cells | None:
        """Parse a block in which each line is a row, and each number plain. Return None for any other."""
        if not self._is_plain(block.text):
            return None
        lines = block.text.removesuffix("\n").split("\n")
        numbers: Sequence[int] = range(block.line, block.line + len(lines))
        if "" in lines:
            numbers = [number for number, line in zip(numbers, lines, strict=True) if line]
        rows = self._loaded(lines)
        if rows is None and self._sheet.delimiter != SPACES:
            rows = self._loaded([self._with_nan(line) if self._lacks_a_cell(line) else line for line in lines])
        if rows is None or len(rows) != len(numbers):
            return None
        columns = {place: self._numbers.checked(rows[str(place)]) for place in self._number_places}
        if any(values is None for values in columns.values()):
            return None
        cells = Cells(numbers, columns | {place: rows[str(place)] for place in self._word_places})
        parts = [rows[str(place)] for place in self._time_places]
        if self.has_dates:
            cells.columns[TIME] = self._times(
                numbers, (parts[0] if len(parts) == 1 else parts[0] + " " + parts[1]).tolist()
            )
        elif parts:
            cells.columns[TIME] = parts[0]
        return cells

    def _loaded(self, lines: list[str]) -> Array | None:
        """Return the lines as records with a field for each place, or None if numpy cannot read them."""
        delimiter = self._sheet.delimiter
        width = len(self._sheet.names)
        # Some loggers end every row with a delimiter.
        has_spare = delimiter != SPACES and lines[0].endswith(delimiter) and lines[0].count(delimiter) == width
        types = dict.fromkeys(range(width + 1 if has_spare else width), "U1") | dict.fromkeys(self._word_places, "O")
        types |= dict.fromkeys(self._time_places, "O" if self.has_dates else "f8")
        types |= dict.fromkeys(self._number_places, "f8")
        try:
            rows = np.loadtxt(
                lines,
                [(str(place), kind) for place, kind in types.items()],
                comments=None,
                delimiter=None if delimiter == SPACES else delimiter,
                quotechar='"',
                ndmin=1,
            )
        except ValueError:
            return None
        return None if has_spare and (rows[str(width)] != "").any() else rows

    def _with_nan(self, line: str) -> str:
        """Write `nan` in a line's cells that lack a number, since numpy knows no other spelling."""
        cells = line.split(self._sheet.delimiter)
        places = [place for place in self._number_places if place < len(cells) and cells[place] in _USUALLY_MISSING]
        if len(places) == len(self._number_places) or '"' in line:  # It may be a blank row.
            return line
        for place in places:
            cells[place] = "nan"
        return self._sheet.delimiter.join(cells)

    def _is_plain(self, text: str) -> bool:
        delimiter = self._sheet.delimiter
        if not self._number_places or not text.strip() or (self._time_places and self.has_dates is None):
            return False
        if self._numbers.mark == "," or (delimiter == ";" and not self._is_mark_known and "." in text):
            return False
        if '"' in text and (text.count('"') % 2 or (delimiter != SPACES and (' "' in text or '" ' in text))):
            return False
        return "\0" not in text and "otal" not in text and "OTAL" not in text

    def _carefully(self, block: Block, on_broken: OnBroken, is_log: bool) -> Cells:
        headers: list[int] = []
        found = self._sheet.rows_of(block, on_broken, headers.append)
        rows = [row for row in found if self._is_sample(*row, on_broken, is_log)]
        lines = [line for line, _ in rows]
        cells = Cells(lines, {place: [cells[place] for _, cells in rows] for place in self._word_places}, headers)
        if not rows:
            return cells
        for place in self._number_places:
            cells.columns[place] = self._number_column(lines, place, [cells[place] for _, cells in rows])
        if self._time_places:
            cells.columns[TIME] = self._times(lines, [self._time_in(cells) for _, cells in rows])
        return cells

    def _time_in(self, cells: Sequence[str]) -> str:
        return " ".join(cells[place] for place in self._time_places)

    def _is_sample(self, line: int, cells: Sequence[str], on_broken: OnBroken, is_log: bool) -> bool:
        """Refuse a row of totals, and pass over a logger's message that happens to have a cell for each column."""
        is_first_used = 0 in self._number_places or 0 in self._word_places
        if cells[0].strip().lower() in _TOTALS and not is_first_used:
            raise UsageError(f"{self._sheet.path}, line {line}: {quote(cells[0])} is not a sample; remove the row")
        if is_log and self._number_places and all(self._is_word(cells[place]) for place in self._number_places):
            text = quote(self._sheet.delimiter.join(cells))
            on_broken(line, f"{self._sheet.path}, line {line}: {text} has no reading; correct the row or remove it")
            return False
        return True

    def _is_word(self, cell: str) -> bool:
        if not cell[:1].isalpha():
            return False
        try:
            self._numbers.cell(cell)
        except ValueError:
            return not is_number(cell)
        return False

    def _number_column(self, lines: Sequence[int], place: int, cells: Sequence[str]) -> Array:
        self._settle_mark(cells)
        values = self._numbers.plain_column(cells)
        return self._each(lines, place, cells, self._numbers.cell) if values is None else values

    def _times(self, lines: Sequence[int], cells: Sequence[str]) -> Array:
        place = self._time_places[-1]
        if self.has_dates is None and any(map(str.strip, cells)):
            self.has_dates = 2 * sum(map(is_number, cells)) < sum(bool(cell.strip()) for cell in cells)
        if not self.has_dates:
            self._settle_mark(cells)
            return self._each(lines, place, cells, self._numbers.cell)
        values = self._dates.plain_column(cells)
        return self._each(lines, place, cells, self._dates.cell) if values is None else values

    def _each(self, lines: Sequence[int], place: int, cells: Sequence[str], parse: Callable[[str], float]) -> Array:
        """Parse a column cell by cell, and say where the first bad one is."""
        values = np.empty(len(cells))
        name = self._sheet.names[place]
        for row, cell in enumerate(cells):
            try:
                values[row] = parse(cell)
            except ValueError as error:
                fix = _fix_for_a_word(name, cell) if isinstance(error, NotANumber) else ""
                raise UsageError(
                    f"{self._sheet.path}, line {lines[row]}, column {quote(name)}: {quote(cell)} {error}{fix}"
                ) from error
        return values

    def _settle_mark(self, cells: Sequence[str]) -> None:
        """Find the file's decimal mark, once a column shows that it has one."""
        text = "" if self._is_mark_known else "".join(cells)
        if "." not in text and "," not in text and text.isascii():
            return
        places = [*self._number_places, *(() if self.has_dates else self._time_places)]
        rows = ((line, [cells[place] for place in places]) for line, cells in self._all_rows())
        try:
            self._numbers = Numbers(decimal_mark(rows, self._sheet.delimiter), self._missing)
        except ValueError as error:
            raise UsageError(f"{self._sheet.path}, {error}") from error
        self._is_mark_known = True

    def _all_rows(self) -> Iterator[Row]:
        return self._sheet.rows(pass_over)


def _fix_for_a_word(column: str, cell: str) -> str:
    if any(map(str.isdigit, cell)):
        fix = "; write a plain number, with no unit"
    else:
        fix = "; correct it, or if that word stands for no reading, list it in missing = [...] under [data]"
    return f"{fix}. For a column of categories, add categories = {{ {json.dumps(column[:40])} = [] }} under [data]"
