"""How a device's samples become batches. The gateway counts them to plan, and the device draws them."""

from collections.abc import Iterator

import numpy as np

from tierfed.util.arrays import Indices


def batches_per_epoch(samples: int, batch: int) -> int:
    """A last batch of one joins the batch before it, because batch norm can learn nothing from it."""
    whole, rest = divmod(samples, batch)
    return whole + (rest > 1 or (rest == 1 and whole == 0))


def epoch(samples: int, batch: int, rng: np.random.Generator, most: int | None = None) -> Iterator[Indices]:
    """One shuffled pass, over all the samples or at most so many."""
    rows = rng.permutation(samples)[:most]
    yield from np.split(rows, batch * np.arange(1, batches_per_epoch(len(rows), batch)))


def count_steps(samples: int, batch: int, epochs: int, steps: int) -> int:
    """The steps in a task. Zero for `epochs` or `steps` means that it sets no limit."""
    return min((limit for limit in (epochs * batches_per_epoch(samples, batch), steps) if limit), default=0)
