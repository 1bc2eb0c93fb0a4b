"""Who adds the sums of its features to which band, so that two bands' sums never differ by one or two devices.

A device sums every tier over the same samples. So the counts of one band, less those of the next wider one, are the
classes of the devices in between. If those devices are fewer than three, they send zeros in that band.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise

from tierfed.privacy.bands import FEWEST_SURVIVORS, Band


def contributors(bands: Sequence[Band]) -> dict[Band, frozenset[int]]:
    """Return the members whose sums go into each of a round's bands, which are given narrowest first."""
    found = {}
    members = frozenset[int]()
    for band in reversed(bands):
        if len(band.holders) - len(members) >= FEWEST_SURVIVORS:
            members = frozenset(band.holders)
        found[band] = members
    return found


def would_expose(bands: Sequence[Band], survivors: Collection[int]) -> bool:
    """Say whether dropouts have left a sum, or the difference of two, with only one or two devices in it."""
    counts = [len(members.intersection(survivors)) for members in contributors(bands).values()]
    return any(0 < more - fewer < FEWEST_SURVIVORS for fewer, more in pairwise([0, *counts]))
