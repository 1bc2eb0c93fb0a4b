"""Scoring a model, in sums that add up over batches and devices. Gateways, devices and release all use these."""

from collections.abc import Callable
from math import exp, sqrt
from typing import Annotated

import numpy as np
from msgspec import Meta

from tierfed.arrays import Array, Floats
from tierfed.data import Dataset
from tierfed.feeds import hide_tokens
from tierfed.histogram import Histogram
from tierfed.record import Record
from tierfed.schema import Schema

Predict = Callable[[Floats], Array]
"""A model's inference graph, from `x` to its output."""
BATCH = 64
MAX_TALLY_BYTES = 4096
_MOST_LOGITS = 1 << 22
_MOST_NATS = 80.0
_Count = Annotated[int, Meta(ge=0, le=2**48)]


class Score(Record, frozen=True, kw_only=True):
    """None is unknown, or has no meaning for the task."""

    accuracy: float | None = None
    rmse: float | None = None
    perplexity: float | None = None
    threshold: float | None = None
    """The anomaly score above which an autoencoder calls a sample anomalous."""


class Tally(Record, frozen=True, kw_only=True, omit_defaults=True):
    """Devices send it as JSON, so decoding refuses what cannot be true."""

    count: _Count = 0
    correct: _Count = 0
    error: Annotated[float, Meta(ge=0, le=1e100)] = 0.0
    """Summed squared errors, or for tokens summed cross-entropies."""
    variation: Annotated[float, Meta(ge=0, le=1e100)] | None = None
    """The summed squared errors of always answering the mean."""
    scores: Histogram | None = None
    """An autoencoder's. Its `error` leaves out the samples that are labelled as anomalies."""

    def __post_init__(self) -> None:
        if self.correct > self.count:
            raise ValueError("more right answers than questions")
        if self.scores and self.scores.count != self.count:
            raise ValueError("not one score for each sample")

    def __add__(self, other: "Tally") -> "Tally":
        count = self.count + other.count
        scores = self.scores + other.scores if self.scores and other.scores else self.scores or other.scores
        return Tally(
            count=count,
            correct=self.correct + other.correct,
            error=self.error + other.error,
            scores=scores if scores and scores.count == count else None,
        )

    def score(self, schema: Schema) -> Score:
        if not (self.count and np.isfinite(self.error)):
            return Score()
        if schema.task == "regression":
            return Score(rmse=sqrt(self.error / self.count))
        if schema.task == "autoencoder":
            return self._anomaly_score(schema.quantile)
        perplexity = exp(min(self.error / self.count, _MOST_NATS)) if schema.has_tokens else None
        return Score(accuracy=self.correct / self.count, perplexity=perplexity)

    def _anomaly_score(self, quantile: float) -> Score:
        if not (self.scores and self.scores.normal):
            return Score()
        threshold, right = self.scores.cut(quantile)
        return Score(
            accuracy=right / self.count if self.scores.anomalous else None,
            rmse=sqrt(self.error / sum(self.scores.normal.values())),
            threshold=threshold,
        )


def tally(schema: Schema, predict: Predict, data: Dataset, batch: int = BATCH) -> Tally:
    """The same data always gives the same tally. A model whose outputs are not finite gets no score."""
    if schema.has_tokens:
        batch = min(batch, max(1, _MOST_LOGITS // (schema.input[0] * schema.outputs)))
    total, rng = Tally(), np.random.default_rng(0)
    for start in range(0, len(data), batch):
        part = data.take(slice(start, start + batch))
        x = hide_tokens(schema, part.x, rng) if schema.task == "masked-token" else part.x
        outputs = predict(x)
        if not np.isfinite(outputs).all():
            return Tally(error=np.nan)
        total += _tally_batch(schema, x, outputs, part.y)
    return total


def _tally_batch(schema: Schema, x: Floats, outputs: Array, y: Array) -> Tally:
    if schema.task == "regression":
        return Tally(count=outputs.size, error=float(np.square(outputs - y, dtype=np.float64).sum()))
    if schema.task == "autoencoder":
        scores = outputs.reshape(-1).clip(min=0)
        return Tally(
            count=len(y), error=float(scores[y == 0].sum(dtype=np.float64)), scores=Histogram.of(scores, y > 0)
        )
    if schema.masked_only:
        outputs, y = outputs[x == schema.mask_token], y[x == schema.mask_token]
    error = _cross_entropy(outputs, y) if schema.has_tokens else 0.0
    return Tally(count=y.size, correct=int((outputs.argmax(axis=-1) == y).sum()), error=error)


def _cross_entropy(logits: Array, y: Array) -> float:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    picked = np.take_along_axis(shifted, y[..., None], -1)
    return float((np.log(np.exp(shifted, out=shifted).sum(axis=-1, keepdims=True)) - picked).sum(dtype=np.float64))
