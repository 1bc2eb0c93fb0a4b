"""The part of a schema that the job itself states, checked against its model."""

from collections import Counter
from collections.abc import Iterable, Sized
from math import prod
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tierfed.data.csv.columns import FORECAST, fit_input, rows_in_a_sample
from tierfed.data.labels import meaning
from tierfed.data.wording import fold, quote, tidy
from tierfed.errors import UsageError
from tierfed.schema import TOKEN_TASKS, Schema

if TYPE_CHECKING:  # Devices import this package, and never load a job file.
    from tierfed.job import Job

_NUMBERS = ("classification", "multi-label", "regression", "autoencoder")
_KEYS_OF_NUMBERS = (
    *("label", "columns", "owner", "categories", "header", "missing", "window", "stride", "time", "rate"),
    *("mean", "std", "crop", "flip", "noise"),
)
_TASKS_OF_KEY = {
    "model.classes": ("classification", "multi-label"),
    "model.outputs": ("regression", "multi-label"),
    "model.vocabulary": TOKEN_TASKS,
    "model.mask_rate": ("masked-token",),
    "model.positions": ("masked-token",),
    "model.quantile": ("autoencoder",),
    "data.labels": ("classification", "multi-label"),
    "data.target_mean": ("regression",),
    "data.target_std": ("regression",),
    "data.normal": ("autoencoder",),
    "data.characters": TOKEN_TASKS,
    "data.label_from": ("classification", "autoencoder"),
    "data.encoding": (*_NUMBERS, *TOKEN_TASKS),
} | {f"data.{key}": _NUMBERS for key in _KEYS_OF_NUMBERS}
"""The tasks for which each key of the job has a meaning."""


def stated_schema(job: "Job") -> Schema:
    """Return the schema that the job's own keys give. A vocabulary that the job leaves to its data is 0 here."""
    model = job.model
    data = job.data
    horizon = 0
    if model.task in TOKEN_TASKS:
        outputs = 0 if model.vocabulary is None else model.vocabulary
    elif isinstance(model.outputs, tuple):
        horizon = model.outputs[0]
        outputs = prod(model.outputs)
    else:
        outputs = model.outputs if model.classes is None else model.classes
    if model.task == "classification" and data.target_mean is not None:
        raise UsageError("data.target_mean and data.target_std are for a regression; remove them")
    if model.task == "regression" and data.labels is not None:
        raise UsageError("data.labels names classes, and a regression has none; did you mean data.label?")
    if horizon and model.task != "regression":
        raise UsageError('outputs = [horizon, columns] is for a forecast; add task = "regression" under [model]')
    schema = Schema(task=model.task, input=model.input, outputs=outputs, horizon=horizon, **_stated_keys(job))
    if data.stride and not data.window:
        raise UsageError("data.stride steps from one window to the next; add window = <rows in a sample> under [data]")
    if data.window:
        schema = with_window(schema, data.window)
    _check_labels(schema)
    _check_inputs(schema)
    if horizon:  # A column has the same scaling in each of the rows that are forecast.
        mean, std = (_for_each_row(values, schema) for values in (schema.target_mean, schema.target_std))
        schema = replace(schema, target_mean=mean, target_std=std)
    if schema.task == "multi-label":
        schema = replace(schema, labels=schema.labels or schema.label)
    return schema


def with_window(schema: Schema, window: int) -> Schema:
    """Return the schema of a log whose windows have so many rows. Their layout follows from the input's shape."""
    axes = [length for length in schema.input if length > 1]
    if (window > 1 and window not in axes) or len(axes) > (2 if window > 1 else 1):
        raise UsageError(
            f"data.window = {window} needs input = [<columns>, {window}] or [{window}, <columns>] under [model], "
            f"and not {list(schema.input)}"
        )
    columns = prod(schema.input) // window
    channels_last = columns > 1 and window > 1 and axes[1] != window
    # With a spare axis, as in [1, columns, window], the columns lie along neither end, and share one scaling.
    has_channel_axis = schema.input[-1 if channels_last else 0] == columns
    stride = schema.stride or window
    return replace(schema, window=window, stride=stride, channels_last=channels_last, has_channel_axis=has_channel_axis)


