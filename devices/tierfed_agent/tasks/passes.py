"""What the `sum` and `gradient` tasks share: each tier's graph inputs, and the samples that they go over."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tierfed.card import Model, Tier
from tierfed.compression import codec
from tierfed.heads.layout import HeadLayout
from tierfed.heads.sampling import rows_by_class
from tierfed.protocol.messages import Task
from tierfed.submodels import slices
from tierfed.submodels.placement import Placement
from tierfed.util.arrays import Floats, Indices
from tierfed.util.onnx_session import Graph
from tierfed_agent.tasks.context import TaskContext


@dataclass(frozen=True)
class TierPass:
    """One of the tiers that a task runs."""

    tier: Tier
    session: Graph
    inputs: dict[str, Floats]
    """Its weights, with any solved head in place, and the fleet's batch-norm statistics."""
    placement: Placement
    """Where its weights lie among those of the task's own tier."""


def norm_lengths(task: Task, model: Model) -> list[int]:
    """Return the number of values that each of the task's tiers has in its `norm` blob."""
    return [2 * model.tier(name).norm_channels for name in task.tiers]


def head_lengths(task: Task, model: Model) -> list[int]:
    """Return the number of values that each of the task's tiers has in its `head` blob."""
    return [HeadLayout.of(model, model.tier(name)).size for name in task.tiers]


def norms_sent(task: Task, model: Model, blobs: Mapping[str, bytes]) -> dict[str, Floats]:
    """Return the batch-norm statistics that the task names, by tier."""
    if not task.norm:
        return {}
    norms = _split(blobs[task.norm], norm_lengths(task, model))
    return {name: norm.reshape(2, -1) for name, norm in zip(task.tiers, norms, strict=True)}


def heads_sent(task: Task, model: Model, blobs: Mapping[str, bytes]) -> dict[str, Floats]:
    """Return the solved heads that the task names, by tier."""
    if not task.head:
        return {}
    return dict(zip(task.tiers, _split(blobs[task.head], head_lengths(task, model)), strict=True))


def tier_passes(context: TaskContext, graph: str) -> Iterator[TierPass]:
    """Yield the task's own tier, and then each nested one, with their graphs of this name."""
    task = context.task
    model = context.model
    norms = norms_sent(task, model, context.blobs)
    heads = heads_sent(task, model, context.blobs)
    for tier in context.tiers:
        placement = slices.placement(model, tier, context.tier)
        inputs = {"weights": placement.take(context.weights)}
        if heads:
            inputs["weights"] = HeadLayout.of(model, tier).with_head(inputs["weights"], heads[tier.name])
        if norms:
            inputs["norm"] = norms[tier.name]
        yield TierPass(tier, context.session(tier, graph), inputs, placement)


def drawn_by_class(context: TaskContext) -> Indices:
    """Return the task's rows. Two tasks of one round have the same seed, and so the same rows."""
    task = context.task
    return context.rows[rows_by_class(context.data.y[context.rows], task.samples, task.seed)]


def metered_batches(context: TaskContext, rows: Indices, operations: int) -> Iterator[Indices]:
    """Yield these rows in batches while time and charge last. Each sample takes so many operations."""
    batch = context.task.batch
    for start in range(0, len(rows), batch):
        if not context.meter.may_continue():
            return
        taken = rows[start : start + batch]
        yield taken
        context.meter.count(len(taken) * operations)


def _split(blob: bytes, lengths: list[int]) -> list[Floats]:
    return np.split(codec.decode(blob, sum(lengths)).dense(), np.cumsum(lengths)[:-1])
