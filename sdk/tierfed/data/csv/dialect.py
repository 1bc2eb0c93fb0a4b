"""A table's file as a header and rows of text, whatever a spreadsheet put around them."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

from tierfed.data.csv.lines import Block, Lines
from tierfed.data.wording import fold, quote, tidy
from tierfed.errors import UsageError

HEADER_WITHIN = 50
"""The header is among this many first lines."""
DELIMITERS = ",;\t|"
SPACES = " "
"""The delimiter of a file whose columns are set apart by any number of spaces."""

_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])|%|//")
"""The start of a comment. A spreadsheet's errors, such as `#DIV/0!`, are values."""
_NUMERIC = re.compile(r"\s*[+-]?[.,]?\d[\d.,eE+-]*\s*")
_PANDAS_UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?")

Row = tuple[int, list[str]]
"""A line number and the cells that start on it."""
OnBroken = Callable[[int, str], None]
"""What to do with a line that is no row, given its number and the message that would refuse it."""


def refuse(line: int, message: str) -> None:
    raise UsageError(message)


def pass_over(line: int, message: str) -> None:
    """Do nothing about a line."""


@dataclass(frozen=True)
class Sheet:
    """A table's file whose delimiter and header have been found."""

    lines: Lines
    delimiter: str
    header_line: int
    names: tuple[str, ...]
    """The header, up to the last column that has a name. A column without one, such as pandas' index, is `""`."""
    first_line: int
    """The line at which the rows begin."""
    unit_rows: int = 0
    """The rows of units between the header and those."""

    @property
    def path(self) -> Path:
        return self.lines.path

    def rows(self, on_broken: OnBroken = refuse) -> Iterator[Row]:
        """Stream the rows under the header, each at least as long as it."""
        for block in self.lines.blocks(self.first_line):
            yield from self.rows_of(block, on_broken)

    def rows_of(
        self, block: Block, on_broken: OnBroken, on_header: Callable[[int], None] = lambda line: None
    ) -> Iterator[Row]:
        """Yield the rows in a block, without comments. `on_header` is told of each line that repeats the header."""
        width = len(self.names)
        folded = set(map(fold, self.names)) - {""}
        is_damaged = "\0" in block.text
        for line, cells in _split(StringIO(block.text), self.delimiter, self.path, block.line):
            is_ragged = len(cells) < width or (len(cells) > width and "".join(cells[width:]).strip())
            is_odd = is_ragged or cells[width - 1].strip().casefold() in folded
            if is_odd and self._is_header(line, cells):
                on_header(line)
            elif is_odd and is_comment(cells[0]):
                continue
            elif is_damaged and "\0" in "".join(cells):
                on_broken(line, f"{self.path}, line {line} has zero bytes, so it is damaged; remove that line")
            elif is_ragged:
                on_broken(line, f"{self.path}, line {line}: {self._ragged(cells)}")
            else:
                yield line, cells

    def _is_header(self, line: int, cells: Sequence[str]) -> bool:
        """Say whether a row repeats the header, as in files that were joined end to end, or after a restart."""
        names = [fold(name) for name in names_in(cells) if name]
        own = [fold(name) for name in self.names if name]
        if names != own and sorted(names) == sorted(own) and not is_data(cells):
            raise UsageError(f"{self.path}, line {line}: the columns change their order here; split the file there")
        return names == own

    def _ragged(self, cells: list[str]) -> str:
        """Explain a row that has more or fewer cells than the header."""
        if len(cells) < len(self.names):
            count = len(cells)
            fix = "complete the row or remove it (was the file cut short?)"
        else:
            count = len(names_in(cells))
            fix = f"name every column, and quote values with {self.delimiter!r}"
        return f"the header has {len(self.names)} columns, but {quote(self.delimiter.join(cells))} has {count}; {fix}"


def open_sheet(path: Path, expected: Iterable[str]) -> Sheet:
    """Open a spreadsheet's file that has a header, with some of the expected names, and several columns."""
    sheet = sheet_under_header(Lines(path), DELIMITERS, expected, "start the file with a line that names the columns")
    if len(sheet.names) == 1:
        raise UsageError(f"{path} has only one column; separate columns with commas, semicolons or tabs")
    return sheet


