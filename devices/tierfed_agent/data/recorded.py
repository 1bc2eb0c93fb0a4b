"""A sample as an application recorded it, and how it becomes part of a job's data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from math import isfinite, prod
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from tierfed.data import Dataset, as_dataset
from tierfed.data.categories import has_codes, is_numeral_column, with_codes
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats

Time = float | datetime
"""Seconds since 1970, or a date and time."""


@dataclass(frozen=True, eq=False)
class Recorded:
    """One sample. Its words and its label stay as they were given, so that each job can number them in its own way."""

    numbers: Floats
    """Its values, with NaN in place of each word."""
    words: dict[int, str]
    """Its words, by their places in the flattened sample."""
    y: Any = None
    id: int = 0
    time: float | None = None

    @staticmethod
    def of(x: ArrayLike, y: Any = None, schema: Schema | None = None) -> "Recorded":
        """Take a sample from an application. With a `schema`, a category's code is taken for the word that it means."""
        try:
            is_numbers = isinstance(x, np.ndarray) and x.dtype.kind not in "OU"
            values = np.array(x, "<f4" if is_numbers else object, order="C")
            words = {}
            if values.ndim and not is_numbers:
                words = {place: str(value) for place, value in enumerate(values.flat) if isinstance(value, str)}
            if schema and values.size == prod(schema.input):
                words |= _words_for_numbers(values.ravel(), schema, has_codes(x))
            values.flat[list(words)] = np.nan
            return Recorded(values.astype("<f4"), words, y)
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(f"x must be an array of numbers, with words only for categories ({error})") from error

    @property
    def x(self) -> Array:
        """Its values, as float32, or as objects if some are words."""
        if not self.words:
            return self.numbers
        values = self.numbers.astype(object)
        for place, word in self.words.items():
            values.flat[place] = word
        return values


def _words_for_numbers(values: Array, schema: Schema, are_codes: bool) -> dict[int, str]:
    words: dict[int, str] = {}
    for column, places in schema.category_places().items():
        if is_numeral_column(column, schema) and not are_codes:
            words |= {place: str(values[place]) for place in places if values[place] is not None}
        else:
            by_code = dict(enumerate(schema.categories[column]))
            words |= {place: by_code[values[place]] for place in places if values[place] in by_code}
    return words


def as_label(y: ArrayLike | None) -> Any:
    """Return a label in plain Python values, or None if it is missing."""
    try:
        label = np.asarray(y)
    except ValueError as error:
        raise UsageError(f"y must be a word, a number or a row of numbers ({error})") from error
    if y is None or (label.dtype.kind == "f" and np.isnan(label).any()):
        return None
    values = label.tolist()
    if not all(isinstance(value, str | int | float) for value in label.ravel().tolist()):
        raise UsageError(f"y must be a word, a number or a row of numbers, and is {y!r:.80}")
    return None if values == "" else values


def as_seconds(time: Time) -> float:
    """Return a time in seconds since 1970."""
    if isinstance(time, datetime):
        return time.timestamp()
    if not (isinstance(time, int | float | np.number) and isfinite(time)):
        raise UsageError(f"a time must be a datetime, or seconds since 1970 as time.time() gives, and is {time!r:.80}")
    return float(time)


def as_data(samples: Sequence[Recorded], schema: Schema, place: str) -> Dataset:
    """Check and number samples of one shape, which all have a label or all lack one."""
    if samples[0].y is None:
        return as_inputs(samples, schema, place)
    x = with_codes(np.stack([sample.x for sample in samples]), schema)
    return as_dataset(x, np.array([sample.y for sample in samples]), schema, place)


def as_inputs(samples: Sequence[Recorded], schema: Schema, place: str) -> Dataset:
    """Check samples of one shape, whatever their labels. If the job needs labels, they are its `unlabelled` part."""
    x = with_codes(np.stack([sample.x for sample in samples]), schema)
    if not schema.needs_labels:
        return as_dataset(x, None, schema, place)
    inputs = as_dataset(x, None, replace(schema, task="autoencoder"), place).x
    empty = Dataset.empty(schema)
    return Dataset(empty.x, empty.y, unlabelled=Dataset(inputs, np.zeros((len(x), *empty.y.shape[1:]), empty.y.dtype)))


def fitting(samples: Iterable[Recorded], schema: Schema) -> list[tuple[list[Recorded], Dataset]]:
    """Return the samples that fit the job, in groups with their data."""
    alike: dict[object, list[Recorded]] = {}
    for sample in samples:
        label_kind = repr(sample.y) if schema.task == "classification" or sample.y is None else np.shape(sample.y)
        alike.setdefault((sample.numbers.shape, label_kind), []).append(sample)
    return [part for group in alike.values() for part in _fitting_group(group, schema)]


def _fitting_group(samples: list[Recorded], schema: Schema) -> list[tuple[list[Recorded], Dataset]]:
    """Check samples that are alike together. If they do not all fit, each is tried alone."""
    try:
        return [(samples, as_data(samples, schema, "a recorded sample"))]
    except UsageError:
        if len(samples) <= 1:
            return []
        return [part for sample in samples for part in _fitting_group([sample], schema)]