def _for_each_row(values: tuple[float, ...], schema: Schema) -> tuple[float, ...]:
    return values * schema.horizon if len(values) == schema.targets > 1 else values


def _check_labels(schema: Schema) -> None:
    outputs = schema.outputs
    if schema.has_targets:
        shape = [schema.horizon, schema.targets] if schema.horizon else outputs
        reason = f"outputs = {shape}" if schema.task == "regression" else f"classes = {outputs}"
        _check_length("label", schema.label, {schema.targets} if schema.window else {schema.targets, outputs}, reason)
        _check_length("target_mean", schema.target_mean, {1, schema.targets, outputs}, reason)
        _check_length("target_std", schema.target_std, {1, schema.targets, outputs}, reason)
    else:
        _check_length("label", schema.label, {1}, schema.task)
    _check_length("labels", schema.labels, {outputs}, f"classes = {outputs}")
    _check_names("data.labels", map(tidy, schema.labels or ()))
    _check_names("data.characters", schema.characters or "")


def _check_inputs(schema: Schema) -> None:
    shape = f"input = {list(schema.input)}"
    if schema.columns and not fit_input(len(schema.columns), schema):
        window = 0 if schema.window else rows_in_a_sample(len(schema.columns), schema)
        needed = prod(schema.input) // (schema.window or 1)
        hint = f", or for a log add window = {window} under [data]" if window else ""
        raise UsageError(
            f"data.columns lists {len(schema.columns)}, but {shape} needs {needed}; correct one of them{hint}"
        )
    if (schema.crop or schema.flip) and len(schema.input) < 2:
        raise UsageError(f"data.crop and data.flip need a second axis, and {shape} has none; remove them")
    # A forecast may read the past of what it predicts.
    label = () if schema.horizon and schema.window else schema.label or ()
    if schema.window and schema.task == "regression" and set(map(fold, label)) & set(map(fold, schema.columns or ())):
        raise UsageError(f"data.label is among data.columns, so a window would hold its own answer; {FORECAST}")
    _check_names("data.label and data.columns", map(fold, (*label, *(schema.columns or ()))))
    for column, words in schema.categories.items():
        _check_names(f"data.categories, {quote(column)}", (str(meaning(word)) for word in words))


def check_channels(schema: Schema) -> None:
    """Refuse scaling or augmentation that does not fit the channels, once it is known along which axis those lie."""
    shape = f"input = {list(schema.input)}"
    _check_length("mean", schema.mean, {1, schema.channels}, shape)
    _check_length("std", schema.std, {1, schema.channels}, shape)
    if schema.crop and schema.crop >= min(schema.input[:-1] if schema.channels_last else schema.input[1:]):
        raise UsageError(f"data.crop = {schema.crop} could shift all of {shape} out of view; lower it")


def _stated_keys(job: "Job") -> dict[str, Any]:
    """Return the schema's fields that the job sets. A key that its task would ignore is a mistake."""
    stated = {}
    for key, tasks in _TASKS_OF_KEY.items():
        table_name, name = key.split(".")
        table = getattr(job, table_name)
        value = getattr(table, name)
        if value != type(table).model_fields[name].default:
            if job.model.task not in tasks:
                raise UsageError(f'{key} is for {" or ".join(tasks)}, but task = "{job.model.task}"; remove it')
            stated[name] = value
    return {name: stated[name] for name in stated.keys() - {"classes", "outputs", "vocabulary"}}


def _check_length(key: str, values: Sized | None, allowed: set[int], reason: str) -> None:
    if values is not None and len(values) not in allowed:
        needed = " or ".join(map(str, sorted(allowed)))
        raise UsageError(f"data.{key} lists {len(values)}, but {reason} needs {needed}; correct one of them")


def _check_names(keys: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if not name:
            raise UsageError(f"{keys}: a name is empty; fill it in")
        if count > 1:
            raise UsageError(f"{keys}: {quote(name)} is named twice; remove one")
