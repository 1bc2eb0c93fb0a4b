"""What changes as the rounds pass, and from device to device: the learning rate, the density and the residual."""

from collections.abc import Callable
from math import cos, pi

from tierfed.job import Job
from tierfed.workload import Plan

MOST_ELASTIC = 4.0
DENSITY_SWING = 0.4
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + cos(pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "step": lambda done: 1.0 if done < 0.5 else 0.1,  # HeteroFL's, on MNIST.
}


def share_of_lr(job: Job, rounds_done: int) -> float:
    passed = sum(rounds_done >= milestone for milestone in job.train.milestones)
    warm = min(1.0, (rounds_done + 1) / (job.train.warmup + 1))
    floor = job.train.lr_floor
    falling = SCHEDULES[job.train.schedule](job.into_cycle(rounds_done) / job.rounds)
    return warm * (floor + (1 - floor) * falling) * 0.1**passed


def round_density(job: Job, rounds_done: int) -> float:
    """Return the density of one of the job's rounds, which may follow HeteRo-Select's cosine budget."""
    if job.compress.schedule == "constant":
        return job.compress.density
    swing = DENSITY_SWING * cos(pi * (job.into_cycle(rounds_done) - 1) / max(1, job.rounds - 2))
    return min(1.0, job.compress.density * (1 + swing)) if rounds_done else 1.0


def retained(job: Job, density: float) -> float:
    """The share of what is left unsent that a device keeps, in a round of this density."""
    compress = job.compress
    if not compress.error_feedback or (compress.coding.lossless and compress.cap == "none" and not job.score.density):
        return 0.0
    return compress.retain * (0.85 + 0.12 * (1 - density) if compress.adaptive_retain else 1.0)


def device_factor(job: Job, device: str, plan: Plan) -> float:
    scale = job.train.lr_scale
    elastic: float = min(MOST_ELASTIC, plan.work**-job.train.lr_elastic)
    return scale.get(device, 1.0) * scale.get(plan.tier.name, 1.0) * elastic
