"""FedCG (Jiang et al., INFOCOM 2023): devices whose updates stand for the whole fleet's, and who can send most of them.

Its authors published no code. Here distances are between sketches, and an unknown update is as far as any from all.
"""

from collections.abc import Sequence
from statistics import median

import numpy as np

from tierfed.util.arrays import Array
from tierfed.workload import sparser, time_allowed
from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.selection.context import SelectionContext

POOL = 256
"""The search costs the square of its pool, so a larger fleet is sampled, down to this or twice the cohort."""
MOST_PASSES = 32
"""The most cohorts that the search tries."""


def fedcg(context: SelectionContext) -> list[Candidate]:
    """Rank first a cohort that covers the fleet's updates and can upload densely, and then the rest at random.

    Each pass covers the fleet greedily, and then bars its member with the lowest density. The densest pass wins.
    """
    shuffled = [context.candidates[index] for index in context.rng.permutation(len(context.candidates))]
    pool = shuffled[: max(POOL, 2 * context.cohort_size)]
    cohort_size = min(context.cohort_size, len(shuffled))
    distances = _distances(pool, context)
    pool_densities = np.array(densities(pool, context))
    allowed = np.ones(len(pool), bool)
    cohorts = []
    for _ in range(min(cohort_size, MOST_PASSES, len(pool) - cohort_size + 1)):
        members = cover(distances, allowed, cohort_size)
        cohorts.append(members)
        sparsest = members[int(pool_densities[members].argmin())]
        allowed[sparsest] = False
    best = max(cohorts, key=lambda members: pool_densities[members].sum())
    others = [candidate for index, candidate in enumerate(shuffled) if index not in best]
    return [pool[index] for index in best] + others


def cover(distances: Array, allowed: Array, cohort_size: int) -> list[int]:
    """Pick the indices of a cohort among the `allowed`, by greedy facility location.

    Each pick most lowers the sum of every device's distance to its nearest member.
    """
    nearest = np.full(len(distances), distances.max())
    members = []
    barred = np.where(allowed, 0, np.inf)
    for _ in range(cohort_size):
        total_if_picked = np.minimum(distances, nearest).sum(axis=1)
        pick = int((total_if_picked + barred).argmin())
        members.append(pick)
        nearest = np.minimum(nearest, distances[pick])
        barred[pick] = np.inf
    return members


def densities(members: Sequence[Candidate], context: SelectionContext) -> list[float]:
    """Return the share of its update that each member can upload in the time that its download and its steps leave."""
    job = context.job
    seconds = job.compress.seconds
    if not seconds:
        seconds = median(candidate.seconds for candidate in context.candidates)
    affordable = []
    for member in members:
        time_budget = time_allowed(member.believed, job)._replace(amount=seconds)
        load_without_upload = member.load._replace(bytes=member.load.bytes - member.load.upload)
        spare_bytes = time_budget.spare_bytes(load_without_upload)
        affordable.append(sparser(member.plan.coding, member.plan.tier, spare_bytes, job).density)
    return affordable


def _distances(pool: Sequence[Candidate], context: SelectionContext) -> Array:
    """Return the L2 distances between the devices' sketches, scaled to at most 1. An unknown distance is 1."""
    sketches = {}
    for index, candidate in enumerate(pool):
        sketch = context.sketches.sketch_of(candidate.device)
        if sketch is not None:
            sketches[index] = sketch
    distances = np.ones((len(pool), len(pool)))
    if sketches:
        points = np.array(list(sketches.values()), float)
        squares = (points**2).sum(axis=1)
        known = np.sqrt(np.maximum(0, squares[:, None] + squares - 2 * points @ points.T))
        largest = known.max()
        if largest != 0:
            known = known / largest
        distances[np.ix_(list(sketches), list(sketches))] = known
    np.fill_diagonal(distances, 0)
    return distances
