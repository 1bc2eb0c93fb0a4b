"""Drawing a stage's cohort from the candidates, and settling each member's tier, density and steps."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from tierfed.card import Model
from tierfed.job import Job
from tierfed.privacy.bands import FEWEST_SURVIVORS
from tierfed.workload import affordable, stretched, time_allowed
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.selection.densities import allot
from tierfed_broker.selection.eligibility import Candidate
from tierfed_broker.selection.policies import hetero_select
from tierfed_broker.selection.policies.built_in import SELECTIONS, stratified
from tierfed_broker.stages.plan import Stage

MEASURING_COHORT = 32
"""Devices asked for norm statistics or a score, unless a round's cohort is larger."""


def draw_cohort(stage: Stage, draw: SelectionContext, model: Model) -> list[Candidate]:
    if stage.kind in ("poll", "keep"):
        return list(draw.candidates)
    if stage.kind != "train":
        return stratified(draw)[: max(MEASURING_COHORT, draw.places)]
    if draw.job.scored:
        draw = replace(draw, candidates=hetero_select.scored(draw))
    rules = draw.job.round  # A user's own policy has put the candidates in order already.
    cohort = list(draw.candidates) if rules.has_own_policy else SELECTIONS[rules.selection](draw)
    if draw.job.privacy.secure_aggregation:
        cohort = _with_a_widest_band(cohort)
    cohort = cohort if draw.rate else cohort[: draw.places]
    if stage.shared and draw.job.slicing.assignment == "per-round":
        cohort = [
            one if one.report.relays or one.plan.tier.cut else _at_a_drawn_tier(one, draw, model) for one in cohort
        ]
    return _keeping_up(allot(cohort, draw), draw.job)


def _with_a_widest_band(ranked: list[Candidate]) -> list[Candidate]:
    """Weights that fewer than three devices hold cannot be summed in secret, and would never learn."""
    width = sorted((one.plan.tier.width for one in ranked), reverse=True)[FEWEST_SURVIVORS - 1]
    first = [one.device for one in ranked if one.plan.tier.width >= width][:FEWEST_SURVIVORS]
    return sorted(ranked, key=lambda one: one.device not in first)


def _at_a_drawn_tier(member: Candidate, draw: SelectionContext, model: Model) -> Candidate:
    tier = model.tiers[draw.rng.integers(model.tiers.index(member.plan.tier), len(model.tiers))]
    nested = tuple(one for one in member.plan.nested if one.width < tier.width)
    return member.replanned(replace(member.plan, tier=tier, nested=nested), draw.job)


def _keeping_up(cohort: Sequence[Candidate], job: Job) -> list[Candidate]:
    """Nobody is cut below `train.min_work`, so a round may still have to wait."""
    seconds = sorted(one.seconds for one in cohort if one.believed.speed)
    if job.round.keep_up == 1 or not seconds:
        return list(cohort)
    pace = seconds[ceil(round(job.round.keep_up * len(seconds), 6)) - 1]
    kept = []
    for one in cohort:
        timely = affordable(one.load, [time_allowed(one.believed, job)._replace(amount=pace)])
        plan = stretched(one.plan, one.load, min(1.0, max(timely, job.train.min_work / one.plan.work)))
        kept.append(one.replanned(plan, job))
    return kept
