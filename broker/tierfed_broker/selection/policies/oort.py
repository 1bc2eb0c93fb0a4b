"""Oort (Lai et al., OSDI 2021): devices with much loss to give, unless they are slow, and a share of untried ones.

A device's utility is its samples times its mean training loss. The paper takes the root mean square of the samples'
losses, which a training graph does not give.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import log, sqrt

import numpy as np

from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.status import RoundStatus

EXPLORATION = 0.9
"""The share of the first cohort that is kept for untried devices."""
EXPLORATION_DECAY = 0.95
"""The factor by which that share falls in each round."""
LEAST_EXPLORATION = 0.2
"""The share below which exploration never falls."""
CUT = 0.7
"""A tried device enters the draw if it scores at least this share of the best score that would miss the cohort."""
PACER_ROUNDS = 20
"""The pacer compares the fleet's utility over windows of this many rounds."""


def oort(context: SelectionContext) -> list[Candidate]:
    """Rank a share of untried devices first, then a draw among the best-scoring tried ones, and then the rest."""
    durations = [candidate.seconds for candidate in context.candidates]
    preferred_seconds = float(np.percentile(durations, pacer(context.history)))
    tried = [candidate for candidate in context.candidates if candidate.known.trained]
    untried = [candidate for candidate in context.candidates if not candidate.known.trained]

    untried_odds = [candidate.report.samples * _penalty(candidate, preferred_seconds) for candidate in untried]
    untried = context.at_odds(untried, untried_odds)
    exploration = max(LEAST_EXPLORATION, EXPLORATION * EXPLORATION_DECAY**context.rounds)
    exploring = min(len(untried), round(exploration * context.cohort_size))

    exploited, below_cutoff = _exploit(tried, context.cohort_size - exploring, preferred_seconds, context)
    return untried[:exploring] + exploited + untried[exploring:] + below_cutoff


def scores(tried: Sequence[Candidate], round: int, preferred: float) -> list[float]:
    """Score each tried device by its utility plus an uncertainty bonus, with a penalty beyond `preferred` seconds.

    Utilities are clipped at their 98th percentile, and scaled to the range 0 to 1.
    """
    if not tried:
        return []
    utilities = np.array([_utility(candidate) for candidate in tried])
    clipped = np.minimum(utilities, np.percentile(utilities, 98))
    scaled = (clipped - utilities.min()) / max(np.ptp(utilities), 1e-4)
    tried_scores = []
    for utility, candidate in zip(scaled, tried, strict=True):
        uncertainty = sqrt(0.1 * log(round) / candidate.known.trained)
        tried_scores.append((float(utility) + uncertainty) * _penalty(candidate, preferred))
    return tried_scores


def pacer(history: Sequence[RoundStatus]) -> int:
    """Return the percentile of durations beyond which a device is slow. It rises when the fleet's utility stalls."""
    window_ends = range(PACER_ROUNDS, len(history) + 1, PACER_ROUNDS)
    windows = [history[end - PACER_ROUNDS : end] for end in window_ends]
    utilities = [sum(past_round.utility for past_round in window) for window in windows]
    percentile = 10
    for earlier, later in pairwise(utilities):
        if abs(later - earlier) <= 0.1 * earlier:
            percentile += 5
    return min(100, percentile)


def _exploit(
    tried: Sequence[Candidate], wanted: int, preferred_seconds: float, context: SelectionContext
) -> tuple[list[Candidate], list[Candidate]]:
    """Return the tried devices that reach the cutoff, drawn at the odds of their scores, and the others, best first."""
    tried_scores = scores(tried, context.rounds + 1, preferred_seconds)
    ranked = sorted(zip(tried_scores, tried, strict=True), key=lambda pair: -pair[0])
    cutoff = 0.0
    if ranked:
        marginal_score, _ = ranked[min(wanted, len(ranked) - 1)]
        cutoff = CUT * marginal_score
    admitted = [candidate for score, candidate in ranked if score >= cutoff]
    odds = [score for score, _ in ranked if score >= cutoff]
    below_cutoff = [candidate for _, candidate in ranked[len(admitted) :]]
    return context.at_odds(admitted, odds), below_cutoff


def _utility(candidate: Candidate) -> float:
    loss = candidate.known.loss
    return 0.0 if loss is None else candidate.report.samples * loss


def _penalty(candidate: Candidate, preferred_seconds: float) -> float:
    """Return the factor that lowers a slow device's score or odds. It is 1 for a device that is fast enough."""
    if candidate.seconds > preferred_seconds > 0:
        return (preferred_seconds / candidate.seconds) ** 2
    return 1.0
