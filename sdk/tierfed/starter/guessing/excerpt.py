"""Some of the rows of a user's tables, from all over them, by column."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, nan
from pathlib import Path

import numpy as np

from tierfed.data.csv.columns import USUAL_LABELS
from tierfed.data.csv.dialect import NoHeader, Sheet, pass_over
from tierfed.data.csv.kinds import describe_columns, time_column
from tierfed.data.csv.numbers import MISSING, Numbers, decimal_mark, is_number
from tierfed.data.csv.opening import open_table
from tierfed.data.csv.times import DateParser
from tierfed.data.wording import fold
from tierfed.errors import UsageError
from tierfed.util.arrays import Array, Indices

FEWEST_ROWS = 20
"""Fewer rows than this show no pattern."""
DAY = 86_400
ROWS_PER_RESTART = 500
"""A clock or a count of rows starts again less often than this, if at all."""
MOST_FILES = 64
MOST_CHARACTERS = 6 << 20
"""About so much text is parsed, however large the files are."""


@dataclass(frozen=True, eq=False)
class Column:
    """One column of an excerpt."""

    name: str
    kind: str
    """`"numbers"`, `"words"` or `"time"`."""
    spellings: list[str]
    """Its different cells."""
    codes: Indices
    """Each row's place in `spellings`."""
    decimal_mark: str

    @cached_property
    def values(self) -> Array:
        """Each row's number, or its seconds in a column of dates. NaN where there is none."""
        are_dates = self.kind == "time" and not any(map(is_number, self.spellings[:10]))
        parse = DateParser(lambda: self.spellings).cell if are_dates else Numbers(self.decimal_mark, ()).cell
        numbers = np.full(len(self.spellings), nan)
        for place, spelling in enumerate(self.spellings):
            with suppress(ValueError):
                numbers[place] = parse(spelling)
        return numbers[self.codes]

    @cached_property
    def words(self) -> Counter[str]:
        """How often each cell occurs that is neither a number nor missing."""
        counts = np.bincount(self.codes[np.isnan(self.values)], minlength=len(self.spellings))
        found = {self.spellings[code]: int(counts[code]) for code in np.flatnonzero(counts)}
        return Counter({word: count for word, count in found.items() if fold(word) not in MISSING})

    @cached_property
    def numbers(self) -> Array:
        """Its different numbers, in order."""
        return np.unique(self.values[~np.isnan(self.values)])

    @cached_property
    def is_known(self) -> Array:
        """Whether each row has a value."""
        return np.array([fold(spelling) not in MISSING for spelling in self.spellings])[self.codes]

    @cached_property
    def is_whole(self) -> bool:
        """Whether it holds words or whole numbers, and so could name things."""
        return self.kind == "words" or (self.kind == "numbers" and bool((self.numbers % 1 == 0).all()))

    @property
    def variety(self) -> int:
        """The number of its different values."""
        return len(self.numbers) + (len(self.words) if self.kind == "words" else 0)


@dataclass(frozen=True, eq=False)
class Excerpt:
    """An excerpt holds runs of neighbouring rows, end to end."""

    columns: list[Column]
    """Those that have a name."""
    time: Column | None
    runs: Indices
    """Each row's run. Rows of different files, or with others left out between them, are in different runs."""
    paths: Sequence[Path]
    files: Indices
    """Each row's place in `paths`."""
    has_header: bool
    is_partial: bool
    """Whether the files have further rows."""
    owner: Column | None = None
    """The column that says whose each row is."""
    date: Column | None = None
    """The column of days, if `time` has only the time of day."""

    def named(self, name: str) -> Column | None:
        return self._by_name.get(fold(name))

    @cached_property
    def _by_name(self) -> dict[str, Column]:
        return {fold(column.name): column for column in self.columns}

    @cached_property
    def sources(self) -> Indices:
        """A number for each row, which those of one owner in one run share."""
        return self.runs * len(self.owner.spellings) + self.owner.codes if self.owner else self.runs

    @cached_property
    def order(self) -> Indices:
        """The rows, with those of each source together."""
        return np.argsort(self.sources, kind="stable")

    @cached_property
    def times(self) -> Array:
        """Each row's time, with its date. NaN where there is none."""
        times = self.time.values if self.time else np.full(len(self.runs), nan)
        return times % DAY + self.date.values if self.date else times

    def steps(self, column: Column) -> Array:
        """Return a column's changes from each row to the next of the same source."""
        steps: Array = np.diff(column.values[self.order])[np.diff(self.sources[self.order]) == 0]
        return steps

    def starts_again(self, column: Column) -> bool:
        """Say whether a column falls more often than a clock or a count of rows would."""
        return bool(np.count_nonzero(self.steps(column) < 0) > max(1, len(self.runs) / ROWS_PER_RESTART))


