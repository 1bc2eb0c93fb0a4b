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


def fedcg(context: SelectionContext) -> list[Candidate]:
    """Each pass covers the fleet greedily, and then bars its member with the lowest density. The densest pass wins."""
    shuffled = [context.candidates[index] for index in context.rng.permutation(len(context.candidates))]
    pool = shuffled[: max(POOL, 2 * context.cohort_size)]
    cohort_size = min(context.cohort_size, len(shuffled))
    distances = _distances(pool, context)
    ratios = np.array(densities(pool, context))
    allowed = np.ones(len(pool), bool)
    passes = []
    for _ in range(min(cohort_size, MOST_PASSES, len(pool) - cohort_size + 1)):
        passes.append(members := cover(distances, allowed, cohort_size))
        allowed[members[int(ratios[members].argmin())]] = False
    best = max(passes, key=lambda members: ratios[members].sum())
    return [pool[index] for index in best] + [one for index, one in enumerate(shuffled) if index not in best]


def cover(distances: Array, allowed: Array, cohort_size: int) -> list[int]:
    """Facility location: each pick most lowers the sum of everyone's distance to their nearest member."""
    nearest = np.full(len(distances), distances.max())
    members = []
    barred = np.where(allowed, 0, np.inf)
    for _ in range(cohort_size):
        members.append(pick := int((np.minimum(distances, nearest).sum(axis=1) + barred).argmin()))
        nearest = np.minimum(nearest, distances[pick])
        barred[pick] = np.inf
    return members


def densities(members: Sequence[Candidate], context: SelectionContext) -> list[float]:
    """What each can upload in the time that its download and its steps leave."""
    job = context.job
    found = []
    seconds = job.compress.seconds or median(one.seconds for one in context.candidates)
    for one in members:
        time = time_allowed(one.believed, job)._replace(amount=seconds)
        room = time.spare_bytes(one.load._replace(bytes=one.load.bytes - one.load.upload))
        found.append(sparser(one.plan.coding, one.plan.tier, room, job).density)
    return found


def _distances(pool: Sequence[Candidate], context: SelectionContext) -> Array:
    sketches = {
        index: found for index, one in enumerate(pool) if (found := context.sketches.sketch_of(one.device)) is not None
    }
    distances = np.ones((len(pool), len(pool)))
    if sketches:
        points = np.array(list(sketches.values()), float)
        squares = (points**2).sum(axis=1)
        known = np.sqrt(np.maximum(0, squares[:, None] + squares - 2 * points @ points.T))
        distances[np.ix_(list(sketches), list(sketches))] = known / (known.max() or 1)
    np.fill_diagonal(distances, 0)
    return distances
