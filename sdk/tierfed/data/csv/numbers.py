"""Numbers as spreadsheets and loggers write them."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import nan

from tierfed.data.wording import fold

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


class Numbers:
    """A parser that turns one file's cells into floats, with NaN for the missing ones."""

    def __init__(self, mark: str, missing: Sequence[str]) -> None:
        self._mark = mark
        self._missing = MISSING | set(map(fold, missing))
        self._sentinels = {_parse(fold(word), ".") for word in missing} - {None}

    def plain_row(self, cells: Sequence[str]) -> list[float] | None:
        """Parse the usual row quickly. Return None if its cells need a closer look."""
        text = "".join(cells)
        if "_" in text or _OTHER[self._mark] in text:
            return None
        if self._mark != ".":
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            values = list(map(float, cells))
        except ValueError:
            return None
        return values if sum(map(abs, values)) < _LARGEST and self._sentinels.isdisjoint(values) else None

    def cell(self, cell: str) -> float:
        """Parse one cell, or raise a ValueError that completes a sentence about it."""
        word = cell.strip().lower() if cell.isascii() else fold(cell)
        if word in self._missing:
            return nan
        value = _WORDS.get(word, _parse(word, self._mark))
        if value is None and _parse(word, _OTHER[self._mark]) is not None:
            raise ValueError(f"does not fit the decimal mark {self._mark!r} used earlier; use one mark throughout")
        if value is None:
            raise ValueError("is not a number; write a plain number, or add it to missing = [...] under [data]")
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
