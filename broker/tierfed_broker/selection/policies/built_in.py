"""Drawing a cohort from the eligible devices. Each rule ranks them, and the first so many are chosen."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from math import ceil
from operator import mul
from statistics import median

from tierfed.privacy.gaussian import uniform
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.selection.eligibility import Candidate
from tierfed_broker.selection.policies import hetero_select
from tierfed_broker.selection.policies.fedcg import fedcg
from tierfed_broker.selection.policies.oort import oort

UNKNOWN_ODDS = 0.5
"""Against a full battery's 1."""
FAIR_WAITS = 4


def random(draw: SelectionContext) -> list[Candidate]:
    """HeteroFL's uniform draw."""
    return [draw.candidates[index] for index in draw.rng.permutation(len(draw.candidates))]


def stratified(draw: SelectionContext) -> list[Candidate]:
    """A place for every tier, and the rest in proportion to the tiers' sizes."""
    sizes = Counter(candidate.plan.tier.name for candidate in draw.candidates)
    return _by_place_in_tier(random(draw), lambda tier, place: place and (place + 0.5) / sizes[tier])


def battery(draw: SelectionContext, merits: Sequence[float] = ()) -> list[Candidate]:
    """A place for every tier, drawn like the rest at odds that favour free energy, spare charge and cheap tasks.

    Whoever has waited too long goes first in its tier, and then ahead of the rest.
    """
    prices = defaultdict(list)
    for one in draw.candidates:
        prices[one.plan.tier.name].append(one.joules)
    usual = {tier: median(joules) for tier, joules in prices.items()}
    odds = [_odds(one, usual[one.plan.tier.name], draw) for one in draw.candidates]
    drawn = draw.at_odds(draw.candidates, list(map(mul, odds, merits)) or odds)
    limit = draw.job.round.max_wait or FAIR_WAITS * ceil(len(drawn) / draw.places)
    drawn.sort(key=lambda one: -one.known.waited if one.known.waited >= limit else 0)
    return _by_place_in_tier(drawn, lambda tier, place: place > 0)


def poisson(draw: SelectionContext) -> list[Candidate]:
    """Each device by a secret coin of its own, so the cohort's size varies."""
    assert draw.rate
    return [one for one, coin in zip(draw.candidates, uniform(len(draw.candidates)), strict=True) if coin < draw.rate]


def by_score(draw: SelectionContext) -> list[Candidate]:
    odds = hetero_select.odds(draw)
    return battery(draw, odds) if draw.job.score.energy else draw.at_odds(draw.candidates, odds)


def _odds(candidate: Candidate, usual_joules: float, draw: SelectionContext) -> float:
    power = candidate.power
    charge = candidate.report.battery
    spare = UNKNOWN_ODDS if charge is None else (charge - power.floor) / (1 - draw.job.round.reserve)
    thrift = min(max(usual_joules / candidate.joules, 0.5), 2) if candidate.joules and usual_joules else 1.0
    return power.free * draw.job.energy.favour + (1 - power.free) * spare * thrift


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
