"""The arena that the C client needs for a `count`, `sum` or `gradient` task. Its tf_sums.c counts the same."""

from tierfed.card import Tier
from tierfed.heads.fit import COLUMNS
from tierfed.heads.layout import HeadLayout

HEADERS = 12
"""The floats that come before the sums, for the headers of the upload's sections."""


def count_arena(tier: Tier, classes: int) -> int:
    """Return the bytes to count the samples of each class, which takes no weights."""
    return tier.pass_arena(0, HEADERS + 2 * classes)


def moments_arena(tier: Tier) -> int:
    """Return the bytes to measure the input of each batch norm."""
    return tier.pass_arena(1, HEADERS + 2 * tier.norm_channels)


def features_arena(tier: Tier, layout: HeadLayout) -> int:
    """Return the bytes to sum the features. The fit and a solved head need no more."""
    features = layout.folded
    for_each_class = 2 + (2 + features) + COLUMNS  # These are its count and quota, its row of means, and its fit.
    scatter = features * (features + 1) // 2
    return tier.pass_arena(1, HEADERS + layout.classes * for_each_class + scatter + features)


def gradient_arena(tier: Tier, layout: HeadLayout) -> int:
    """Return the bytes to take a gradient with a solved head."""
    return tier.pass_arena(1, HEADERS + layout.size, backward=True)
