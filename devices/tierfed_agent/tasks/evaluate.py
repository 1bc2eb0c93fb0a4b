"""Passes over a device's samples that change no weights: the loss, norm statistics, a score, and activation ranges."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from tierfed.card import Tier, beyond_allowance
from tierfed.data.lazy import Rows
from tierfed.errors import RunError
from tierfed.scoring import Tally, tally
from tierfed.screening.guesses import MOST_GUESSES, pack_guesses
from tierfed.submodels import slices
from tierfed.training.batches import epoch
from tierfed.training.feeds import dropout_masks
from tierfed.training.keeping import front_end_name
from tierfed.training.norm_statistics import NormStatistics, pool_ranges
from tierfed.util.arrays import Array, Floats, Indices
from tierfed_agent.tasks.context import TaskContext

MOST_BATCHES_SCORED_AT_ONCE = 8
MOST_RANGED_WHEN_FROZEN = 64
"""The most samples on which a device runs frozen layers again, for the ranges of the activations within them."""


def mean_loss(context: TaskContext) -> float:
    """Return the training graph's mean loss, with dropout switched off."""
    task = context.task
    tier = context.tier
    rng = np.random.default_rng(context.task.seed)
    session = context.session(tier, "train")
    losses = []
    for rows in epoch(len(context.rows), task.batch, rng, task.samples):
        if not len(rows) or not context.meter.may_continue():
            break
        masks = _no_dropout(tier, len(rows), rng)
        inputs = context.inputs(context.rows[rows], rng) | masks | {"weights": context.weights}
        losses.append(session.run(inputs)[0])
        context.meter.count(len(rows) * tier.train_operations)
    loss = float(np.mean(losses)) if losses else np.nan
    if not np.isfinite(loss):
        raise RunError(context.meter.stopped or "the model's loss is not finite")
    return loss


def guess(context: TaskContext) -> bytes:
    """Return the labels of some samples, each with the class that the task's `guess` tier takes it for.

    A narrower tier runs in the device's own graph, with the weights that it lacks set to zero. This pass is
    no part of the plan, so it is made only if time is left over.
    """
    task = context.task
    tier = context.tier
    if not task.guess:
        return b""
    weights = context.weights
    if task.guess != tier.name and task.slice == "prefix":
        narrow = slices.placement(context.model, context.model.tier(task.guess), tier)
        weights = np.zeros_like(weights)
        narrow.put(weights, narrow.take(context.weights))
    rng = np.random.default_rng([task.seed, 4])
    pairs = b""
    for batch in epoch(len(context.rows), task.batch, rng, MOST_GUESSES):
        if not (len(batch) and context.meter.has_time_to_spare() and context.meter.may_continue()):
            break
        rows = context.rows[batch]
        masks = _no_dropout(tier, len(rows), rng)
        inputs = context.inputs(rows, rng) | masks | {"weights": weights}
        logits = context.session(tier, "train").run(inputs)[-1]  # A gradient that was kept would lie beside the next.
        pairs += pack_guesses(context.data.y[rows], logits.argmax(axis=1))
        context.meter.count(len(rows) * tier.train_operations)
    return pairs[: 2 * MOST_GUESSES]


def measure_norms(context: TaskContext) -> dict[str, NormStatistics]:
    """Return the batch-norm statistics of each tier that the task names.

    They are pooled over shuffled batches, each of which is normalised by itself as in training.
    """
    found = {}
    own = context.tier
    for tier in map(context.model.tier, context.task.measured_tiers):
        weights = slices.placement(context.model, tier, own).take(context.weights)
        session = context.session(tier, "norm")
        pooled = None
        for rows in rows_to_measure(context, tier):
            moments = session.run({"weights": weights, "x": context.samples(rows)})[0]
            pooled = NormStatistics(len(rows), moments).pooled(pooled)
        if pooled:
            found[tier.name] = pooled
    return found


def score(context: TaskContext, norm: Floats | None) -> Tally:
    """Score the model on the held-out samples, with these batch-norm statistics."""
    tier = context.tier
    meter = context.meter
    session = context.session(tier, tier.scoring_graph)
    model = _model_inputs(context, norm)

    def predict(x: Rows) -> Array:
        if not meter.may_continue():
            raise RunError(f"{meter.stopped} while scoring")
        output = session.run(model | {"x": x})[0]
        meter.count(len(x) * tier.infer_operations)
        return output

    found = tally(context.schema, predict, context.data.view(context.held_out), _scoring_batch(context))
    if not np.isfinite(found.error):
        raise RunError("the model's outputs are not finite")
    return found


def _scoring_batch(context: TaskContext) -> int:
    """Return the batch to score in. Each run copies the weights, so larger batches are quicker where those dominate.

    The task is planned with the memory to train, and so has room for activations where two copies of the weights lay.
    """
    tier = context.tier
    batch = context.task.batch
    if tier.front_end:
        return batch
    room = beyond_allowance(8 * tier.parameters)
    return batch * min(MOST_BATCHES_SCORED_AT_ONCE, 1 + room // max(1, batch * tier.activation_bytes))


def measure_ranges(context: TaskContext, norm: Floats | None) -> Floats | None:
    """Return the range of each activation, for int8 quantization, or None if no batch was run."""
    model = _model_inputs(context, norm)
    ranges = None
    tier = context.tier
    batch = context.task.batch
    batches = None
    if tier.front_end and tier.front_end.has_weights:  # Its frozen layers must run again, in the memory for one sample.
        batch = 1
        batches = MOST_RANGED_WHEN_FROZEN
    for rows in islice(rows_to_measure(context, tier, batch), batches):
        batch_ranges = context.session(tier, "evaluate").run(model | {"x": context.samples(rows)})[1]
        ranges = pool_ranges(batch_ranges, ranges)
    return ranges


def _model_inputs(context: TaskContext, norm: Floats | None) -> dict[str, Floats]:
    """Return what an evaluation graph takes beside the samples."""
    if norm is None:
        return {"weights": context.weights}
    return {"weights": context.weights, "norm": norm}


def _no_dropout(tier: Tier, samples: int, rng: np.random.Generator) -> dict[str, Array]:
    """Return dropout masks that drop nothing."""
    return {name: np.ones_like(mask) for name, mask in dropout_masks(tier, samples, rng).items()}


def rows_to_measure(context: TaskContext, tier: Tier, batch: int | None = None) -> Iterator[Indices]:
    """Yield batches of rows up to the task's `samples`, while time and charge last, and meter each as inference."""
    task = context.task
    among = _cheap_rows(context, tier)
    for rows in epoch(len(among), batch or task.batch, np.random.default_rng([task.seed, 2]), task.samples):
        if not len(rows) or not context.meter.may_continue():
            return
        yield among[rows]
        context.meter.count(len(rows) * tier.infer_operations)


def _cheap_rows(context: TaskContext, tier: Tier) -> Indices:
    """Return the rows that a pass may draw from.

    Beside local steps, those are the rows whose features the device has, or must make for its steps anyway. A tier
    that it does not train adds only one batch of new rows in each task, since no time is planned for more.
    """
    if not (context.front_ends and tier.front_end and tier.front_end.is_kept and context.task.kind == "train"):
        return context.rows
    is_trained = front_end_name(tier) in {front_end_name(own) for own in context.tiers if own.front_end}
    batches = list(islice(context.batches(), None if is_trained else 1))
    is_new = np.isin(context.rows, np.concatenate(batches))
    return context.rows[is_new | context.front_ends.are_kept(tier, context.rows)]
