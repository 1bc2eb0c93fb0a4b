"""Which of a device's unlabelled samples its model is least sure of, so that a person labels those first."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import nsmallest
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from tierfed.catalog import ModelFile
from tierfed.data.following import Follower
from tierfed.data.lazy import Rows
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.scoring import BATCH, Predict
from tierfed.util.arrays import Array, Floats
from tierfed_agent.inference.prediction import Prediction, interpret

if TYPE_CHECKING:
    from tierfed_agent.data.recorded import Recorded
    from tierfed_agent.data.sample_store import SampleStore


@dataclass(frozen=True, eq=False)
class Unsure:
    """An unlabelled sample, with the model's guess."""

    id: int
    """Its id in the store, by which it is labelled."""
    x: Array
    """The sample, with words for its categories."""
    time: float | None
    """When it was recorded, in seconds since 1970. A row of the data file has none."""
    prediction: Prediction
    sureness: float
    """The probability of the likeliest class. Under multi-label, that of the most doubtful of its answers."""


@dataclass(frozen=True, eq=False)
class _Guess:
    """The model's output for a sample of the store, or for a row of the data file, which has no id yet."""

    sample: "Recorded | None"
    x: Floats
    output: Floats
    sureness: float


def least_sure(store: "SampleStore", count: int, run: Predict, schema: Schema, model: ModelFile) -> list[Unsure]:
    """Return up to `count` unlabelled samples of the store and of the agent's data file, the least sure first."""
    if schema.task not in ("classification", "multi-label"):
        raise UsageError(f"least_sure needs a model that chooses among classes, and this one's task is {schema.task}")
    if count < 1:
        raise UsageError(f"ask for at least 1 sample, and not {count}")
    found = []
    for guess in nsmallest(count, _guesses(store, run, schema), key=lambda guess: guess.sureness):
        sample = guess.sample or store.copy_row(guess.x, schema)
        found.append(Unsure(sample.id, sample.x, sample.time, interpret(guess.output, schema, model), guess.sureness))
    return list({unsure.id: unsure for unsure in found}.values())  # Equal rows of the file share one copy.


def sureness(logits: Floats, schema: Schema) -> Array:
    """Return for each row of logits the probability of its least certain decision."""
    values = logits.astype(np.float64)
    if schema.task == "multi-label":
        return np.asarray(1 / (1 + np.exp(-np.abs(values).min(axis=1))))
    return np.asarray(1 / np.exp(values - values.max(axis=1, keepdims=True)).sum(axis=1))


def _guesses(store: "SampleStore", run: Predict, schema: Schema) -> Iterator[_Guess]:
    """Run the model on every unlabelled sample, a batch at a time."""
    for samples, inputs in [*store.unlabelled(schema), (None, _unlabelled_rows(store, schema))]:
        for start in range(0, len(inputs), BATCH):
            batch = np.ascontiguousarray(inputs[start : start + BATCH])
            outputs = run(batch)
            for row, sure in enumerate(np.nan_to_num(sureness(outputs, schema)).tolist()):
                yield _Guess(samples[start + row] if samples else None, batch[row].copy(), outputs[row], sure)


def _unlabelled_rows(store: "SampleStore", schema: Schema) -> Rows:
    """Read the data file's unlabelled rows. The job may have classes that the model in use does not have yet."""
    none = np.empty((0, *schema.input), np.float32)
    named = store.data_file()
    if not named:
        return none
    path, job = named
    if (job.input, job.columns) != (schema.input, schema.columns):
        job = schema
    file = store.without_copied_rows(Follower(path, replace(job, categories=schema.categories)).read())
    return file.unlabelled.x if file.unlabelled else none
