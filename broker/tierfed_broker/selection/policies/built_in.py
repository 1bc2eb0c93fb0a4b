"""Drawing a cohort from the eligible devices. Each rule ranks them, and the first so many are chosen."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from math import ceil
from operator import mul
from statistics import median

from tierfed.privacy.gaussian import uniform
from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.selection.policies import hetero_select
from tierfed_broker.selection.policies.fedcg import fedcg
from tierfed_broker.selection.policies.oort import oort

UNKNOWN_ODDS = 0.5
"""Against a full battery's 1."""
FAIR_WAITS = 4


def random(context: SelectionContext) -> list[Candidate]:
    """HeteroFL's uniform draw."""
    return [context.candidates[index] for index in context.rng.permutation(len(context.candidates))]


def stratified(context: SelectionContext) -> list[Candidate]:
    """A place for every tier, and the rest in proportion to the tiers' sizes."""
    sizes = Counter(candidate.plan.tier.name for candidate in context.candidates)
    return _by_place_in_tier(random(context), lambda tier, place: place and (place + 0.5) / sizes[tier])


def battery(context: SelectionContext, merits: Sequence[float] = ()) -> list[Candidate]:
    """A place for every tier, drawn like the rest at odds that favour free energy, spare charge and cheap tasks.

    Whoever has waited too long goes first in its tier, and then ahead of the rest.
    """
    prices = defaultdict(list)
    for one in context.candidates:
        prices[one.plan.tier.name].append(one.joules)
    usual = {tier: median(joules) for tier, joules in prices.items()}
    odds = [_odds(one, usual[one.plan.tier.name], context) for one in context.candidates]
    drawn = context.at_odds(context.candidates, list(map(mul, odds, merits)) or odds)
    limit = context.job.round.max_wait or FAIR_WAITS * ceil(len(drawn) / context.cohort_size)
    drawn.sort(key=lambda one: -one.known.waited if one.known.waited >= limit else 0)
    return _by_place_in_tier(drawn, lambda tier, place: place > 0)


def poisson(context: SelectionContext) -> list[Candidate]:
    """Each device by a secret coin of its own, so the cohort's size varies."""
    assert context.rate
    return [
        one
        for one, coin in zip(context.candidates, uniform(len(context.candidates)), strict=True)
        if coin < context.rate
    ]


def by_score(context: SelectionContext) -> list[Candidate]:
    odds = hetero_select.odds(context)
    return battery(context, odds) if context.job.score.energy else context.at_odds(context.candidates, odds)


def _odds(candidate: Candidate, usual_joules: float, context: SelectionContext) -> float:
    power = candidate.power
    charge = candidate.report.battery
    spare = UNKNOWN_ODDS if charge is None else (charge - power.floor) / (1 - context.job.round.reserve)
    thrift = min(max(usual_joules / candidate.joules, 0.5), 2) if candidate.joules and usual_joules else 1.0
    return power.free * context.job.energy.favour + (1 - power.free) * spare * thrift


def _by_place_in_tier(drawn: list[Candidate], key: Callable[[str, int], float]) -> list[Candidate]:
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
