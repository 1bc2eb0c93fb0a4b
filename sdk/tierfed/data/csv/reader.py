"""Reading a table's rows into packed arrays, and reading on when its file has grown."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tierfed.data.csv.cells import TIME, CellParser, Cells
from tierfed.data.csv.columns import input_columns, label_columns, owner_position, positions
from tierfed.data.csv.dialect import Sheet, refuse
from tierfed.data.csv.gathering import CategoryColumn, Packed, WordColumn
from tierfed.data.csv.kinds import time_places
from tierfed.data.csv.lines import Block, Bookmark
from tierfed.data.dataset import Remark
from tierfed.data.labels import Labels, truth_values
from tierfed.data.limits import check_size
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats, Indices

SPARE_BROKEN_LINES = 20
"""A log may have this many lines that are no rows, and one more for every ten rows. A board's restart writes some."""


@dataclass(frozen=True)
class Table:
    """The columns of one file that a job uses, with a row for each of the file's."""

    path: Path
    inputs: Floats
    """`[rows, columns]`."""
    y: Labels | Floats | None
    owners: Labels | None
    times: Array | None
    has_dates: bool
    """Whether `times` are seconds from dates and times, and not numbers in a unit of the file's own."""
    breaks: Indices
    """The rows before which a broken line was skipped, or the logger restarted."""
    words: dict[str, Counter[str]]
    """The words in each column whose categories are not settled yet."""
    remarks: tuple[Remark, ...]


class TableReader:
    """A reader of one sheet. Each call of `read` parses only the lines that the file has gained since the last."""

    def __init__(self, sheet: Sheet, schema: Schema) -> None:
        self._sheet = sheet
        self._schema = schema
        label = label_columns(sheet, schema)
        columns = input_columns(sheet, label, schema)
        self._label_places = positions(sheet, label)
        self._input_places = positions(sheet, columns)
        self._categories = {
            place: CategoryColumn(sheet, name, schema)
            for place, name in zip(self._input_places, columns, strict=True)
            if name in schema.categories
        }
        self._inputs = Packed("f", len(columns))
        self._targets = Packed("f", len(label)) if label and schema.has_targets else None
        self._labels = WordColumn(sheet, *self._label_places) if label and not schema.has_targets else None
        owner = owner_position(sheet, (*label, *columns), schema)
        self._owners = None if owner is None else WordColumn(sheet, owner)
        self._word_columns = [column for column in (self._labels, self._owners) if column]
        time = time_places(sheet, *positions(sheet, [schema.time])) if schema.window and schema.time else ()
        self._times = Packed("d") if time else None

        numbers = [place for place in self._input_places if place not in self._categories]
        words = [*self._categories, *(column.place for column in self._word_columns)]
        if schema.task == "regression":
            numbers += self._label_places
        elif schema.task == "multi-label":
            words += self._label_places
        self._parser = CellParser(sheet, numbers, words, time, schema.missing)
        self._bookmark = Bookmark()
        self._rows = 0
        """The rows of the lines that have ended. One more may follow them, from a line that is still being written."""
        self._breaks: list[int] = []
        self._restarts: list[int] = []
        self._first_broken = ""

    def read(self) -> Table:
        """Return all the file's rows so far."""
        for gathered in (self._inputs, self._targets, self._times, *self._word_columns):
            if gathered:
                gathered.keep(self._rows)
        unfinished = None
        for block in self._sheet.lines.blocks(self._sheet.first_line, self._bookmark):
            if block.is_ended or not self._schema.window:
                self._add_block(block)
            elif not self._add_last_line(block):
                unfinished = block.line
        if self._breaks and not self._rows:
            raise UsageError(self._first_broken)
        targets = self._targets.values() if self._targets else None
        return Table(
            path=self._sheet.path,
            inputs=self._inputs.values(),
            y=self._labels.labels() if self._labels else targets,
            owners=self._owners.owners() if self._owners else None,
            times=self._times.values() if self._times else None,
            has_dates=bool(self._parser.has_dates),
            breaks=np.array(sorted(self._breaks + self._restarts), np.int64),
            words={column.name: column.seen for column in self._categories.values()},
            remarks=self._remarks(unfinished),
        )

    def _add_block(self, block: Block) -> None:
        """Add a block's rows. In a log, a line that is no row is skipped, and no window spans it."""
        is_log = bool(self._schema.window)
        broken: dict[int, str] = {}
        cells = self._parser.parse(block, broken.__setitem__ if is_log else refuse, is_log)
        if broken:
            self._breaks += (self._rows + np.searchsorted(cells.lines, list(broken))).tolist()
            self._first_broken = self._first_broken or broken[min(broken)]
        if not self._times:  # With no times to show it, a repeated header is the sign of a restart.
            self._restarts += (self._rows + np.searchsorted(cells.lines, cells.headers)).tolist()
        self._add(cells)
        self._rows += len(cells.lines)
        if len(self._breaks) > SPARE_BROKEN_LINES + self._rows // 10:
            raise UsageError(f"{self._first_broken}. Over a tenth of the lines are like that one")
        check_size(self._sheet.path, self._rows, 4 * self._rows * len(self._input_places))

    def _add_last_line(self, block: Block) -> bool:
        """Add a log's last line for now, unless it shows that it was cut short. Return whether it is whole."""
        with suppress(UsageError):
            cells = self._parser.parse(block, refuse, is_log=True)
            if all(column.knows(word) for column in self._word_columns for word in cells.columns[column.place]):
                self._add(cells)
                return True
        return False

    def _add(self, cells: Cells) -> None:
        if not cells.lines:
            return
        columns = cells.columns
        if self._targets:
            self._targets.add(np.column_stack([self._target(cells, place) for place in self._label_places]))
        codes = {place: column.codes(cells.lines, columns[place]) for place, column in self._categories.items()}
        self._inputs.add(np.column_stack([codes.get(place, columns[place]) for place in self._input_places]))
        if self._times:
            self._times.add(columns[TIME])
        for column in self._word_columns:
            column.add(cells.lines, columns[column.place])

    def _target(self, cells: Cells, place: int) -> Array:
        values: Array = cells.columns[place]
        if self._schema.task == "regression":
            return values
        name = self._sheet.names[place]
        return truth_values(values, self._schema, lambda row: f"{self._sheet.path}, line {cells.lines[row]}, {name!r}")

    def _remarks(self, unfinished: int | None) -> tuple[Remark, ...]:
        sheet = self._sheet
        found = []
        if self._breaks:
            count = len(self._breaks)
            first = self._first_broken.rpartition("; ")[0]
            found.append(
                (count, f"Skipped {count:,} broken {'line' if count == 1 else 'lines'}. The first is {first}.")
            )
        if unfinished:
            found.append((1, f"Skipped {sheet.path}, line {unfinished}, which is cut short."))
        if sheet.unit_rows:
            found.append((sheet.unit_rows, f"Skipped the units under the header of {sheet.path}."))
        return tuple(Remark(sheet.path, "skipped rows", number, text) for number, text in found)
