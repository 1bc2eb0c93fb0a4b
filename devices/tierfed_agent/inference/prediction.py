"""What an application gives a model, and what the model's output means."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tierfed.catalog import ModelFile
from tierfed.data.categories import with_codes
from tierfed.data.tokens import encode_text
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.scoring.labels import are_on
from tierfed.scoring.sums import output_shape
from tierfed.util.arrays import Floats


@dataclass(frozen=True, eq=False)
class Prediction:
    """One sample's result. What has no meaning for the task is None."""

    output: Floats
    """The model's own output: logits, a regression's values, a forecast's rows, or an anomaly score."""
    model: ModelFile
    label: str | int | None = None
    """The likeliest class or next token: its name or character, or its number if it has none."""
    probability: float | None = None
    """The probability of that label."""
    tokens: tuple[int, ...] | None = None
    """The likeliest token at each position."""
    score: float | None = None
    """How anomalous an autoencoder finds the sample."""
    anomalous: bool | None = None
    """Whether the score is above the model's threshold, if it has one."""
    labels: tuple[str | int, ...] | None = None
    """The labels that are on in a multi-label task: their names, or their numbers if they have none."""
    probabilities: dict[str | int, float] | None = None
    """The probability of every label of a multi-label task."""


def as_samples(x: ArrayLike | str, schema: Schema) -> Floats:
    """Check one sample or a batch, and return it as float32.

    Words become the codes of their columns' categories. Of a text, a language model takes the end.
    """
    if isinstance(x, str) and schema.has_tokens:
        x = encode_text(x, schema)[-schema.input[0] :]
    try:
        with np.errstate(over="ignore"):
            samples = np.ascontiguousarray(with_codes(x, schema), np.float32)
    except (TypeError, ValueError) as error:
        raise UsageError(f"x must be an array of numbers ({error})") from error
    if schema.input not in (samples.shape, samples.shape[1:]):
        sizes = ", ".join(map(str, schema.input))
        raise UsageError(f"x has shape {list(samples.shape)}; give one sample [{sizes}], or a batch [N, {sizes}]")
    if schema.has_tokens and not np.all((samples >= 0) & (samples < schema.outputs) & (samples == samples.round())):
        raise UsageError(f"x must hold tokens: whole numbers from 0 to {schema.outputs - 1}")
    if np.isinf(samples).any():
        raise UsageError("x holds an infinite value; use NaN for a missing one")
    return samples


def interpret(output: Floats, schema: Schema, model: ModelFile) -> Prediction:
    """Turn a model's output for one sample into what it means for the job's task."""
    shape = output_shape(schema)
    if output.shape != shape:
        raise UsageError(f"its output has shape {list(output.shape)}, and should have {list(shape)}")
    if schema.task == "regression":
        return Prediction(output, model)
    if schema.task == "multi-label":
        return _with_labels(output, schema, model)
    if schema.task == "autoencoder":
        score = float(output[0])
        threshold = model.score.threshold
        anomalous = None if threshold is None else score > threshold
        return Prediction(output, model, score=score, anomalous=anomalous)
    tokens = tuple(output.argmax(axis=-1).tolist()) if schema.has_tokens else None
    if schema.task == "masked-token":
        return Prediction(output, model, tokens=tokens)
    logits = output[-1] if schema.has_tokens else output
    best = int(logits.argmax())
    names = schema.labels or schema.characters or ()
    probability = float(1 / np.exp(logits - logits[best]).sum())
    label = names[best] if best < len(names) else best
    return Prediction(output, model, label, probability, tokens)


def _with_labels(logits: Floats, schema: Schema, model: ModelFile) -> Prediction:
    """Name the labels that are on, and give the probability of each."""
    names: Sequence[str | int] = schema.labels or range(schema.outputs)
    labels = tuple(name for name, is_on in zip(names, are_on(logits), strict=True) if is_on)
    probabilities = np.exp(-np.logaddexp(0, -logits)).tolist()
    return Prediction(logits, model, labels=labels, probabilities=dict(zip(names, probabilities, strict=True)))
