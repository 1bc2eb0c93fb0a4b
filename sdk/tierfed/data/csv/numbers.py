"""Numbers as spreadsheets and loggers write them."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import nan

import numpy as np

from tierfed.data.wording import fold
from tierfed.util.arrays import Array, Floats

MISSING: frozenset[float | str] = frozenset(
    {"", "?", "-", "--", ".", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "null", "\\n"}
    | {"none", "nil", "missing", "\u2013", "\u2014"}
)

_LARGEST = 3.4028235e38
_WORDS = {"true": 1.0, "false": 0.0}
_MARKED = re.compile(r"[+\u2212-]?[\d ']*[.,][\d.,]*(e[+-]?\d+)?")
_EITHER = re.compile(r"[+\u2212-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, ']\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. ']\d{3})+(,\d*)?"),
}
_OTHER = {".": ",", ",": "."}


def decimal_mark(rows: Iterable[tuple[int, Sequence[str]]], delimiter: str) -> str:
    """Return the decimal mark of the first number that can be read in only one way.

    `1,234` is a thousand times larger in some countries than in others, so it settles nothing.
    """
    doubt = None
    for line, cells in rows:
        text = "".join(cells)
        if "." not in text and "," not in text and text.isascii():
            continue
        for cell in map(fold, cells):
            if _EITHER.fullmatch(cell):
                if doubt is None and ("," in cell or delimiter == ";"):
                    doubt = line, cell
            elif _MARKED.fullmatch(cell):
                marks = [mark for mark in ".," if _parse(cell, mark) is not None]
                if len(marks) == 1:
                    return marks[0]
    if doubt:
        line, cell = doubt
        raise ValueError(
            f"line {line}: {cell!r} could be {cell.replace(',', '.')} or {re.sub('[.,]', '', cell)}; "
            "save the file with commas between columns, decimal points and no thousands separators"
        )
    return "."


def is_number(cell: str) -> bool:
    """Say whether a cell is a number with either decimal mark, and not a word or a missing value."""
    word = fold(cell)
    return word not in MISSING and (word in _WORDS or any(_parse(word, mark) is not None for mark in ".,"))


class NotANumber(ValueError):
    """A cell holds a word where a number belongs."""


class Numbers:
    """A parser that turns one file's cells into floats, with NaN for the missing ones."""

    def __init__(self, mark: str, missing: Sequence[str]) -> None:
        self.mark = mark
        self._missing = MISSING | set(map(fold, missing))
        self._sentinels = [value for word in missing if (value := _parse(fold(word), ".")) is not None]

    def plain_column(self, cells: Sequence[str]) -> Floats | None:
        """Parse the usual column quickly. Return None if its cells need a closer look."""
        text = "\n".join(cell or "nan" for cell in cells)
        if "_" in text or _OTHER[self.mark] in text:
            return None
        try:
            values = np.array(text.replace(self.mark, ".").split("\n"), np.float64)
        except ValueError:
            return None
        return self.checked(values) if len(values) == len(cells) else None

    def checked(self, values: Array) -> Floats | None:
        """Return parsed values as float32, with NaN for the job's missing ones. Return None if one is too large."""
        if (np.abs(values) > _LARGEST).any():
            return None
        if self._sentinels:
            values = np.where(np.isin(values, self._sentinels), nan, values)
        return values.astype(np.float32)

    def cell(self, cell: str) -> float:
        """Parse one cell, or raise a ValueError that completes a sentence about it."""
        word = cell.strip().lower() if cell.isascii() else fold(cell)
        if word in self._missing:
            return nan
        value = _WORDS.get(word, _parse(word, self.mark))
        if value is None and _parse(word, _OTHER[self.mark]) is not None:
            raise ValueError(f"does not fit the decimal mark {self.mark!r} used earlier; use one mark throughout")
        if value is None:
            raise NotANumber("is not a number")
        if value in self._sentinels:
            return nan
        if abs(value) > _LARGEST:
            raise ValueError("is infinite or too large for float32; correct it, or leave it empty")
        return value


def _parse(word: str, mark: str) -> float | None:
    """Read a number with this decimal mark and any thousands separators, or return None."""
    word = word.replace("\u2212", "-")
    if _GROUPED[mark].fullmatch(word):
        word = re.sub(f"[{_OTHER[mark]} ']", "", word)
    if "_" not in word and _OTHER[mark] not in word:
        with suppress(ValueError):
            return float(word.replace(mark, "."))
    return None
