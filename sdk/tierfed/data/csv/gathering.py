"""A table's columns as packed arrays, which grow a block of rows at a time."""

from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tierfed.data.categories import codes_of
from tierfed.data.csv.dialect import Sheet
from tierfed.data.labels import Labels
from tierfed.data.limits import MAX_CATEGORIES, MAX_NAMES
from tierfed.data.wording import fold, quote, tidy
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats


class Packed:
    """Rows of numbers that grow in place. An array that was taken from them earlier never changes."""

    def __init__(self, typecode: str, *shape: int) -> None:
        self._values = array(typecode)
        self._shape = shape

    def add(self, rows: Array) -> None:
        packed = rows.astype(self._values.typecode, copy=False).tobytes()
        try:
            self._values.frombytes(packed)
        except BufferError:  # An earlier array is still in use.
            self._values = self._values[:]
            self._values.frombytes(packed)

    def keep(self, rows: int) -> None:
        """Drop all but the first rows."""
        count = rows * int(np.prod(self._shape))
        if count < len(self._values):
            self._values = self._values[:count]

    def widen(self, typecode: str) -> None:
        self._values = array(typecode, self._values)

    def values(self) -> Array:
        return np.frombuffer(self._values, self._values.typecode).reshape(-1, *self._shape)


def _runs(cells: Sequence[str] | Array) -> tuple[list[str], Array, Array]:
    """Return the word, the first row and the length of each run of equal cells."""
    words = np.asarray(cells, object)
    firsts = np.flatnonzero(np.concatenate([[True], words[1:] != words[:-1]]))
    return words[firsts].tolist(), firsts, np.diff(firsts, append=len(words))


class WordColumn:
    """A column of labels or owners, as a code for each distinct word."""

    def __init__(self, sheet: Sheet, place: int) -> None:
        self.place = place
        self._sheet = sheet
        self._known: dict[str, int] = {}
        self._first_lines: list[int] = []
        self._codes = Packed("B")

    def knows(self, word: str) -> bool:
        return word in self._known or not word.strip()

    def add(self, lines: Sequence[int], cells: Sequence[str] | Array) -> None:
        words, firsts, lengths = _runs(cells)
        if not self._known.keys() >= set(words):
            for word, first in zip(words, firsts.tolist(), strict=True):
                if word not in self._known:
                    self._learn(word, lines[first])
        self._codes.add(np.array([self._known[word] for word in words]).repeat(lengths))

    def keep(self, rows: int) -> None:
        self._codes.keep(rows)

    def labels(self) -> Labels:
        return Labels(list(self._known), self._codes.values(), self._where)

    def owners(self) -> Labels:
        """Return the owners' names. Spellings that differ only in spaces share a code."""
        names = list(map(tidy, self._known))
        if "" in names:
            raise UsageError(f"{self._where(names.index(''))}: the device is missing; fill it in, or remove the row")
        first: dict[str, int] = {}
        for code, name in enumerate(names):
            earlier = names[first.setdefault(fold(name).rstrip("."), code)]
            if earlier != name:
                raise UsageError(
                    f"{self._where(code)}: is the device {quote(name)} the same as {quote(earlier)}? "
                    "Spell them alike, or rename one"
                )
        codes = self._codes.values()
        if len(first) < len(names):
            codes = np.array([first[fold(name).rstrip(".")] for name in names], codes.dtype)[codes]
        return Labels(names, codes, self._where)

    def _learn(self, word: str, line: int) -> None:
        code = self._known[word] = len(self._known)
        self._first_lines.append(line)
        if code == 256:
            self._codes.widen("i")
        if code == MAX_NAMES:
            raise UsageError(
                f"{self._where(code)}: column {quote(self._sheet.names[self.place])} has over "
                f"{MAX_NAMES:,} different values, which is the limit; is it the right column?"
            )

    def _where(self, code: int) -> str:
        return f"{self._sheet.path}, line {self._first_lines[code]}"


class CategoryColumn:
    """An input column of words. While export has yet to settle its categories, it counts the words that it sees."""

    def __init__(self, sheet: Sheet, name: str, schema: Schema) -> None:
        self.seen: Counter[str] = Counter()
        self._sheet = sheet
        self.name = name
        self._schema = schema

    def codes(self, lines: Sequence[int], cells: Sequence[str] | Array) -> Floats:
        counts = Counter(cells)
        if not self._schema.categories[self.name]:
            self.seen += counts
            if len(self.seen) > MAX_CATEGORIES:
                raise UsageError(
                    f"{self._sheet.path}, line {lines[-1]}: by here, column {quote(self.name)} has over "
                    f"{MAX_CATEGORIES:,} different words, which is the limit for a category; list those that matter "
                    "in categories under [data], and the others will share one code"
                )
        codes = dict(zip(counts, codes_of(list(counts), self.name, self._schema), strict=True))
        return np.array([codes[cell] for cell in cells], np.float32)
