"""HeteRo-Select (Masud, Jahin and Hasan, 2025): one score from loss, diversity, fairness and staleness."""

from dataclasses import replace

import numpy as np

from tierfed.util.arrays import Array
from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.selection.context import SelectionContext

_FLAT = 1e-8
"""Values whose range is no wider than this count as equal."""


def scored(context: SelectionContext) -> list[Candidate]:
    """Return the candidates, each with a score from 0 to 1 whose terms are weighted by the job's `[score]` table."""
    rules = context.job.score
    candidates = context.candidates
    loss = _normalize_by_tier(context, [candidate.known.loss for candidate in candidates], rules.loss_cap)
    diversity = np.array(
        [context.sketches.diversity(candidate.device, candidate.plan.tier.name) for candidate in candidates]
    )
    speed = _normalize_by_tier(context, [_speed(candidate) for candidate in candidates])
    total = (
        rules.loss * loss
        + rules.diversity * diversity
        + rules.fairness * _fairness(context)
        + rules.staleness * _staleness(context)
        + rules.speed * speed
    )
    scores = _normalize(total)
    return [replace(candidate, score=float(score)) for candidate, score in zip(candidates, scores, strict=True)]


def odds(context: SelectionContext) -> list[float]:
    """Return the scored candidates' softmax odds, at a temperature that falls as the job goes on."""
    rules = context.job.score
    progress = min(1, (context.rounds + 1) / context.job.rounds)
    temperature = rules.temperature * (1 - rules.cooling * progress)
    return [float(np.exp((candidate.score - 1) / temperature)) for candidate in context.candidates]


def _fairness(context: SelectionContext) -> Array:
    """Rate each device from 1, if it was never chosen, to -1, if it was chosen at least twice as often as the mean."""
    times_chosen = np.array([candidate.known.chosen for candidate in context.candidates], float)
    mean = times_chosen.mean()
    if mean == 0:
        return np.ones(len(times_chosen))
    fairness: Array = np.clip(1 - times_chosen / mean, -1, 1)
    return fairness


def _staleness(context: SelectionContext) -> Array:
    """Rate each device from 0 to 1, by the logarithm of the rounds since it was last chosen."""
    last_chosen = np.array([candidate.known.last_chosen for candidate in context.candidates], float)
    return _normalize(0.5 * np.log(2 + context.rounds - last_chosen))


def _speed(candidate: Candidate) -> float | None:
    """Return the work of a device's task per second, transfers included, or None if its speed is unknown."""
    return candidate.plan.work / candidate.seconds if candidate.believed.speed else None


def _normalize_by_tier(context: SelectionContext, figures: list[float | None], cap_in_medians: float = 0) -> Array:
    """Scale the candidates' figures to the range 0 to 1 within each tier, because losses and times differ by width.

    A figure counts up to `cap_in_medians` times its tier's median; 0 sets no cap. An unknown one counts as the highest.
    """
    values = np.array(figures, float)
    tiers = np.array([candidate.plan.tier.name for candidate in context.candidates])
    normalized = np.ones(len(values))
    for tier in np.unique(tiers):
        known_in_tier = (tiers == tier) & ~np.isnan(values)
        if not known_in_tier.any():
            continue
        tier_values = values[known_in_tier]
        cap = cap_in_medians * np.median(tier_values)
        if cap > 0:
            tier_values = np.minimum(tier_values, cap)
        normalized[known_in_tier] = _normalize(tier_values)
    return normalized


def _normalize(values: Array) -> Array:
    """Scale values to the range 0 to 1, or return all ones if they are the same."""
    span = np.ptp(values)
    if span <= _FLAT:
        return np.ones(len(values))
    normalized: Array = (values - values.min()) / (span + _FLAT)
    return normalized
