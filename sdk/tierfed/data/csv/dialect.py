"""A CSV file as a header and rows of text, whatever a spreadsheet put around them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tierfed.data.limits import MAX_LINE
from tierfed.data.wording import fold, quote, tidy
from tierfed.errors import UsageError

HEADER_WITHIN = 50
"""The header is among this many first lines."""

_DELIMITERS = ",;\t|"
_NUMERIC = re.compile(r"\s*[+-]?[.,]?\d[\d.,eE+-]*\s*")
_PANDAS_UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?")

Row = tuple[int, list[str]]
"""A line number and the cells that start on it."""


@dataclass(frozen=True)
class Sheet:
    """A CSV file whose delimiter and header have been found."""

    path: Path
    delimiter: str
    header_line: int
    names: tuple[str, ...]
    """The header, up to the last column that has a name. A column without one, such as pandas' index, is `""`."""

    def rows(self) -> Iterator[Row]:
        """Stream the rows under the header, each at least as long as it."""
        width = len(self.names)
        last = fold(self.names[-1])
        lines = islice(_lines(self.path), self.header_line - 1, None)
        for line, cells in islice(_split(lines, self.delimiter, self.path, self.header_line), 1, None):
            if len(cells) < width or (len(cells) > width and "".join(cells[width:]).strip()):
                raise UsageError(f"{self.path}, line {line}: {self._ragged(cells)}")
            # Files that were joined end to end repeat their header.
            if cells[width - 1].strip().casefold() != last or _names(cells) != self.names:
                yield line, cells

    def _ragged(self, cells: list[str]) -> str:
        """Explain a row that has more or fewer cells than the header."""
        if len(cells) < len(self.names):
            count = len(cells)
            fix = "complete the row or remove it (was the file cut short?)"
        else:
            count = len(_names(cells))
            fix = f"name every column, and quote values with {self.delimiter!r}"
        return f"the header has {len(self.names)} columns, but {quote(self.delimiter.join(cells))} has {count}; {fix}"


def open_sheet(path: Path, expected: Iterable[str]) -> Sheet:
    """Find the delimiter and the header, and make sure that no data lies above it."""
    wanted = set(map(fold, expected))
    sheet = _likeliest_header(path, wanted)
    if len(sheet.names) == 1:
        raise UsageError(f"{path} has only one column; separate columns with commas, semicolons or tabs")
    recognised = not wanted.isdisjoint(map(fold, sheet.names))
    for line, cells in _first_rows(path, sheet.delimiter):
        if line > sheet.header_line or (line == sheet.header_line and recognised):
            break
        if len(cells) >= len(sheet.names) and _is_data(cells):
            raise UsageError(
                f"{path}, line {line}: {quote(sheet.delimiter.join(cells))} is data with no header above "
                "it; start the file with a line that names the columns"
            )
    return sheet


def _likeliest_header(path: Path, wanted: set[str]) -> Sheet:
    """Pick the row that shows the most of the wanted names, and among those the first of the widest."""
    best = None
    best_rank = (0, 0)
    for delimiter in _DELIMITERS:
        for line, cells in _first_rows(path, delimiter):
            names = _names(cells)
            matches = len(wanted.intersection(map(fold, names))) if len(names) > 1 else 0
            if matches == len(wanted) > 1:
                return Sheet(path, delimiter, line, names)
            if (matches, len(names)) > best_rank:
                best = Sheet(path, delimiter, line, names)
                best_rank = (matches, len(names))
    if best is None:
        raise UsageError(f"{path} is empty; start it with a line that names the columns")
    return best


def _first_rows(path: Path, delimiter: str) -> Iterator[Row]:
    """Yield the first rows, each parsed by itself, so that a stray quote in a title cannot swallow the header."""
    lines = list(islice(_lines(path), HEADER_WITHIN))
    for start in range(len(lines)):
        if lines[start].strip() and not lines[start].lower().startswith(("sep=", '"sep=')):
            with suppress(UsageError):
                line, cells = next(_split(lines[start:], delimiter, path, start + 1), (0, []))
                if line == start + 1:
                    yield line, cells


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if "\0" in line:
                    raise UsageError(
                        f"{path}, line {number} has zero bytes: the file is damaged or is not UTF-8 text; "
                        "save it again as CSV UTF-8"
                    )
                if len(line) > MAX_LINE:
                    raise UsageError(f"{path}, line {number} is over {MAX_LINE:,} characters; use an .npz")
                yield line
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error


def _split(lines: Iterable[str], delimiter: str, path: Path, first: int) -> Iterator[Row]:
    """Parse lines into rows, and skip empty ones. `first` is the number of the first line."""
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


def _names(cells: Sequence[str]) -> tuple[str, ...]:
    names = ["" if _PANDAS_UNNAMED.fullmatch(name) else name for name in map(tidy, cells)]
    names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _is_data(cells: Sequence[str]) -> bool:
    """Say whether most of a row's cells are numbers."""
    return 2 * sum(bool(_NUMERIC.fullmatch(cell)) for cell in cells) > len(_names(cells))
