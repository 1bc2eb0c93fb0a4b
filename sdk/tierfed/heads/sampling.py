"""Which of a device's samples go into the sums for a head. A rare class gets as many places as a common one."""

import numpy as np

from tierfed.util.arrays import Array, Indices

FEWEST_SUMMED = 5
"""No sum of features or activations is over fewer samples, since it would come close to being one of them."""
LEAST_QUOTA = 8
"""The samples that a device may take of each class, however many classes it has."""


def rows_by_class(labels: Array, samples: int, seed: int) -> Indices:
    """Draw about so many rows in a shuffled order, with an equal quota for each class among the labels."""
    order = np.random.default_rng([seed, 5]).permutation(len(labels))
    shuffled = labels[order]
    quota = max(LEAST_QUOTA, samples // len(np.unique(labels)))
    by_class = np.argsort(shuffled, kind="stable")
    sorted_labels = shuffled[by_class]
    place_in_class = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    return order[np.sort(by_class[place_in_class < quota])]


def are_summable(labels: Array) -> Array:
    """Mark the samples whose class has enough of them here to be summed."""
    summable: Array = np.bincount(labels)[labels] >= FEWEST_SUMMED
    return summable


def most_rows(samples: int, classes: int) -> int:
    """Return the most rows that `rows_by_class` draws."""
    return max(samples, LEAST_QUOTA * classes)
