"""Reading a CSV row by row into packed arrays, so that its text is never in memory as a whole."""

from array import array
from collections.abc import Sequence
from math import isnan

import numpy as np

from tierfed.data.csv.columns import input_columns, label_columns, owner_position, positions
from tierfed.data.csv.dialect import Sheet
from tierfed.data.csv.numbers import Numbers, decimal_mark
from tierfed.data.labels import Labels
from tierfed.data.limits import MAX_NAMES, MAX_SAMPLES, check_size
from tierfed.data.samples import Samples
from tierfed.data.wording import fold, quote, tidy
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array

_TOTALS = frozenset({"total", "totals", "subtotal", "grand total"})


class _NumberColumns:
    """Columns of numbers, gathered row by row. If they are `required`, no value may be missing."""

    def __init__(self, sheet: Sheet, columns: Sequence[int], numbers: Numbers, required: bool) -> None:
        self._sheet = sheet
        self._columns = columns
        self._numbers = numbers
        self._required = required
        self._values = array("f")

    def add(self, line: int, cells: Sequence[str]) -> None:
        values = self._numbers.plain_row([cells[column] for column in self._columns])
        self._values.fromlist(values or [self._cell(line, column, cells[column]) for column in self._columns])

    def values(self, *shape: int) -> Array:
        return np.frombuffer(self._values, np.float32).reshape(-1, *shape)

    def _cell(self, line: int, column: int, cell: str) -> float:
        try:
            value = self._numbers.cell(cell)
            if self._required and isnan(value):
                raise ValueError("means that the label is missing; fill it in, or remove the row")
        except ValueError as error:
            raise UsageError(
                f"{self._sheet.path}, line {line}, column {quote(self._sheet.names[column])}: {quote(cell)} {error}"
            ) from error
        return value


class _WordColumn:
    """A column of labels or owners, gathered row by row as a code for each distinct word."""

    def __init__(self, sheet: Sheet, column: int) -> None:
        self._sheet = sheet
        self._column = column
        self._known: dict[str, int] = {}
        self._first_lines: list[int] = []
        self._codes = array("i")

    def add(self, line: int, cells: Sequence[str]) -> None:
        code = self._known.setdefault(cells[self._column], len(self._known))
        self._codes.append(code)
        if code == len(self._first_lines):
            self._first_lines.append(line)
            if code == MAX_NAMES:
                raise UsageError(
                    f"{self._where(code)}: column {quote(self._sheet.names[self._column])} has over "
                    f"{MAX_NAMES:,} different values, which is the limit; is it the right column?"
                )

    def labels(self) -> Labels:
        return Labels(list(self._known), np.frombuffer(self._codes, np.intc), self._where)

    def owners(self) -> Array:
        names = list(map(tidy, self._known))
        if "" in names:
            raise UsageError(f"{self._where(names.index(''))}: the device is missing; fill it in, or remove the row")
        first: dict[str, str] = {}
        for code, name in enumerate(names):
            earlier = first.setdefault(fold(name).rstrip("."), name)
            if earlier != name:
                raise UsageError(
                    f"{self._where(code)}: is the device {quote(name)} the same as {quote(earlier)}? "
                    "Spell them alike, or rename one"
                )
        rows = len(self._codes)
        check_size(self._sheet.path, rows, rows * 4 * max(map(len, names), default=0))
        return np.array(names, np.str_)[np.frombuffer(self._codes, np.intc)]

    def _where(self, code: int) -> str:
        return f"{self._sheet.path}, line {self._first_lines[code]}"


def read_csv(sheet: Sheet, schema: Schema) -> Samples:
    """Read a sheet's inputs, labels and owners."""
    label = label_columns(sheet, schema)
    names = (*label, *input_columns(sheet, label, schema))
    columns = positions(sheet, names)
    targets = columns[: len(label)]
    inputs = columns[len(label) :]
    regression = schema.task == "regression"
    numbers = Numbers(_decimal_mark(sheet, columns if regression else inputs), schema.missing)

    x = _NumberColumns(sheet, inputs, numbers, required=False)
    y: _NumberColumns | _WordColumn | None = None
    if targets:
        y = _NumberColumns(sheet, targets, numbers, required=True) if regression else _WordColumn(sheet, *targets)
    owner = owner_position(sheet, names)
    owners = None if owner is None else _WordColumn(sheet, owner)
    for count, (line, cells) in enumerate(sheet.rows(), 1):
        if count > MAX_SAMPLES:
            check_size(sheet.path, count, 0)
        if cells[0].strip().lower() in _TOTALS and 0 not in columns:
            raise UsageError(f"{sheet.path}, line {line}: {quote(cells[0])} is not a sample; remove the row")
        x.add(line, cells)
        if y:
            y.add(line, cells)
        if owners:
            owners.add(line, cells)
    labels: Labels | Array | None = None
    if isinstance(y, _WordColumn):
        labels = y.labels()
    elif y:
        labels = y.values(schema.outputs)
    return Samples(x.values(*schema.input), labels, owners.owners() if owners else None)


def _decimal_mark(sheet: Sheet, columns: Sequence[int]) -> str:
    rows = ((line, [cells[column] for column in columns]) for line, cells in sheet.rows())
    try:
        return decimal_mark(rows, sheet.delimiter)
    except ValueError as error:
        raise UsageError(f"{sheet.path}, {error}") from error
