"""Inputs that are words, such as L, M and H. Every device gives a word the same code."""

from collections.abc import Sequence
from math import nan, prod

import numpy as np
from numpy.typing import ArrayLike

from tierfed.data.labels import absent_meanings, meaning
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats


def codes_of(words: Sequence[str], column: str, schema: Schema) -> Floats:
    """Return each word's place among the column's categories.

    All other words share the code after those, and a missing value is NaN.
    """
    known = schema.categories[column]
    codes = dict.fromkeys(absent_meanings(schema), nan) | {meaning(word): code for code, word in enumerate(known)}
    return np.array([codes.get(meaning(word), len(known)) for word in words], np.float32)


def with_codes(x: ArrayLike, schema: Schema) -> Array:
    """Replace the words in one sample, or in a batch, by their codes."""
    if not schema.categories or has_codes(x):
        return np.asarray(x)
    values = np.array(x, object, order="C")
    if values.size % prod(schema.input):
        return values  # The check of its shape will refuse it.
    samples = values.reshape(-1, prod(schema.input))
    for column, places in schema.category_places().items():
        has_numerals = is_numeral_column(column, schema)
        for sample in samples:
            for place in places:
                if has_numerals or isinstance(sample[place], str):
                    sample[place] = codes_of([_spelled(sample[place])], column, schema)[0]
    return values


def has_codes(x: ArrayLike) -> bool:
    """Say whether samples are in the form that a model takes, and a dataset holds: an array of float32."""
    return getattr(x, "dtype", None) == np.float32


def is_numeral_column(column: str, schema: Schema) -> bool:
    """Say whether some of a column's categories are numbers. In any other column, a number is a code already."""
    return any(isinstance(meaning(word), float) for word in schema.categories[column])


def _spelled(value: object) -> str:
    return "" if value is None else str(value)
