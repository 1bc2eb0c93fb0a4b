"""Numbering classes, alike on every device whatever labels it happens to hold."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tierfed.data.csv.numbers import MISSING
from tierfed.data.wording import fold, listing, nearest, quote, tidy, toml_line
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Indices

# These mean "no value" among numbers, and are ordinary names for a class.
_NO_LABEL = MISSING - {"none", "nil", "missing", "-", "--", "."}
_NUMBER = re.compile(r"[+-]?(\d{1,15}(\.\d*|,\d\d?)?|\.\d+)(e[+-]?\d\d?)?")


@dataclass(frozen=True)
class Labels:
    """A label column as it was written: row `i` says `spellings[codes[i]]`."""

    spellings: list[str]
    codes: Array
    where: Callable[[int], str]
    """The file and the line or row at which a spelling first occurs."""

    def counts(self) -> Counter[str]:
        rows = np.bincount(self.codes, minlength=len(self.spellings))
        return Counter(dict(zip(self.spellings, rows.tolist(), strict=True)))


def meaning(label: str) -> float | str:
    """Return what two spellings of one label share: `1` is `1.0` and `true`, and `Walk` is `walk`."""
    word = fold(label).replace("\u2212", "-")
    if _NUMBER.fullmatch(word):
        return float(word.replace(",", "."))
    return {"false": 0.0, "true": 1.0}.get(word, word)


def check_present(labels: Labels, schema: Schema) -> None:
    """Refuse a row whose label is missing."""
    absent = absent_meanings(schema) - set(map(meaning, schema.labels or ()))
    for index, spelling in enumerate(labels.spellings):
        if meaning(spelling) in absent:
            raise UsageError(
                f"{labels.where(index)}: the label is missing ({quote(spelling)}); fill it in, or remove the row"
            )


def absent_meanings(schema: Schema) -> frozenset[float | str]:
    """Return the meanings that stand for no label."""
    return _NO_LABEL | set(map(meaning, schema.missing))


def mark_anomalies(labels: Labels, schema: Schema) -> Indices:
    """Return 1 for each row whose label is neither normal nor missing, and 0 for the others."""
    unmarked = absent_meanings(schema) | set(map(meaning, schema.normal))
    marks = np.array([meaning(spelling) not in unmarked for spelling in labels.spellings], np.int64)
    return marks[labels.codes]


def check_normal(counts: Counter[str], schema: Schema, place: str) -> None:
    """Refuse labels of which none is normal, unless the rest are left blank: they are in other words than the job's."""
    names = _sorted_names(counts)
    if len(names) > 1 and (absent_meanings(schema) | set(map(meaning, schema.normal))).isdisjoint(map(meaning, names)):
        raise UsageError(
            f"{place}: none of the labels ({listing(names)}) counts as normal; name those that do, as in "
            f"{toml_line('normal', [counts.most_common(1)[0][0]])} under [data]"
        )


def number_labels(labels: Labels, schema: Schema) -> Indices:
    """Return the number of each row's class."""
    check_present(labels, schema)
    names = schema.labels or ()
    exact = {tidy(name): number for number, name in enumerate(names)}
    meanings = Counter(map(meaning, names))
    loose = {meaning(name): number for number, name in enumerate(names) if meanings[meaning(name)] == 1}
    # Once a class is called "1", a 1 cannot also stand for the second class.
    by_position = all(isinstance(meant, str) for meant in meanings)
    classes = np.empty(len(labels.spellings), np.int64)
    for index, spelling in enumerate(labels.spellings):
        meant = meaning(spelling)
        number = exact.get(tidy(spelling), loose.get(meant))
        if number is None and by_position:
            number = _position(meant, schema.outputs)
        if number is None:
            raise UsageError(f"{labels.where(index)}: {_unknown(spelling, labels, schema)}")
        classes[index] = number
    return classes[labels.codes]


def infer_labels(counts: Counter[str], classes: int, place: str) -> tuple[str, ...] | None:
    """Return the classes' names, or None if the labels are already the classes' numbers."""
    names = _sorted_names(counts)
    if all(_position(meaning(name), classes) is not None for name in names):
        return None
    if len(names) == classes:
        return tuple(names)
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


def _sorted_names(counts: Mapping[str, int]) -> list[str]:
    """Return the distinct labels, numbers by value and then words, each in its commonest spelling."""
    names: dict[float | str, str] = {}
    for spelling in sorted(counts, key=lambda spelling: (-counts[spelling], spelling)):
        meant = meaning(spelling)
        whole = isinstance(meant, float) and meant.is_integer() and not tidy(spelling).isalpha()
        names.setdefault(meant, str(int(meant)) if whole else tidy(spelling))
    return [names[meant] for meant in sorted(names, key=lambda meant: (isinstance(meant, str), meant))]


def _unknown(spelling: str, labels: Labels, schema: Schema) -> str:
    """Explain why a label is not one of the job's, and how to mend that."""
    if schema.labels:
        close = nearest(spelling, schema.labels)
        fix = f"did you mean {quote(close)}?" if close else f"the job's labels are {listing(schema.labels)}"
        return f"unknown label {quote(spelling)}; {fix}"
    problem = f"the label {quote(spelling)} is not a class number from 0 to {schema.outputs - 1}"
    if _are_measurements([spelling]):
        return f'{problem}; correct it or, to predict a quantity, set task = "regression" under [model]'
    names = _sorted_names(labels.counts())
    if len(names) > schema.outputs:
        return f"{problem}, and there are {len(names):,} different labels; correct them, or classes"
    rest = "" if len(names) == schema.outputs else f", completed to all {schema.outputs} classes,"
    return f"{problem}. Add this line{rest} under [data] and export again: {toml_line('labels', names)}"
