"""The density of each cohort member's update: the round's, scaled by its score, and capped by a paper's rule."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from statistics import fmean

from tierfed.workload import sparser
from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.selection.policies import fedcg

_FLOAT32_BYTES = 4


def allot(cohort: Sequence[Candidate], context: SelectionContext) -> list[Candidate]:
    """Return the cohort, with each member's density set in its plan.

    What a cap cuts from one member goes to no other, and none gets more than its means have room for.
    """
    job = context.job
    if not job.score.density and job.compress.cap == "none":
        return list(cohort)
    scores = [max(member.score, job.score.floor) for member in cohort]
    shares = [1.0] * len(cohort)
    if job.score.density and any(scores):
        mean_score = fmean(scores)
        shares = [score / mean_score for score in scores]
    allotted = []
    for member, share, cap in zip(cohort, shares, _caps(cohort, context), strict=True):
        coding = member.plan.coding
        least = min(job.compress.min_density, coding.density)
        wanted = max(min(coding.density * share, cap, 1.0), least)
        coding = sparser(coding._replace(density=wanted), member.plan.tier, member.room, job)
        allotted.append(member.replanned(replace(member.plan, coding=coding), job))
    return allotted


def _caps(cohort: Sequence[Candidate], context: SelectionContext) -> list[float]:
    """Return the greatest density that `compress.cap` allows each member."""
    compress = context.job.compress
    if compress.cap == "fedcg":
        return fedcg.densities(cohort, context)
    linked = [candidate for candidate in context.candidates if candidate.believed.link]
    if compress.cap == "none" or not linked:
        return [inf] * len(cohort)
    # HeteRo-Select's time for an upload: the fleet's mean, for the job's density as float32 and for the steps.
    mean_bytes = compress.density * fmean(_dense_bytes(candidate) for candidate in linked)
    seconds = mean_bytes / fmean(candidate.believed.link or inf for candidate in linked)
    seconds += fmean(candidate.load.operations / (candidate.believed.speed or inf) for candidate in linked)
    return [seconds * (member.believed.link or inf) / _dense_bytes(member) for member in cohort]


def _dense_bytes(candidate: Candidate) -> int:
    return _FLOAT32_BYTES * candidate.plan.tier.parameters