def read_excerpt(files: Sequence[Path], encoding: str | None) -> Excerpt:
    """Read from several of the files. The columns are those of the first that all the others have too."""
    header = _made_up_header(files[0], encoding)
    chosen = range(0, len(files), ceil(len(files) / MOST_FILES))
    sheets = {place: open_table(files[place], USUAL_LABELS, header, encoding) for place in chosen}
    described = describe_columns(sheets[0])
    shared = set.intersection(*(set(map(fold, sheet.names)) for sheet in sheets.values())) - {""}
    described = list({fold(column.name): column for column in described if fold(column.name) in shared}.values())
    if not described:
        raise UsageError(f"{files[0]} and the files beside it have no column in common; give a folder of one kind")

    rows: list[list[str]] = []
    runs: list[int] = []
    of_files: list[int] = []
    for file, sheet in sheets.items():
        place_of = {fold(name): place for place, name in reversed(list(enumerate(sheet.names)))}
        places = [place_of[fold(column.name)] for column in described]
        for run in _runs(sheet, MOST_CHARACTERS / len(sheets)):
            runs += [len(rows)] * len(run)
            of_files += [file] * len(run)
            rows += ([cells[place].strip() for place in places] for cells in run)
    if not rows:
        raise UsageError(f"{files[0]} has no rows under its header; give some data")
    try:
        mark = decimal_mark(enumerate(rows[:1000]), sheets[0].delimiter)
    except ValueError:  # The job's own reading names the line.
        mark = "."
    columns = []
    for column, cells in zip(described, zip(*rows, strict=True), strict=True):
        known: dict[str, int] = {}
        codes = np.array([known.setdefault(cell, len(known)) for cell in cells])
        columns.append(Column(column.name, column.kind, list(known), codes, mark))
    columns = list(map(_with_late_words, columns))
    time_name = time_column(described)
    time = next((column for column in columns if column.name == time_name), None)
    is_partial = len(sheets) < len(files) or sum(file.stat().st_size for file in files) > MOST_CHARACTERS
    return Excerpt(columns, time, np.array(runs), files, np.array(of_files), header is None, is_partial)


def _with_late_words(column: Column) -> Column:
    """Notice a column of words whose first rows are empty, as those of a log that was labelled in part may be."""
    is_words = column.kind == "numbers" and not len(column.numbers) and any(word[:1].isalpha() for word in column.words)
    return replace(column, kind="words") if is_words else column


def _made_up_header(file: Path, encoding: str | None) -> list[str] | None:
    """Name the columns of a file that has no header. Return None if it has one."""
    try:
        sheet = open_table(file, USUAL_LABELS, None, encoding)
    except NoHeader as error:
        width = error.width
    else:
        numeric = [column.name for column in describe_columns(sheet) if column.kind == "numbers" and column.cells]
        is_named = not set(USUAL_LABELS).isdisjoint(map(fold, sheet.names))
        if is_named or not numeric or not all(map(is_number, numeric)):
            return None
        width = len(sheet.names)  # Its first row is mostly words, and so passed for a header.
    return [f"column{number}" for number in range(1, width + 1)]


def _runs(sheet: Sheet, characters: float) -> Iterator[list[list[str]]]:
    """Yield runs of rows that are spread over a file, and hold about so many characters together."""
    share = characters / max(1, sheet.path.stat().st_size)
    seen = 0
    taken = 0
    run: list[list[str]] = []
    for block in sheet.lines.blocks(sheet.first_line):
        if taken <= share * seen:
            run += (cells for _, cells in sheet.rows_of(block, pass_over))
            taken += len(block.text)
        elif run:
            yield run
            run = []
        seen += len(block.text)
    yield run
