"""Samples between reading and numbering, and the checks on arrays from any source."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from tierfed.data.dataset import Dataset, Remark
from tierfed.data.labels import UNLABELLED, Labels, label_numbers
from tierfed.data.lazy import LazyArray, Rows
from tierfed.data.tokens import check_token_shape, windows
from tierfed.data.wording import quote
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import BLOCK, Array, Floats

NUMBER_KINDS = "biuf"
_MANY_VALUES = 1 << 22


@dataclass(frozen=True)
class Samples:
    """The samples of one file, before their labels are numbered.

    Labels stay as written here, because export must see every file before it can number them.
    """

    x: Rows
    y: Labels | Array | None
    owners: Rows | None = None
    words: Mapping[str, Counter[str]] = field(default_factory=dict)
    """The words in each input column whose categories are not settled yet."""
    remarks: tuple[Remark, ...] = ()
    reach: int = 0
    memory: int | None = None
    """The bytes that it holds, if `x` is lazy."""
    number: Callable[[Labels, Schema], Array] | None = None
    """Gives each window's number, if `y` has the labels of a log's rows."""

    def numbered(self, schema: Schema) -> Dataset:
        """Return the samples as a dataset, with each label turned into its number and the unlabelled ones aside."""
        data = Dataset(self.x, self._numbers(schema), self.owners, remarks=self.remarks, reach=self.reach)
        if not schema.needs_labels:
            return data
        is_unlabelled = np.isnan(data.y).any(axis=1) if schema.has_targets else data.y == UNLABELLED
        if not is_unlabelled.any():
            return data
        labelled = data.take(np.flatnonzero(~is_unlabelled))
        return replace(labelled, unlabelled=data.take(np.flatnonzero(is_unlabelled)), remarks=self.remarks)

    def _numbers(self, schema: Schema) -> Array:
        if isinstance(self.y, Labels):
            return self.number(self.y, schema) if self.number else label_numbers(self.y, schema)[self.y.codes]
        if self.y is not None:
            return self.y
        if schema.has_targets:
            return np.full((len(self.x), schema.outputs), np.nan, np.float32)
        return np.full(len(self.x), UNLABELLED if schema.needs_labels else 0, np.int64)


def check_shapes(x: tuple[int, ...], y: tuple[int, ...] | None, schema: Schema, place: str) -> None:
    """Refuse shapes of `x` and `y` that do not suit the job.

    Axes of length one may differ, since they cannot change the order of the values.
    """
    if schema.has_tokens:
        return check_token_shape(x, schema, place)
    if x != (0,) and (not x or _squeezed(x[1:]) != _squeezed(schema.input)):
        if sorted(_squeezed(x[1:])) == sorted(_squeezed(schema.input)):
            fix = "transpose its axes"
        elif _squeezed(x) == _squeezed(schema.input):
            fix = "add a first axis that counts the samples"
        else:
            fix = "reshape it, or correct input under [model]"
        raise UsageError(f"{place}: x has shape {list(x)}, but the job takes [N, {str(list(schema.input))[1:]}; {fix}")
    if y is None:
        return
    if y[:1] != x[:1]:
        raise UsageError(f"{place}: x has {x[0]} samples, but y has shape {list(y)}; give each one label")
    wanted = (schema.horizon, schema.targets) if schema.horizon else (schema.outputs,)
    if x[0] and schema.has_targets and _squeezed(y[1:]) not in (_squeezed(wanted), _squeezed((schema.outputs,))):
        key = "outputs" if schema.task == "regression" else "classes"
        raise UsageError(
            f"{place}: y has shape {list(y)}, but the job predicts [N, {str(list(wanted))[1:]}; "
            f"reshape it, or correct {key} under [model]"
        )
    if x[0] and not schema.has_targets and prod(y[1:]) != 1:
        raise UsageError(
            f"{place}: y has shape {list(y)}, but a sample has one label; if y is one-hot, use y.argmax(1). "
            'If a sample may have several, set task = "multi-label"'
        )


def from_arrays(x: Array, y: Array | None, owners: Array | None, schema: Schema, place: str) -> Samples:
    """Check arrays from any source, and bring them into the schema's shapes."""
    check_shapes(x.shape, None if y is None else y.shape, schema, place)
    if schema.has_tokens:
        texts, tokens = windows(_floats(x, "x", place), schema, place)
        return Samples(texts, tokens, None if owners is None else _owners(owners, len(texts), place))
    rows = len(x)
    x = x.reshape(rows, *schema.input)
    inputs: Rows = LazyArray([_AsFloats(x)]) if stays_narrow(x.dtype, x.size) else _floats(x, "x", place)
    if owners is not None:
        owners = _owners(owners, rows, place)
    if y is None or not schema.has_targets:
        return Samples(inputs, None if y is None else _labels(y.reshape(rows), place), owners)
    targets = _floats(y.reshape(rows, schema.outputs), "y", place)
    if schema.task == "multi-label":
        wrong = np.argwhere((targets != 0) & (targets != 1) & ~np.isnan(targets))
        if len(wrong):
            raise UsageError(
                f"{place}, y{wrong[0].tolist()} is {targets[tuple(wrong[0])]:g}; "
                "give 1 for each label that a sample has, and 0 for the others"
            )
    return Samples(inputs, targets, owners)


