"""Which of its samples a device trains on, and which it keeps aside to score models.

Neighbouring samples are alike, and overlapping windows even share readings. A model that has trained on a sample's
neighbour would score too well on it. So whole stretches are held out, with a margin on both sides that is not used.
"""

from zlib import crc32

import numpy as np

from tierfed.data import Dataset
from tierfed.data.overlap import reach_of
from tierfed.util.arrays import Indices, Mask

LEAST_MARGIN = 2
"""The fewest samples that go unused on each side of a held-out stretch."""
LEAST_STRETCH = 8
"""The fewest samples in a held-out stretch."""
_SCRAMBLE = np.uint32(0x9E3779B1)
"""The multiplier of Fibonacci hashing, which spreads checksums evenly over 32 bits."""


def split_rows(data: Dataset, share: float, device: str) -> tuple[Indices, Indices]:
    """Return the rows to train on, and those held out.

    A sample's own values decide whether a stretch begins after it, so every sample keeps its side as more are
    recorded. The device's id counts too, or an input that is common to the fleet could be held out by all.
    """
    everything = np.arange(len(data))
    if not share:
        return everything, everything[:0]
    margin = max(LEAST_MARGIN, reach_of(data))
    stretch = max(LEAST_STRETCH, 2 * margin)
    salt = crc32(device.encode())
    checksums = np.fromiter((crc32(row.tobytes(), salt) for row in data.x), np.uint32, len(data))
    # A sample is held out if any of `stretch` samples starts a stretch, which then happens with probability `share`.
    chance = 1 - (1 - share) ** (1 / stretch)
    starts = checksums * _SCRAMBLE < chance * 2**32
    # The first samples have exactly one stretch, so that chance cannot leave a small device without any.
    period = max(round(stretch / share), stretch + 2 * margin + 1)
    first_start = salt % (period - stretch - 2 * margin)
    starts[:period] = everything[:period] == first_start

    held = _following(starts, margin, stretch)
    trained = ~_following(starts, 0, stretch + 2 * margin)
    if not trained.any():
        return everything, everything[:0]
    return np.flatnonzero(trained), np.flatnonzero(held)


def _following(starts: Mask, delay: int, length: int) -> Mask:
    """Mark `length` rows for each start, from `delay` rows after it."""
    running = np.cumsum(np.concatenate([np.zeros(delay + length, bool), starts]))
    marked: Mask = running[length : length + len(starts)] > running[: len(starts)]
    return marked
