"""Making a tier's batch-norm statistics those of the fleet's pooled data.

A norm's input depends on the statistics of the norms before it. So each pass over the devices, with the statistics
that are known so far, makes at least one more layer exact.
"""

from collections.abc import Iterator

import numpy as np

from tierfed.card import BatchNorm, Model, Tier
from tierfed.submodels import slices
from tierfed.util.arrays import Array, Floats

LARGE_SHIFT = 0.5
"""What was measured behind a layer whose statistics were off by this many deviations is worse than no news."""


def plain_norms(tier: Tier) -> Floats:
    """Return the statistics with which the tier's norms change nothing."""
    return np.stack([np.zeros(tier.norm_channels, np.float32), np.ones(tier.norm_channels, np.float32)])


def settled(tier: Tier, used: Floats, measured: Array, tolerance: float) -> tuple[Floats, bool]:
    """Return the statistics after a pass that ran with `used`, and whether they are now exact.

    They are if every layer but the last was within `tolerance` deviations of what the pass measured.
    """
    updated = used.copy()
    is_exact = True
    for norm, channels in _channels(tier):
        updated[:, channels] = measured[:, channels]
        if channels.stop == tier.norm_channels:
            break
        shift = _shift(used[:, channels], measured[:, channels], norm.eps)
        is_exact = is_exact and shift <= tolerance
        if shift > LARGE_SHIFT:
            break
    return updated, is_exact


def restated(model: Model, tier: Tier, weights: Floats, used: Floats, measured: Array) -> tuple[Floats, Floats]:
    """Return weights and statistics that compute the same as before, with the measured statistics in place of `used`.

    Each norm's gain and shift take up the difference. A norm that lacks them keeps its statistics.
    """
    weights = weights.copy()
    updated = used.copy()
    places = slices.tensor_places(model, tier)
    for norm, channels in _channels(tier):
        if not (norm.gain and norm.shift):
            continue
        mean, variance = measured[:, channels]
        slope = weights[places[norm.gain]] / np.sqrt(used[1, channels].astype(np.float64) + norm.eps)
        weights[places[norm.shift]] += slope * (mean - used[0, channels])
        weights[places[norm.gain]] = slope * np.sqrt(variance + norm.eps)
        updated[:, channels] = measured[:, channels]
    return weights, updated


def _shift(used: Array, measured: Array, eps: float) -> float:
    """Return how far a layer's statistics have moved, in deviations, as a root mean square over its channels."""
    before = used[1].astype(np.float64) + eps
    after = measured[1] + eps
    squares = (measured[0] - used[0]) ** 2 / np.minimum(before, after) + np.log(after / before) ** 2 / 4
    return float(np.sqrt(squares.mean()))


def _channels(tier: Tier) -> Iterator[tuple[BatchNorm, slice]]:
    start = 0
    for norm in tier.norms:
        yield norm, slice(start, start + norm.channels)
        start += norm.channels