def stays_narrow(dtype: np.dtype[Any], size: int) -> bool:
    """Say whether inputs stay as they are stored: many integers of one or two bytes, as pixels and raw readings are."""
    return dtype.kind in "biu" and dtype.itemsize <= 2 and size >= _MANY_VALUES


class _AsFloats:
    """Integers that become float32 as their rows are gathered."""

    dtype = np.dtype(np.float32)

    def __init__(self, integers: Array) -> None:
        self._integers = integers
        self.shape = integers.shape

    def __getitem__(self, rows: Any) -> Any:
        return self._integers[rows].astype(np.float32)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _floats(values: Array, name: str, place: str) -> Floats:
    """Return the values as float32. NaN may stay, but nothing infinite."""
    if values.dtype.kind not in NUMBER_KINDS + "O" and values.size:
        raise UsageError(f"{place}: {name} holds {quote(str(values.flat[0]))}; it must hold real numbers")
    try:
        with np.errstate(over="ignore"):
            floats = np.ascontiguousarray(values, np.float32)
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"{place}: {name} must hold real numbers ({error!s:.80})") from error
    flat = floats.reshape(-1)
    for start in range(0, flat.size, BLOCK):
        infinite = np.flatnonzero(np.isinf(flat[start : start + BLOCK]))
        if len(infinite):
            index = [int(axis) for axis in np.unravel_index(start + infinite[0], floats.shape)]
            raise UsageError(
                f"{place}, {name}{index} is infinite or too large for float32; correct it, or remove the row"
            )
    return floats


def _text(values: Array, name: str, place: str) -> Array:
    """Return labels or owners as numbers if they are numbers, and otherwise as str."""
    if values.dtype.kind == "O":
        return np.array(["" if value is None else str(value) for value in values], np.str_)
    if values.dtype.kind == "S":
        try:
            return np.char.decode(values, "utf-8")
        except UnicodeDecodeError as error:
            raise UsageError(f"{place}: {name} is not UTF-8 text; save it as str") from error
    if values.dtype.kind not in NUMBER_KINDS + "U":
        raise UsageError(f"{place}: {name} has the type {values.dtype}; it must hold numbers or words")
    return values


def _labels(y: Array, place: str) -> Labels:
    distinct, codes = np.unique(_text(y, "y", place), return_inverse=True)
    return Labels(list(map(str, distinct)), codes, lambda code: f"{place}, y[{np.argmax(codes == code)}]")


def _owners(owners: Array, rows: int, place: str) -> Array:
    if owners.size != rows and owners.size != 1:
        raise UsageError(
            f"{place}: x has {rows} samples, but device has shape {list(owners.shape)}; give each one owner"
        )
    owners = np.broadcast_to(_text(owners.reshape(-1), "device", place), rows)
    is_missing = owners == "" if owners.dtype.kind == "U" else np.isnan(owners)
    absent = np.flatnonzero(is_missing)
    if len(absent):
        raise UsageError(f"{place}, device[{absent[0]}]: the owner is missing; fill it in, or remove the row")
    return owners
