"""HeteRo-Select (Masud, Jahin and Hasan, 2025): one score from loss, diversity, fairness and staleness."""

from dataclasses import replace

import numpy as np

from tierfed.util.arrays import Array
from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.selection.context import SelectionContext

_FLAT = 1e-8


def scored(context: SelectionContext) -> list[Candidate]:
    """The candidates, each with a score from 0 to 1."""
    rules = context.job.score
    known = [one.known for one in context.candidates]
    chosen = np.array([device.chosen for device in known], float)
    waited = 0.5 * np.log(2 + context.rounds - np.array([device.last_chosen for device in known], float))
    diversity = np.array([context.sketches.diversity(one.device, one.plan.tier.name) for one in context.candidates])
    total = (
        rules.loss * _by_tier(context, [device.loss for device in known], rules.loss_cap)
        + rules.diversity * diversity
        + rules.fairness * np.clip(1 - chosen / (chosen.mean() or 1), -1, 1)
        + rules.staleness * _spread(waited)
        + rules.speed
        * _by_tier(context, [one.plan.work / one.seconds if one.believed.speed else None for one in context.candidates])
    )
    return [replace(one, score=float(score)) for one, score in zip(context.candidates, _spread(total), strict=True)]


def odds(context: SelectionContext) -> list[float]:
    rules = context.job.score
    temperature = rules.temperature * (1 - rules.cooling * min(1, (context.rounds + 1) / context.job.rounds))
    return [float(np.exp((one.score - 1) / temperature)) for one in context.candidates]


def _by_tier(context: SelectionContext, figures: list[float | None], medians: float = 0) -> Array:
    """Losses and times differ by width, so each counts within its tier, up to so many times the median there.

    An unknown one counts as the highest.
    """
    values = np.array(figures, float)
    tiers = np.array([one.plan.tier.name for one in context.candidates])
    found = np.ones(len(values))
    for tier in np.unique(tiers):
        if (rows := (tiers == tier) & ~np.isnan(values)).any():
            cap = medians * np.median(values[rows])
            found[rows] = _spread(np.minimum(values[rows], cap if cap > 0 else np.inf))
    return found


def _spread(values: Array) -> Array:
    """Over 0 to 1, or all ones if they are the same."""
    width = np.ptp(values)
    return np.ones(len(values)) if width <= _FLAT else (values - values.min()) / (width + _FLAT)
