"""How a device's samples become batches. The gateway counts them to plan, and the device draws them."""

from collections.abc import Iterator

import numpy as np

from tierfed.util.arrays import Indices


def batches_per_epoch(samples: int, batch: int) -> int:
    """Count the batches in one pass over the samples.

    A last batch of one joins the batch before it, because batch norm can learn nothing from it.
    """
    whole, rest = divmod(samples, batch)
    if rest > 1 or (rest == 1 and whole == 0):
        return whole + 1
    return whole


def epoch(samples: int, batch: int, rng: np.random.Generator, most: int | None = None) -> Iterator[Indices]:
    """Yield the rows of each batch in one shuffled pass, over all the samples or over `most` of them."""
    rows = rng.permutation(samples)[:most]
    yield from np.split(rows, batch * np.arange(1, batches_per_epoch(len(rows), batch)))


def count_steps(samples: int, batch: int, epochs: int, steps: int) -> int:
    """Count the steps in a task. Zero for `epochs` or `steps` means that it sets no limit."""
    return min((limit for limit in (epochs * batches_per_epoch(samples, batch), steps) if limit), default=0)
