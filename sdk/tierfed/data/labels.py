"""Numbering classes, alike on every device whatever labels it happens to hold."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tierfed.data.csv.numbers import MISSING
from tierfed.data.lazy import blocks
from tierfed.data.wording import fold, listing, nearest, quote, tidy, toml_line
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats, Indices

# These mean "no value" among numbers, and are ordinary names for a class.
_NO_LABEL = MISSING - {"none", "nil", "missing", "-", "--", "."}
UNLABELLED = -1
"""The class number of a row that has no label."""
_TRUTHS: dict[float | str, float] = {1.0: 1, "yes": 1, "y": 1, 0.0: 0, "no": 0, "n": 0}
_NUMBER = re.compile(r"[+-]?(\d{1,15}(\.\d*|,\d\d?)?|\.\d+)(e[+-]?\d\d?)?")


@dataclass(frozen=True)
class Labels:
    """A label column as it was written: row `i` says `spellings[codes[i]]`."""

    spellings: list[str]
    codes: Array
    where: Callable[[int], str]
    """The file and the line or row at which a spelling first occurs."""

    def counts(self) -> Counter[str]:
        rows = np.zeros(len(self.spellings), np.int64)
        for codes in blocks(self.codes):
            rows += np.bincount(codes, minlength=len(rows))
        # Resampling may leave a spelling without rows, and it still needs a class.
        return Counter(dict(zip(self.spellings, np.maximum(rows, 1).tolist(), strict=True)))


def meaning(label: str) -> float | str:
    """Return what two spellings of one label share: `1` is `1.0` and `true`, and `Walk` is `walk`."""
    word = fold(label).replace("\u2212", "-")
    if _NUMBER.fullmatch(word):
        return float(word.replace(",", "."))
    return {"false": 0.0, "true": 1.0}.get(word, word)


def present(counts: Counter[str], schema: Schema) -> Counter[str]:
    """Return the counts of the spellings that are labels, and do not stand for a missing one."""
    absent = absent_meanings(schema)
    return Counter({spelling: count for spelling, count in counts.items() if meaning(spelling) not in absent})


def absent_meanings(schema: Schema) -> frozenset[float | str]:
    """Return the meanings that stand for no label."""
    return _NO_LABEL | set(map(meaning, schema.missing))


def label_numbers(labels: Labels, schema: Schema) -> Indices:
    """Return the `y` of each spelling: its class or `UNLABELLED`, or for an autoencoder 1 if it marks an anomaly."""
    if schema.needs_labels:
        return _class_numbers(labels, schema)
    unmarked = absent_meanings(schema) | set(map(meaning, schema.normal))
    return np.array([meaning(spelling) not in unmarked for spelling in labels.spellings], np.int64)


def truth_values(cells: Sequence[str] | Array, schema: Schema, where: Callable[[int], str]) -> Floats:
    """Read a column that says whether each row has one of its several labels: 1, 0, or NaN where it does not say."""
    values = dict.fromkeys(absent_meanings(schema), np.nan) | _TRUTHS
    known = {cell: values.get(meaning(cell)) for cell in set(cells)}
    if None in known.values():
        row = next(row for row, cell in enumerate(cells) if known[cell] is None)
        raise UsageError(f"{where(row)}: {quote(cells[row])} does not say whether the label applies; write 1 or 0")
    return np.array([known[cell] for cell in cells], np.float32)


def check_normal(counts: Counter[str], schema: Schema, place: str) -> None:
    """Refuse labels of which none is normal, unless the rest are left blank: they are in other words than the job's."""
    names = sorted_names(counts)
    if len(names) > 1 and (absent_meanings(schema) | set(map(meaning, schema.normal))).isdisjoint(map(meaning, names)):
        raise UsageError(
            f"{place}: none of the labels ({listing(names)}) counts as normal; name those that do, as in "
            f"{toml_line('normal', [counts.most_common(1)[0][0]])} under [data]"
        )


def is_known(spelling: str, schema: Schema) -> bool:
    """Say whether a label is one of the job's classes, or stands for none."""
    return _numbering(schema)(spelling) is not None


