"""HeteRo-Select's curvature-aware ranking, with no second derivatives: two gradients give the Hessian's product."""

import numpy as np

from tierfed.submodels import slices
from tierfed.training.batches import epoch
from tierfed.training.feeds import dropout_masks
from tierfed.util.arrays import Floats, Indices
from tierfed_agent.tasks.context import TaskContext

NUDGE = 1e-4
"""Small enough to cross few of ReLU's kinks, and large enough to stand out from float32's rounding."""
LEAST_CURVATURE = 1e-6


def rank_factors(context: TaskContext, weights: Floats) -> Floats | None:
    """What multiplies each entry's magnitude, so that those of the task's layers rank by `v**2 / curvature`."""
    task = context.task
    if not task.curved or not context.meter.may_continue():
        return None
    rng = np.random.default_rng([task.seed, 5])
    rows = context.rows[next(epoch(len(context.rows), task.batch, rng))]
    probe = rng.integers(2, size=len(weights), dtype=np.int8).astype(np.float32) * 2 - 1
    curvature = np.abs(hessian_diagonal(context, weights, rows, probe, rng))
    curved = np.isin(slices.layer_of_each(context.model, context.tier), task.curved_layers) & np.isfinite(curvature)
    return np.where(curved, np.maximum(curvature, LEAST_CURVATURE) ** -0.5, np.float32(1))


def hessian_diagonal(
    context: TaskContext, weights: Floats, rows: Indices, probe: Floats, rng: np.random.Generator
) -> Floats:
    """Hutchinson's estimate from one probe of signs, with the proximal term."""
    tier = context.tier
    session = context.session(tier, "train")
    inputs = context.inputs(rows, rng) | dropout_masks(tier, len(rows), rng)
    ahead, behind = (session.run(inputs | {"weights": weights + nudge * probe})[1] for nudge in (NUDGE, -NUDGE))
    context.meter.count(2 * len(rows) * tier.train_operations)
    diagonal: Floats = probe * (ahead - behind) / (2 * NUDGE) + context.task.proximal
    return diagonal
