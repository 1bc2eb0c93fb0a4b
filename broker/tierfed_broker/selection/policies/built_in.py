"""The built-in selection policies. Each ranks the eligible devices, and the cohort is taken from the top."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from math import ceil
from statistics import median

from tierfed.privacy.gaussian import uniform
from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.selection.policies import hetero_select
from tierfed_broker.selection.policies.fedcg import fedcg
from tierfed_broker.selection.policies.oort import oort

UNKNOWN_ODDS = 0.5
"""The odds of a device that reports no charge, where a full battery has 1."""
FAIR_WAITS = 4
"""Without `round.max_wait`, a device is overdue after this many times the wait that taking turns would give."""


def random(context: SelectionContext) -> list[Candidate]:
    """Rank the devices uniformly at random, as HeteroFL does."""
    return [context.candidates[index] for index in context.rng.permutation(len(context.candidates))]


def stratified(context: SelectionContext) -> list[Candidate]:
    """Rank one random device of every tier first, and the rest in proportion to the tiers' sizes."""
    sizes = Counter(candidate.plan.tier.name for candidate in context.candidates)

    def share_of_tier(tier: str, place: int) -> float:
        if place == 0:
            return 0.0
        return (place + 0.5) / sizes[tier]

    return _by_place_in_tier(random(context), share_of_tier)


def battery(context: SelectionContext, merits: Sequence[float] = ()) -> list[Candidate]:
    """Draw devices at odds that favour free energy, spare charge and cheap tasks, and put each tier's first on top.

    A device that has waited too long goes first in its tier, and then ahead of the rest. If `merits` are given, each
    multiplies the odds of its candidate.
    """
    joules_by_tier = defaultdict(list)
    for candidate in context.candidates:
        joules_by_tier[candidate.plan.tier.name].append(candidate.joules)
    median_joules = {tier: median(joules) for tier, joules in joules_by_tier.items()}
    odds = [
        _energy_odds(candidate, median_joules[candidate.plan.tier.name], context) for candidate in context.candidates
    ]
    if merits:
        odds = [energy_odds * merit for energy_odds, merit in zip(odds, merits, strict=True)]
    drawn = _overdue_first(context.at_odds(context.candidates, odds), context)
    return _by_place_in_tier(drawn, lambda tier, place: 0 if place == 0 else 1)


def poisson(context: SelectionContext) -> list[Candidate]:
    """Choose each device by a secret coin of its own, so the cohort's size varies."""
    assert context.rate
    coins = uniform(len(context.candidates))
    return [candidate for candidate, coin in zip(context.candidates, coins, strict=True) if coin < context.rate]


def by_score(context: SelectionContext) -> list[Candidate]:
    """Draw devices at the odds of their HeteRo-Select scores, under the rules of `battery` if `score.energy` is set."""
    odds = hetero_select.odds(context)
    if context.job.score.energy:
        return battery(context, odds)
    return context.at_odds(context.candidates, odds)


def _energy_odds(candidate: Candidate, median_joules: float, context: SelectionContext) -> float:
    """Return a device's odds: `energy.favour` for the share of its task that is free, and its battery's for the rest.

    The battery's odds are its spare charge, times 0.5 to 2 for how cheap the task is against the tier's median.
    """
    power = candidate.power
    charge = candidate.report.battery
    spare_charge = UNKNOWN_ODDS if charge is None else (charge - power.floor) / (1 - context.job.round.reserve)
    cheapness = 1.0
    if candidate.joules and median_joules:
        cheapness = min(max(median_joules / candidate.joules, 0.5), 2)
    return power.free * context.job.energy.favour + (1 - power.free) * spare_charge * cheapness


def _overdue_first(drawn: list[Candidate], context: SelectionContext) -> list[Candidate]:
    """Move the devices that have waited too long to the front, longest wait first."""
    max_wait = context.job.round.max_wait
    if not max_wait:
        max_wait = FAIR_WAITS * ceil(len(drawn) / context.cohort_size)
    overdue = [candidate for candidate in drawn if candidate.known.waited >= max_wait]
    others = [candidate for candidate in drawn if candidate.known.waited < max_wait]
    return sorted(overdue, key=lambda candidate: -candidate.known.waited) + others


def _by_place_in_tier(drawn: list[Candidate], key: Callable[[str, int], float]) -> list[Candidate]:
    """Sort by `key(tier, place)`, where `place` counts from 0 within a tier. Ties keep the order of the draw."""
    places: Counter[str] = Counter()
    keys = {}
    for candidate in drawn:
        tier = candidate.plan.tier.name
        keys[candidate.device] = key(tier, places[tier])
        places[tier] += 1
    return sorted(drawn, key=lambda candidate: keys[candidate.device])


SELECTIONS: dict[str, Callable[[SelectionContext], list[Candidate]]] = {
    "battery": battery,
    "random": random,
    "stratified": stratified,
    "oort": oort,
    "hetero-select": by_score,
    "fedcg": fedcg,
    "poisson": poisson,
}
"""The function for each name that `round.selection` may have."""
