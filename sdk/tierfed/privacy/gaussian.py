"""The Gaussian mechanism. Its noise comes from the operating system, and never from the job's seed."""

import os

import numpy as np

from tierfed.util.arrays import Array, Floats

VOTE = 0.5
"""The size of a device's vote on the bound, and so the sensitivity of the votes' sum."""


def uniform(count: int) -> Array:
    """Draw numbers uniformly from above 0 and below 1."""
    draws: Array = ((np.frombuffer(os.urandom(8 * count), "<u8") >> np.uint64(12)) + 0.5) / 2**52
    return draws


def noise(count: int) -> Array:
    """Draw standard normal numbers, by the Box-Muller transform."""
    half = (count + 1) // 2
    radii = np.sqrt(-2 * np.log(uniform(half)))
    angles = 2 * np.pi * uniform(half)
    return np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])[:count]


def clipped(values: Floats, bound: float) -> tuple[Floats, float]:
    """Clip the values to an L2 norm of `bound`, and vote on it: a half if they were within it, or else minus a half.

    An update of zeros casts no vote. Epsilon compares a run with one in which a device's updates are zero, so the
    votes then differ by a half, which is what the budget is charged for.
    """
    norm = float(np.einsum("i,i", values, values, dtype=np.float64)) ** 0.5
    if norm == 0:
        return values, 0.0
    if norm <= bound:
        return values, VOTE
    return values * np.float32(bound / norm * (1 - 1e-6)), -VOTE
