"""Bounding one device's feature sums by the others', so that it cannot set a solved head.

Sound devices pass unchanged, and their sums stay exactly those of the pooled data.
"""

from collections.abc import Mapping

import numpy as np

from tierfed.heads.features import FeatureSums

SCATTER_ROOM = 4.0
"""A device's samples may spread around their classes' means so many times as far as any other device's."""
MEAN_ROOM = 5.0
"""Its mean of a class may lie so many times as far from the holders' median as is usual among them."""
FEWEST_TO_COMPARE = 3


def bounded(by_device: Mapping[str, FeatureSums]) -> dict[str, FeatureSums]:
    """Return the sums, with the widest scatter and the outlying class means pulled in."""
    if len(by_device) < FEWEST_TO_COMPARE:
        return dict(by_device)
    variances = {name: sums.scatter.trace() / sums.samples for name, sums in by_device.items()}
    greatest_variance = SCATTER_ROOM**2 * sorted(variances.values())[-2]
    counts = np.array([sums.counts for sums in by_device.values()])
    means = np.array([sums.means for sums in by_device.values()])
    for label in np.flatnonzero((counts > 0).sum(axis=0) >= FEWEST_TO_COMPARE):
        holders = counts[:, label] > 0
        centre = np.median(means[holders, label], axis=0)
        gaps = means[holders, label] - centre
        distances = np.linalg.norm(gaps, axis=1)
        # Devices that agree closely must not make an outlier of one that differs by less than their samples do.
        reach = MEAN_ROOM * max(np.median(distances), np.sqrt(np.median(list(variances.values())))) + 1e-30
        means[holders, label] = centre + gaps / np.maximum(1, distances / reach)[:, None]
    return {
        name: FeatureSums(sums.counts, own_means, sums.scatter * min(1, greatest_variance / (variances[name] or 1)))
        for (name, sums), own_means in zip(by_device.items(), means, strict=True)
    }
