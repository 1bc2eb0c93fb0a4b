"""Opening a table of samples or readings, as R, MATLAB, pandas and serial loggers write one."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from tierfed.data.csv.dialect import (
    DELIMITERS,
    HEADER_WITHIN,
    SPACES,
    Row,
    Sheet,
    is_comment,
    is_data,
    is_numbered_header,
    is_numeric,
    names_in,
    separate_rows,
    sheet_under_header,
)
from tierfed.data.csv.lines import Cleaning, Lines
from tierfed.data.csv.numbers import MISSING, is_number
from tierfed.data.wording import fold, quote
from tierfed.errors import UsageError

SAMPLED_LINES = HEADER_WITHIN + 20
MOST_UNIT_ROWS = 2

_MONITOR_STAMP = re.compile(r"^\d\d:\d\d:\d\d\.\d{3} ?-> ", re.MULTILINE)
"""The time at which Arduino's serial monitor received a line, which is too coarse to say when it was read."""
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_CLOSING_SEMICOLON = re.compile(r";[ \t]*$", re.MULTILINE)
_NAME_OF_VALUE = re.compile(r"(?<![^\s,;|])([A-Za-z_]\w{0,63}) ?[:=] *")
"""The name before each value, as in `ax:0.1,ay:0.2`."""
_COMMA_BESIDE_NO_DIGIT = re.compile(r"(?<!\d),|,(?!\d)")
_DATE_THEN_TIME = re.compile(r"(\d{4}-\d\d-\d\d) (?=\d\d:\d\d)")


def open_table(
    path: Path, expected: Iterable[str] = (), header: Sequence[str] | None = None, encoding: str | None = None
) -> Sheet:
    """Find a table's delimiter, its columns' names and its first row.

    `expected` are names that help to tell the header from a title. `header` names the columns of a file that does not.
    """
    lines = Lines(path, encoding)
    cleanings, value_names = _logger_habits(lines.first(SAMPLED_LINES))
    lines = replace(lines, cleanings=cleanings)
    first = lines.first(SAMPLED_LINES)
    delimiters = _delimiters(first)
    if names := header or value_names:
        return _without_header(lines, first, delimiters, tuple(names))
    fix = "name the columns with header = [...] under [data], or in a first line"
    sheet = _with_unnamed_columns(sheet_under_header(lines, delimiters, expected, fix))
    return _below_units(sheet)


def holds_table(path: Path) -> bool:
    """Say whether a file's first lines are mostly rows of numbers, and not prose."""
    with path.open("rb") as file:
        lines = file.read(1 << 14).splitlines()
    rows = [re.findall(rb"[^\s,;|:=]+", line) for line in lines if line.strip()]
    with_numbers = sum(2 * sum(cell[-1:].isdigit() for cell in cells) >= len(cells) > 0 for cells in rows)
    return 2 * with_numbers >= len(rows) > 0


def _first_rows(sheet: Sheet) -> list[Row]:
    """Return some of the rows under a sheet's header, whether or not they fit it."""
    rows = separate_rows(sheet.lines.first(SAMPLED_LINES), sheet.delimiter)
    return [(line, cells) for line, cells in rows if line >= sheet.first_line]


