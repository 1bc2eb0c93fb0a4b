"""How the learning rate, the density and error feedback change as the rounds pass, and from device to device."""

from collections.abc import Callable
from math import cos, pi

from tierfed.job import Job
from tierfed.workload import Plan

MOST_ELASTIC = 4.0
"""The greatest factor by which `train.lr_elastic` raises a device's learning rate."""
DENSITY_SWING = 0.4
"""The cosine schedule takes the density this share above the job's, and then as far below."""
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + cos(pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "step": lambda done: 1.0 if done < 0.5 else 0.1,  # HeteroFL's, on MNIST.
}
"""Each schedule's factor on the learning rate, given the share of the rounds that is done."""


def share_of_lr(job: Job, rounds_done: int) -> float:
    """Return the factor on the job's learning rate in a round, from its warm-up, schedule and milestones."""
    milestones_passed = sum(rounds_done >= milestone for milestone in job.train.milestones)
    warmup = min(1.0, (rounds_done + 1) / (job.train.warmup + 1))
    floor = job.train.lr_floor
    decay = SCHEDULES[job.train.schedule](job.into_cycle(rounds_done) / job.rounds)
    return warmup * (floor + (1 - floor) * decay) * 0.1**milestones_passed


def round_density(job: Job, rounds_done: int) -> float:
    """Return the density of one of the job's rounds, which may follow HeteRo-Select's cosine budget."""
    if job.compress.schedule == "constant":
        return job.compress.density
    if not rounds_done:
        return 1.0
    swing = DENSITY_SWING * cos(pi * (job.into_cycle(rounds_done) - 1) / max(1, job.rounds - 2))
    return min(1.0, job.compress.density * (1 + swing))


def retained(job: Job, density: float) -> float:
    """Return the share of its error-feedback residual that a device keeps, in a round of this density."""
    compress = job.compress
    sends_everything = compress.coding.lossless and compress.cap == "none" and not job.score.density
    if not compress.error_feedback or sends_everything:
        return 0.0
    if compress.adaptive_retain:
        return compress.retain * (0.85 + 0.12 * (1 - density))
    return compress.retain


def device_factor(job: Job, device: str, plan: Plan) -> float:
    """Return the factor on one device's learning rate, from its name, its tier and its share of the full steps."""
    scale = job.train.lr_scale
    elastic: float = min(MOST_ELASTIC, plan.work**-job.train.lr_elastic)
    return scale.get(device, 1.0) * scale.get(plan.tier.name, 1.0) * elastic
