"""Passes over a device's samples that change no weights: the loss, norm statistics, a score, and activation ranges."""

from collections.abc import Iterator

import numpy as np

from tierfed.card import FRONT, Tier
from tierfed.errors import RunError
from tierfed.scoring import Tally, tally
from tierfed.screening.guesses import MOST_GUESSES, pack_guesses
from tierfed.submodels import slices
from tierfed.training.batches import epoch
from tierfed.training.feeds import dropout_masks
from tierfed.training.norm_statistics import NormStatistics, pool_ranges
from tierfed.util.arrays import Array, Floats, Indices
from tierfed_agent.tasks.context import Lesson


def poll(lesson: Lesson) -> float:
    """The training graph's mean loss, with dropout switched off."""
    task, tier, rng = lesson.task, lesson.tier, np.random.default_rng(lesson.task.seed)
    session, losses = lesson.session(tier, "train"), []
    for rows in epoch(len(lesson.rows), task.batch, rng, task.samples):
        if not len(rows) or not lesson.meter.may_continue():
            break
        kept = {name: np.ones_like(mask) for name, mask in dropout_masks(tier, len(rows), rng).items()}
        losses.append(session.run(lesson.inputs(lesson.rows[rows], rng) | kept | {"weights": lesson.weights})[0])
        lesson.meter.count(len(rows) * tier.train_operations)
    if not losses or not np.isfinite(loss := float(np.mean(losses))):
        raise RunError(lesson.meter.stopped or "the model's loss is not finite")
    return loss


def guess(lesson: Lesson) -> bytes:
    """Return the labels of some samples, each with the class that the task's `guess` tier takes it for.

    A narrower tier runs in the device's own graph, with the weights that it lacks set to zero. This pass is
    no part of the plan, so it is made only if time is left over.
    """
    task = lesson.task
    tier = lesson.tier
    if not task.guess or task.model == FRONT:
        return b""
    weights = lesson.weights
    if task.guess != tier.name and task.slice == "prefix":
        narrow = slices.within(lesson.model, lesson.model.tier(task.guess), tier)
        weights = np.zeros_like(weights)
        weights[narrow] = lesson.weights[narrow]
    rng = np.random.default_rng([task.seed, 4])
    pairs = b""
    for batch in epoch(len(lesson.rows), task.batch, rng, MOST_GUESSES):
        if not (len(batch) and lesson.meter.has_time_to_spare() and lesson.meter.may_continue()):
            break
        rows = lesson.rows[batch]
        kept = {name: np.ones_like(mask) for name, mask in dropout_masks(tier, len(rows), rng).items()}
        logits = lesson.session(tier, "train").run(lesson.inputs(rows, rng) | kept | {"weights": weights})[2]
        pairs += pack_guesses(lesson.data.y[rows], logits.argmax(axis=1))
        lesson.meter.count(len(rows) * tier.train_operations)
    return pairs[: 2 * MOST_GUESSES]


def measure_norms(lesson: Lesson) -> dict[str, NormStatistics]:
    """Pool the statistics of shuffled batches, each normalised by itself as in training."""
    found, own = {}, lesson.tier
    for tier in map(lesson.model.tier, lesson.task.measured_tiers):
        weights = lesson.weights if tier == own else lesson.weights[slices.within(lesson.model, tier, own)]
        session, pooled = lesson.session(tier, "norm"), None
        for x in _batches(lesson, tier):
            pooled = NormStatistics(len(x), session.run({"weights": weights, "x": x})[0]).pooled(pooled)
        if pooled:
            found[tier.name] = pooled
    return found


def score(lesson: Lesson, norm: Floats | None, held_out: Indices) -> Tally:
    tier, meter = lesson.tier, lesson.meter
    session = lesson.session(tier, "evaluate")
    model = {"weights": lesson.weights} | ({} if norm is None else {"norm": norm})

    def predict(x: Floats) -> Array:
        if not meter.may_continue():
            raise RunError(f"{meter.stopped} while scoring")
        output = session.run(model | {"x": x})[0]
        meter.count(len(x) * tier.infer_operations)
        return output

    found = tally(lesson.schema, predict, lesson.data.take(held_out), lesson.task.batch)
    if not np.isfinite(found.error):
        raise RunError("the model's outputs are not finite")
    return found


def measure_ranges(lesson: Lesson, norm: Floats | None) -> Floats | None:
    model = {"weights": lesson.weights} | ({} if norm is None else {"norm": norm})
    ranges = None
    for x in _batches(lesson, lesson.tier):
        ranges = pool_ranges(lesson.session(lesson.tier, "evaluate").run(model | {"x": x})[1], ranges)
    return ranges


def _batches(lesson: Lesson, tier: Tier) -> Iterator[Floats]:
    return (lesson.data.x[rows] for rows in rows_to_measure(lesson, tier))


def rows_to_measure(lesson: Lesson, tier: Tier) -> Iterator[Indices]:
    """Up to the task's `samples`, while time and charge last."""
    task = lesson.task
    for rows in epoch(len(lesson.rows), task.batch, np.random.default_rng([task.seed, 2]), task.samples):
        if not len(rows) or not lesson.meter.may_continue():
            return
        yield lesson.rows[rows]
        lesson.meter.count(len(rows) * tier.infer_operations)
