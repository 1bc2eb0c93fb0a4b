"""Samples between reading and numbering, and the checks on arrays from any source."""

from dataclasses import dataclass
from math import prod

import numpy as np

from tierfed.data.dataset import Dataset
from tierfed.data.labels import Labels, mark_anomalies, number_labels
from tierfed.data.limits import BLOCK
from tierfed.data.tokens import check_token_shape, windows
from tierfed.data.wording import quote
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats

NUMBER_KINDS = "biuf"


@dataclass(frozen=True)
class Samples:
    """The samples of one file, before their labels are numbered.

    Labels stay as written here, because export must see every file before it can number them.
    """

    x: Floats
    y: Labels | Array | None
    owners: Array | None = None

    def numbered(self, schema: Schema) -> Dataset:
        """Return the samples as a dataset, with each label turned into its number."""
        y = self.y
        if isinstance(y, Labels):
            y = number_labels(y, schema) if schema.needs_labels else mark_anomalies(y, schema)
        return Dataset(self.x, np.zeros(len(self.x), np.int64) if y is None else y, self.owners)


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
        if schema.needs_labels:
            raise UsageError(f"{place}: y is missing, and {schema.task} needs a label for each sample")
        return
    if y[:1] != x[:1]:
        raise UsageError(f"{place}: x has {x[0]} samples, but y has shape {list(y)}; give each one label")
    if x[0] and schema.has_targets and prod(y[1:]) != schema.outputs:
        raise UsageError(
            f"{place}: y has shape {list(y)}, but the job predicts [N, {schema.outputs}]; "
            "reshape it, or correct outputs under [model]"
        )
    if x[0] and not schema.has_targets and prod(y[1:]) != 1:
        raise UsageError(
            f"{place}: y has shape {list(y)}, but a sample has one label; if y is one-hot, use y.argmax(1)"
        )


def from_arrays(x: Array, y: Array | None, owners: Array | None, schema: Schema, place: str) -> Samples:
    """Check arrays from any source, and bring them into the schema's shapes."""
    check_shapes(x.shape, None if y is None else y.shape, schema, place)
    if schema.has_tokens:
        inputs, tokens = windows(_floats(x, "x", place), schema, place)
        return Samples(inputs, tokens, None if owners is None else _owners(owners, len(inputs), place))
    rows = len(x)
    inputs = _floats(x.reshape(rows, *schema.input), "x", place)
    if owners is not None:
        owners = _owners(owners, rows, place)
    if y is None or not schema.has_targets:
        return Samples(inputs, None if y is None else _labels(y.reshape(rows), place), owners)
    targets = _floats(y.reshape(rows, schema.outputs), "y", place)
    absent = np.flatnonzero(np.isnan(targets).any(axis=1))
    if len(absent):
        raise UsageError(f"{place}, y[{absent[0]}]: the label is missing; fill it in, or remove the row")
    return Samples(inputs, targets, owners)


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
