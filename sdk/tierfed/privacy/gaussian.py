"""The Gaussian mechanism. Its noise comes from the operating system, and never from the job's seed."""

import os

import numpy as np

from tierfed.util.arrays import Array, Floats

VOTE = 0.5
"""The size of a device's vote on the bound, and so the sensitivity of the votes' sum."""


def uniform(count: int) -> Array:
    """Above 0 and below 1."""
    draws: Array = ((np.frombuffer(os.urandom(8 * count), "<u8") >> np.uint64(12)) + 0.5) / 2**52
    return draws


def noise(count: int) -> Array:
    """Standard normal, by Box and Muller."""
    radii = np.sqrt(-2 * np.log(uniform(half := -(-count // 2))))
    angles = 2 * np.pi * uniform(half)
    return np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])[:count]


def clipped(values: Floats, bound: float) -> tuple[Floats, float]:
    """Shorten the values to the bound, and vote on it: a half if they were within it, or else minus a half.

    An update of zeros casts no vote. Epsilon compares a run with one in which a device's updates are zero, so the
    votes then differ by a half, which is what the budget is charged for.
    """
    length = float(np.einsum("i,i", values, values, dtype=np.float64)) ** 0.5
    if length == 0:
        return values, 0.0
    if length <= bound:
        return values, VOTE
    return values * np.float32(bound / length * (1 - 1e-6)), -VOTE