def sheet_under_header(lines: Lines, delimiters: str, expected: Iterable[str], fix: str) -> Sheet:
    """Find the delimiter and the header. If data lies above that, the file has no header, and `fix` says what to do."""
    wanted = set(map(fold, expected))
    first = lines.first(HEADER_WITHIN)
    sheet = _likeliest_header(lines, first, delimiters, wanted)
    recognised = not wanted.isdisjoint(map(fold, sheet.names))
    rows = separate_rows(first, sheet.delimiter)
    for line, cells in rows:
        if line > sheet.header_line or (line == sheet.header_line and recognised):
            break
        if len(cells) >= len(sheet.names) and is_data(cells):
            if line == sheet.header_line and is_numbered_header(cells, [below for _, below in rows]):
                break
            text = quote(sheet.delimiter.join(cells))
            raise NoHeader(
                f"{lines.path}, line {line}: {text} is data with no header above it; {fix}",
                len(names_in(cells)),
            )
    return sheet


class NoHeader(UsageError):
    """A table's first row is data, and nothing says what its columns are called."""

    def __init__(self, message: str, width: int = 0) -> None:
        super().__init__(message)
        self.width = width


def _likeliest_header(lines: Lines, first: Sequence[str], delimiters: str, wanted: set[str]) -> Sheet:
    """Pick the row that shows the most of the wanted names, and among those the first of the widest.

    Any title can be split at its spaces, so there the header is the last row above the data.
    """
    best = None
    best_rank = (0, 0)
    for delimiter in delimiters:
        above_data = _line_above_data(separate_rows(first, delimiter)) if delimiter == SPACES else 0
        for line, cells in separate_rows(first, delimiter):
            names = names_in(cells[1:] if delimiter == SPACES and _COMMENT.fullmatch(cells[0]) else cells)
            matches = len(wanted.intersection(map(fold, names))) if len(names) > 1 else 0
            # R gives its row names no name, so a header may be a cell short of the rows under it.
            is_words = len(names) > 1 and not any(map(is_numeric, cells))
            rank = (matches, len(names) + 1 if is_words else len(names))
            if delimiter == SPACES:
                rank = (matches, 2 if line == above_data else 1)
            if names and rank > best_rank:
                best = Sheet(lines, delimiter, line, names, line + 1 + "".join(cells).count("\n"))
                best_rank = rank
                if matches == len(wanted) > 1:
                    return best
    if best is None:
        raise UsageError(f"{lines.path} is empty; start it with a line that names the columns")
    return best


def _line_above_data(rows: Iterable[Row]) -> int:
    """Return the line of the last row above the first one of data, or 0 if there is none."""
    above = 0
    for line, cells in rows:
        if is_data(cells):
            return above
        above = line
    return 0


def separate_rows(lines: Sequence[str], delimiter: str) -> Iterator[Row]:
    """Yield a file's first rows, each parsed by itself, so that a stray quote in a title cannot swallow the header."""
    for start in range(len(lines)):
        if lines[start].strip() and not lines[start].lower().startswith(("sep=", '"sep=')):
            with suppress(UsageError):
                line, cells = next(_split(lines[start:], delimiter, Path(), start + 1), (0, []))
                if line == start + 1:
                    yield line, cells


def _split(lines: Iterable[str], delimiter: str, path: Path, first: int) -> Iterator[Row]:
    """Parse lines into rows, and skip empty ones. `first` is the number of the first line."""
    if delimiter == SPACES:
        unpadded = (text.strip().replace("\t", " ") for text in lines)
    else:
        # Strict quoting stops one stray quote from swallowing rows, but would also refuse padding.
        padding = re.compile(f'" +(?=[{delimiter}]|$)')
        unpadded = (padding.sub('"', text) if '" ' in text else text for text in lines)
    reader = csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: a quote is not closed, or a cell is too long ({error}); correct the row"
        ) from error


def names_in(cells: Sequence[str]) -> tuple[str, ...]:
    """Read a row as a header."""
    names = ["" if _PANDAS_UNNAMED.fullmatch(name) else name for name in map(tidy, cells)]
    if names:
        names[0] = names[0].removeprefix("# ").removeprefix("% ")  # as numpy.savetxt and MATLAB write a header
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def is_comment(text: str) -> bool:
    return bool(_COMMENT.match(text))


def is_numbered_header(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Say whether a row is the header `0,1,2` that pandas gives to columns with no names, and no row of data."""
    has_index = cells[0] == ""
    names = cells[1:] if has_index else cells
    if list(names) != list(map(str, range(len(names)))):
        return False
    return has_index or (len(names) > 1 and all(not "".join(row).isdecimal() for row in below) and bool(below))


def is_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell))


def is_data(cells: Sequence[str]) -> bool:
    """Say whether most of a row's cells are numbers."""
    return 2 * sum(map(is_numeric, cells)) > len(names_in(cells))
