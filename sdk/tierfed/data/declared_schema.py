"""The part of a schema that the job itself states, checked against its model."""

from collections import Counter
from collections.abc import Iterable, Sized
from math import prod
from typing import TYPE_CHECKING, Any

from tierfed.data.wording import fold, quote, tidy
from tierfed.errors import UsageError
from tierfed.schema import TOKEN_TASKS, Schema

if TYPE_CHECKING:  # Devices import this package, and never load a job file.
    from tierfed.job import Job

_NUMBERS = ("classification", "multi-label", "regression", "autoencoder")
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
} | {f"data.{key}": _NUMBERS for key in ("label", "columns", "missing", "mean", "std", "crop", "flip", "noise")}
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
    shape = f"input = {list(model.input)}"
    if model.task == "classification" and data.target_mean is not None:
        raise UsageError("data.target_mean and data.target_std are for a regression; remove them")
    if model.task == "regression" and data.labels is not None:
        raise UsageError("data.labels names classes, and a regression has none; did you mean data.label?")
    stated = _stated_keys(job)
    if model.task in ("regression", "multi-label"):
        _check_length("label", data.label, {outputs}, f"outputs = {outputs}")
        _check_length("target_mean", data.target_mean, {1, outputs}, f"outputs = {outputs}")
        _check_length("target_std", data.target_std, {1, outputs}, f"outputs = {outputs}")
    else:
        _check_length("label", data.label, {1}, model.task)
        _check_length("labels", data.labels, {outputs}, f"classes = {outputs}")
    _check_length("columns", data.columns, {prod(model.input)}, shape)
    _check_length("mean", data.mean, {1, model.input[0]}, shape)
    _check_length("std", data.std, {1, model.input[0]}, shape)
    if (data.crop or data.flip) and len(model.input) < 2:
        raise UsageError(f"data.crop and data.flip need a second axis, and {shape} has none; remove them")
    if data.crop and data.crop >= min(model.input[1:]):
        raise UsageError(f"data.crop = {data.crop} could shift all of {shape} out of view; lower it")
    _check_names("data.labels", map(tidy, data.labels or ()))
    _check_names("data.label and data.columns", map(fold, (*(data.label or ()), *(data.columns or ()))))
    _check_names("data.characters", data.characters or "")
    return Schema(task=model.task, input=model.input, outputs=outputs, horizon=horizon, **stated)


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
