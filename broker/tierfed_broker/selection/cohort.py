"""Drawing a cohort from the candidates, and settling each member's tier, density and steps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from tierfed.card import Model
from tierfed.job import Job
from tierfed.workload import affordable, stretched, time_allowed
from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.selection.densities import allot
from tierfed_broker.selection.policies import hetero_select
from tierfed_broker.selection.policies.built_in import SELECTIONS, stratified

MEASURING_COHORT = 32
"""So many devices are asked for batch-norm statistics or a score, unless a round's cohort is larger."""
HOLDERS_OF_A_CLASS = 3


def measuring_cohort(context: SelectionContext) -> list[Candidate]:
    """Draw the devices for a stage that changes no weights."""
    return stratified(context)[: max(MEASURING_COHORT, context.cohort_size)]


def summing_cohort(context: SelectionContext, size: int) -> list[Candidate]:
    """Draw so many devices, or one cohort if that is more, so that every class that is known of has a few holders."""
    holders = Counter[int]()
    first = []
    others = []
    for candidate in stratified(context):
        if any(holders[label] < HOLDERS_OF_A_CLASS for label in candidate.known.classes):
            holders.update(candidate.known.classes)
            first.append(candidate)
        else:
            others.append(candidate)
    return (first + others)[: max(size, context.cohort_size)]


def training_cohort(context: SelectionContext, redraw_tiers_of: Model | None = None) -> list[Candidate]:
    """Draw the devices that train, by the job's policy. Given a model, each member also draws one of its tiers."""
    job = context.job
    if job.scored:
        context = replace(context, candidates=hetero_select.scored(context))
    # A user's own policy has put the candidates in order already.
    ranked = list(context.candidates) if job.round.has_own_policy else SELECTIONS[job.round.selection](context)
    ranked = context.reorder(ranked)
    cohort = ranked if context.rate else ranked[: context.cohort_size]
    if redraw_tiers_of:
        cohort = [_at_a_drawn_tier(member, context, redraw_tiers_of) for member in cohort]
    return _keeping_up(allot(cohort, context), job)


def _at_a_drawn_tier(member: Candidate, context: SelectionContext, model: Model) -> Candidate:
    if member.report.relays or member.plan.tier.cut:
        return member
    tier = model.tiers[context.rng.integers(model.tiers.index(member.plan.tier), len(model.tiers))]
    nested = tuple(narrower for narrower in member.plan.nested if narrower.width < tier.width)
    return member.replanned(replace(member.plan, tier=tier, nested=nested), context.job)


def _keeping_up(cohort: Sequence[Candidate], job: Job) -> list[Candidate]:
    """Give slow members fewer steps. Nobody is cut below `train.min_work`, so a round may still have to wait."""
    seconds = sorted(member.seconds for member in cohort if member.believed.speed)
    if job.round.keep_up == 1 or not seconds:
        return list(cohort)
    pace = seconds[ceil(round(job.round.keep_up * len(seconds), 6)) - 1]
    kept = []
    for member in cohort:
        timely = affordable(member.load, [time_allowed(member.believed, job)._replace(amount=pace)])
        share = min(1.0, max(timely, job.train.min_work / member.plan.work))
        kept.append(member.replanned(stretched(member.plan, member.load, share), job))
    return kept