def _class_numbers(labels: Labels, schema: Schema) -> Indices:
    numbers = list(map(_numbering(schema), labels.spellings))
    if None in numbers:
        index = numbers.index(None)
        raise UsageError(f"{labels.where(index)}: {_unknown(labels.spellings[index], labels, schema)}")
    return np.array(numbers, np.int64)


def _numbering(schema: Schema) -> Callable[[str], int | None]:
    """Return a function that gives a spelling's class, `UNLABELLED`, or None if the job has no such class."""
    names = schema.labels or ()
    exact = {tidy(name): number for number, name in enumerate(names)}
    meanings = Counter(map(meaning, names))
    loose = dict.fromkeys(absent_meanings(schema), UNLABELLED)
    loose |= {meaning(name): number for number, name in enumerate(names) if meanings[meaning(name)] == 1}
    # Once a class is called "1", a 1 cannot also stand for the second class.
    by_position = all(isinstance(meant, str) for meant in meanings)

    def number_of(spelling: str) -> int | None:
        meant = meaning(spelling)
        number = exact.get(tidy(spelling), loose.get(meant))
        return _position(meant, schema.outputs) if number is None and by_position else number

    return number_of


def infer_labels(counts: Counter[str], classes: int, place: str) -> tuple[str, ...] | None:
    """Return the classes' names, or None if the labels are already the classes' numbers."""
    names = sorted_names(counts)
    if all(_position(meaning(name), classes) is not None for name in names):
        return None
    if len(names) == classes:
        return names
    if len(names) < classes:
        fix = "list every class in labels = [...] under [data], or correct classes"
    elif _are_measurements(names):
        fix = 'to predict a quantity, set task = "regression" under [model]'
    else:
        rarest = min(counts, key=counts.__getitem__)
        fix = f"correct classes, or the labels (the rarest is {quote(rarest)})"
    raise UsageError(
        f"{place}: there are {len(names):,} different labels ({listing(names)}), "
        f"but the job has classes = {classes}; {fix}"
    )


def _position(meant: float | str, classes: int) -> int | None:
    """Return the class number that a label is, or None if it is none."""
    return int(meant) if isinstance(meant, float) and meant.is_integer() and 0 <= meant < classes else None


def _are_measurements(names: Iterable[str]) -> bool:
    return any(isinstance(meant, float) and not meant.is_integer() for meant in map(meaning, names))


def sorted_names(counts: Mapping[str, int]) -> tuple[str, ...]:
    """Return the distinct labels, numbers by value and then words, each in its commonest spelling."""
    names: dict[float | str, str] = {}
    for spelling in sorted(counts, key=lambda spelling: (-counts[spelling], spelling)):
        meant = meaning(spelling)
        whole = isinstance(meant, float) and meant.is_integer() and not tidy(spelling).isalpha()
        names.setdefault(meant, str(int(meant)) if whole else tidy(spelling))
    return tuple(names[meant] for meant in sorted(names, key=lambda meant: (isinstance(meant, str), meant)))


def _unknown(spelling: str, labels: Labels, schema: Schema) -> str:
    """Explain why a label is not one of the job's, and how to mend that."""
    if schema.labels:
        close = nearest(spelling, schema.labels)
        fix = f"did you mean {quote(close)}?" if close else f"the job's labels are {listing(schema.labels)}"
        return f"unknown label {quote(spelling)}; {fix}"
    problem = f"the label {quote(spelling)} is not a class number from 0 to {schema.outputs - 1}"
    if _are_measurements([spelling]):
        return f'{problem}; correct it or, to predict a quantity, set task = "regression" under [model]'
    names = sorted_names(present(labels.counts(), schema))
    if len(names) > schema.outputs:
        return f"{problem}, and there are {len(names):,} different labels; correct them, or classes"
    rest = "" if len(names) == schema.outputs else f", completed to all {schema.outputs} classes,"
    return f"{problem}. Add this line{rest} under [data] and export again: {toml_line('labels', names)}"