def _typical(first: Sequence[str]) -> list[str]:
    """Return the later half of a file's first lines, which are past any title."""
    filled = [line for line in first if line.strip() and not is_comment(line)]
    return filled[len(filled) // 2 :]


def _are_most(count: int, lines: Sequence[object]) -> bool:
    return 2 * count > len(lines)


def _logger_habits(first: Sequence[str]) -> tuple[tuple[Cleaning, ...], tuple[str, ...]]:
    """Find what a serial logger adds to its rows. Return how to clean that off, and any names that it gives values."""
    cleanings: list[Cleaning] = [partial(_COLOUR.sub, "")] if any(map(_COLOUR.search, first)) else []
    typical = [_COLOUR.sub("", line) for line in _typical(first)]
    if _are_most(sum(bool(_MONITOR_STAMP.match(line)) for line in typical), typical):
        cleanings.append(partial(_MONITOR_STAMP.sub, ""))
        typical = [_MONITOR_STAMP.sub("", line) for line in typical]
    closed = [line for line in typical if line.count(";") == 1 and _CLOSING_SEMICOLON.search(line)]
    # A line such as `1,5;` under `a;b` ends with an empty cell.
    is_delimiter = any(";" in _CLOSING_SEMICOLON.sub("", line) for line in first[:1])
    if _are_most(len(closed), typical) and not is_delimiter:
        cleanings.append(partial(_CLOSING_SEMICOLON.sub, ""))
    named = Counter(tuple(_NAME_OF_VALUE.findall(line)) for line in typical if _NAME_OF_VALUE.match(line))
    for names, count in named.most_common(1):
        if _are_most(count, typical):
            return (*cleanings, partial(_without_names, names)), names
    return tuple(cleanings), ()


def _without_names(names: Sequence[str], text: str) -> str:
    """Take the names off each line that has just these, in this order. Any other line is then no row."""
    lines = text.split("\n")
    return "\n".join(
        _NAME_OF_VALUE.sub("", line) if tuple(_NAME_OF_VALUE.findall(line)) == names else line for line in lines
    )


def _delimiters(first: Sequence[str]) -> str:
    """Return the delimiters that a file may have."""
    typical = _typical(first)
    delimited = sum(not set(DELIMITERS).isdisjoint(line.strip()) for line in typical)
    spaced = sum(len(line.split()) > 1 for line in typical)
    if _are_most(spaced, typical) and not _are_most(delimited, typical):
        return SPACES
    text = "".join(first)
    present = "".join(delimiter for delimiter in DELIMITERS if delimiter in text)
    has_another = any(all(delimiter in line for line in typical) for delimiter in present.strip(","))
    if has_another and not _COMMA_BESIDE_NO_DIGIT.search(text):  # The commas are decimal marks.
        return present.strip(",")
    return present or ","


def _without_header(lines: Lines, first: Sequence[str], delimiters: str, names: tuple[str, ...]) -> Sheet:
    """Find the delimiter that gives a cell for each name, and the first row. Any header of the file's own is passed."""
    rows = {delimiter: list(separate_rows(first, delimiter)) for delimiter in delimiters}
    fitting = {delimiter: [row for row in rows[delimiter] if _fits(row[1], names)] for delimiter in delimiters}
    # Rows that fit both have decimal commas, so the comma is the last choice.
    delimiter = max(reversed(delimiters), key=lambda delimiter: len(fitting[delimiter]))
    if not fitting[delimiter]:
        if delimiter == SPACES and (joined := _joining_dates(lines, first)):
            return _without_header(joined, joined.first(SAMPLED_LINES), delimiters, names)
        for delimiter in sorted(delimiters, key=lambda delimiter: -sum(len(cells) for _, cells in rows[delimiter])):
            for line, cells in rows[delimiter][-1:]:
                raise UsageError(
                    f"{lines.path}, line {line}: {quote(delimiter.join(cells))} has {len(names_in(cells))} columns, "
                    f"but header under [data] names {len(names)}; give each column a name"
                )
        return Sheet(lines, delimiter, 1, names, 1)
    first_line = _first_sample(fitting[delimiter])
    # Only the very first line may be the end of a row that began before the logger listened.
    ragged = [line for line, cells in rows[delimiter] if 1 < line < first_line and is_data(cells)]
    first_line = min([first_line, *ragged])
    return Sheet(lines, delimiter, first_line, names, first_line)


def _first_sample(rows: Sequence[Row]) -> int:
    """Return the line of the first row that is no title or header: those are words alone, above rows with numbers."""
    with_numbers = sum(any(map(is_number, cells)) for _, cells in rows)
    if len(rows) > 1 and is_numbered_header(rows[0][1], [cells for _, cells in rows[1:]]):
        return rows[1][0]
    for line, cells in rows:
        is_title = not any(is_number(cell) or fold(cell) in MISSING - {""} for cell in cells)
        if not is_title or 2 * with_numbers < len(rows):
            return line
    return rows[0][0]


def _fits(cells: Sequence[str], names: Sequence[str]) -> bool:
    return len(names_in(cells)) <= len(names) <= len(cells) and not is_comment(cells[0])


def _joining_dates(lines: Lines, first: Sequence[str]) -> Lines | None:
    """Return the lines with each date joined to its time, or None if they have no such pair."""
    if not any(map(_DATE_THEN_TIME.search, first)):
        return None
    return replace(lines, cleanings=(*lines.cleanings, partial(_DATE_THEN_TIME.sub, r"\1T")))


def _with_unnamed_columns(sheet: Sheet) -> Sheet:
    """Account for rows that all have more cells than the header.

    R's `write.table` and pandas' `to_string` give the row names no name, and a space may lie within a date and time.
    """
    rows = [cells for _, cells in _first_rows(sheet)]
    if not rows or any(len(cells) <= len(sheet.names) for cells in rows):
        return sheet
    first = sheet.lines.first(SAMPLED_LINES)
    if sheet.delimiter == SPACES and (joined := _joining_dates(sheet.lines, first)):
        return _with_unnamed_columns(replace(sheet, lines=joined))
    if any(len(cells) != len(sheet.names) + 1 for cells in rows) or not any(cells[-1].strip() for cells in rows):
        return sheet
    row_names = [cells[0] for cells in rows]
    are_quoted = first[sheet.first_line - 1].startswith('"')
    are_counted = all(map(str.isdecimal, row_names)) and all(int(b) == int(a) + 1 for a, b in pairwise(row_names))
    is_indented = sheet.delimiter == SPACES and first[sheet.header_line - 1].startswith(" ")
    if len(set(row_names)) == len(rows) and (are_quoted or is_indented or (are_counted and len(rows) > 1)):
        return replace(sheet, names=("", *sheet.names))
    return sheet


def _below_units(sheet: Sheet) -> Sheet:
    """Pass the rows of units under a header. They have no number, in a table whose other rows have."""
    rows = _first_rows(sheet)
    for index, (_, cells) in enumerate(rows[:MOST_UNIT_ROWS]):
        if any(map(is_number, cells)):
            break
        later = rows[index + 1 :]
        numeric = {place for _, others in later for place, cell in enumerate(others) if is_numeric(cell)}
        filled = {place for place, cell in enumerate(cells) if fold(cell) not in MISSING}
        # A row with only a label is a sample whose values are missing.
        if not numeric or (filled and filled.isdisjoint(numeric)):
            break
        if any(cells[place : place + 1] == others[place : place + 1] for place in filled for _, others in later):
            break  # A unit does not come again among the values.
        sheet = replace(sheet, first_line=later[0][0], unit_rows=index + 1)
    return sheet
