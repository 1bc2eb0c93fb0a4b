"""Each member's density: the round's own, its score's share of that, and a paper's cap."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from statistics import fmean

from tierfed.workload import sparser
from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.selection.policies import fedcg


def allot(cohort: Sequence[Candidate], context: SelectionContext) -> list[Candidate]:
    """What a cap cuts from one member goes to no other, and none gets more than its means have room for."""
    job = context.job
    if not job.score.density and job.compress.cap == "none":
        return list(cohort)
    scores = [max(one.score, job.score.floor) for one in cohort]
    shares = [score / fmean(scores) if job.score.density and any(scores) else 1.0 for score in scores]
    allotted = []
    for one, share, cap in zip(cohort, shares, _caps(cohort, context), strict=True):
        coding = one.plan.coding
        wanted = max(min(coding.density * share, cap, 1.0), min(job.compress.min_density, coding.density))
        coding = sparser(coding._replace(density=wanted), one.plan.tier, one.room, job)
        allotted.append(one.replanned(replace(one.plan, coding=coding), job))
    return allotted


def _caps(cohort: Sequence[Candidate], context: SelectionContext) -> list[float]:
    compress = context.job.compress
    if compress.cap == "fedcg":
        return fedcg.densities(cohort, context)
    linked = [one for one in context.candidates if one.believed.link]
    if compress.cap == "none" or not linked:
        return [inf] * len(cohort)
    # HeteRo-Select's time for an upload: the fleet's mean, for the job's density as float32 and for the steps.
    size = compress.density * fmean(4 * one.plan.tier.parameters for one in linked)
    seconds = size / fmean(one.believed.link or inf for one in linked)
    seconds += fmean(one.load.operations / (one.believed.speed or inf) for one in linked)
    return [seconds * (one.believed.link or inf) / (4 * one.plan.tier.parameters) for one in cohort]
