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
EXPLORATION_DECAY = 0.95
LEAST_EXPLORATION = 0.2
CUT = 0.7
PACER_ROUNDS = 20


def oort(context: SelectionContext) -> list[Candidate]:
    preferred = float(np.percentile([one.seconds for one in context.candidates], pacer(context.history)))
    tried = [one for one in context.candidates if one.known.trained]
    untried = [one for one in context.candidates if not one.known.trained]
    untried = context.at_odds(untried, [one.report.samples * _penalty(one, preferred) for one in untried])
    share = max(LEAST_EXPLORATION, EXPLORATION * EXPLORATION_DECAY**context.rounds)
    exploring = min(len(untried), round(share * context.cohort_size))
    found = scores(tried, context.rounds + 1, preferred)
    ranked = sorted(zip(found, tried, strict=True), key=lambda pair: -pair[0])
    cut = CUT * ranked[min(context.cohort_size - exploring, len(ranked) - 1)][0] if ranked else 0.0
    best = [pair for pair in ranked if pair[0] >= cut]
    exploited = context.at_odds([one for _, one in best], [score for score, _ in best])
    return untried[:exploring] + exploited + untried[exploring:] + [one for _, one in ranked[len(best) :]]


def scores(tried: Sequence[Candidate], round: int, preferred: float) -> list[float]:
    if not tried:
        return []
    utility = np.array([one.report.samples * (one.known.loss or 0.0) for one in tried])
    scaled = (np.minimum(utility, np.percentile(utility, 98)) - utility.min()) / max(np.ptp(utility), 1e-4)
    return [
        (float(own) + sqrt(0.1 * log(round) / one.known.trained)) * _penalty(one, preferred)
        for own, one in zip(scaled, tried, strict=True)
    ]


def pacer(history: Sequence[RoundStatus]) -> int:
    """The percentile of durations beyond which a device is slow. It rises whenever the fleet's utility stalls."""
    ends = range(PACER_ROUNDS, len(history) + 1, PACER_ROUNDS)
    sums = [sum(one.utility for one in history[end - PACER_ROUNDS : end]) for end in ends]
    return min(100, 10 + 5 * sum(abs(new - old) <= 0.1 * old for old, new in pairwise(sums)))


def _penalty(candidate: Candidate, preferred: float) -> float:
    return (preferred / candidate.seconds) ** 2 if candidate.seconds > preferred > 0 else 1.0
