"""HeteRo-Select's curvature-aware ranking, with no second derivatives: two gradients give the Hessian's product."""

import numpy as np

from tierfed.submodels import slices
from tierfed.training.batches import epoch
from tierfed.training.feeds import dropout_masks
from tierfed.util.arrays import Floats, Indices
from tierfed_agent.tasks.context import TaskContext

STEP = 1e-4
"""The finite-difference step: small enough to cross few of ReLU's kinks, and well above float32's rounding."""
LEAST_CURVATURE = 1e-6


def rank_factors(context: TaskContext, weights: Floats) -> Floats | None:
    """Return a factor for each entry's magnitude, so that the task's `curved` layers rank by `v**2 / curvature`.

    Return None if the task names no such layers, or must stop.
    """
    task = context.task
    if not task.curved or not context.meter.may_continue():
        return None
    rng = np.random.default_rng([task.seed, 5])
    rows = context.rows[next(epoch(len(context.rows), task.batch, rng))]
    probe = rng.integers(2, size=len(weights), dtype=np.int8).astype(np.float32) * 2 - 1
    curvature = np.abs(hessian_diagonal(context, weights, rows, probe, rng))
    layers = slices.layer_of_each(context.model, context.tier)
    curved = np.isin(layers, task.curved_layers) & np.isfinite(curvature)
    return np.where(curved, np.maximum(curvature, LEAST_CURVATURE) ** -0.5, np.float32(1))


def hessian_diagonal(
    context: TaskContext, weights: Floats, rows: Indices, probe: Floats, rng: np.random.Generator
) -> Floats:
    """Return Hutchinson's estimate of the Hessian's diagonal from one probe of signs, with the proximal term."""
    tier = context.tier
    session = context.session(tier, "train")
    inputs = context.inputs(rows, rng) | dropout_masks(tier, len(rows), rng)
    ahead = session.run(inputs | {"weights": weights + STEP * probe})[1]
    behind = session.run(inputs | {"weights": weights - STEP * probe})[1]
    context.meter.count(2 * len(rows) * tier.train_operations)
    diagonal: Floats = probe * (ahead - behind) / (2 * STEP) + context.task.proximal
    return diagonal
