"""Finding the samples that hold a glitch: a spike, or a code such as -999 that a logger writes for no reading.

A glitch stands apart. Sorted by their distance from a channel's median, real readings rise little by little,
however heavy their tail, and a glitch comes after a leap. So no other device's data is needed to find one.
"""

import warnings

import numpy as np

from tierfed.data.dataset import Dataset
from tierfed.data.lazy import Rows, blocks
from tierfed.data.scaling import by_channel
from tierfed.schema import Schema
from tierfed.util.arrays import BLOCK, Array, Mask

LEAP = 16.0
"""A glitch is so many times as far from the median as the furthest real reading."""
CODES = (-32768, -9999, -999, 9999, 32767, 65535)
"""Values that loggers commonly write for no reading."""
LEAP_TO_A_CODE = 3.0
"""The smaller leap that is enough if the value is one of `CODES`."""
FEWEST_READINGS = 16
"""With fewer ordinary readings than this, a leap means nothing."""


def extremes(x: Rows, channels: int, channels_last: bool = False) -> Array:
    """Return `[2, samples, channels]`: the least and the greatest value that each sample has in each channel.

    For a table, whose channels have one value each, that is a view of `x`.
    """
    if isinstance(x, np.ndarray) and x.dtype == np.float32 and x.size == len(x) * channels:
        return np.broadcast_to(x.reshape(len(x), channels), (2, len(x), channels))
    ends = np.empty((2, len(x), channels), np.float32)
    start = 0
    for block in blocks(x):
        values = by_channel(block, channels, channels_last)
        ends[:, start : start + len(block)] = np.fmin.reduce(values, axis=2), np.fmax.reduce(values, axis=2)
        start += len(block)
    return ends


def glitched(data: Dataset, schema: Schema, limit: float = 0.0) -> Mask:
    """Mark the samples to leave out. Those are never more than half.

    With a `limit`, a scaled input of a greater magnitude is a glitch too.
    """
    marked = np.zeros(len(data), bool)
    if schema.has_tokens or not len(data):
        return marked
    classes = _classes(data, schema)
    inputs = extremes(data.x, schema.channels, schema.channels_last)
    is_reading = np.ones(schema.channels, bool)
    is_reading[_channels_of_codes(schema)] = False  # A rare code is no glitch.
    if limit:
        mean = np.array(schema.mean)
        std = np.array(schema.std)
        by_sample = blocks(inputs.swapaxes(0, 1))
        over = [((np.abs((block - mean) / std) > limit) & is_reading).any(axis=(1, 2)) for block in by_sample]
        marked |= _unless_typical(np.concatenate(over), classes)
    channels = [inputs[:, :, channel] for channel in np.flatnonzero(is_reading & _may_hold_a_leap(inputs))]
    if schema.task == "regression":
        targets = extremes(data.y, schema.outputs)
        channels += [targets[:, :, channel] for channel in np.flatnonzero(_may_hold_a_leap(targets))]
    for channel in channels:
        for apart in _beyond_each_leap(channel.astype(np.float64)):
            marked |= _unless_typical(apart, classes)
    if schema.task == "autoencoder":
        marked &= data.y == 0
    return marked if 2 * marked.sum() <= len(data) else np.zeros_like(marked)


def _classes(data: Dataset, schema: Schema) -> Array:
    """Return each sample's class. Its rarest label, counted from 1, stands for that, and a regression has one class."""
    if schema.task == "multi-label":
        rarities = data.y / np.maximum(data.y.sum(axis=0), 1)
        return np.where(data.y.any(axis=1), 1 + rarities.argmax(axis=1), 0)
    return np.zeros(len(data), np.int64) if schema.has_targets else data.y


def _channels_of_codes(schema: Schema) -> list[int]:
    columns = schema.columns if schema.columns and len(schema.columns) == schema.channels else ()
    return [*schema.codes, *(channel for channel, name in enumerate(columns) if name in schema.categories)]


def _may_hold_a_leap(ends: Array) -> Mask:
    """Mark the channels that are worth a closer look. A wide table has thousands, so they are sifted many at a time."""
    _, samples, channels = ends.shape
    if samples <= FEWEST_READINGS:
        return np.zeros(channels, bool)
    step = max(1, BLOCK // samples)
    return np.concatenate([_has_the_least_leap(ends[:, :, at : at + step]) for at in range(0, channels, step)])


def _has_the_least_leap(ends: Array) -> Mask:
    """Mark the channels in which `_beyond_each_leap` would find a leap if every value were a code."""
    lows, highs = np.array(ends.swapaxes(1, 2), np.float64, order="C")
    middles = np.sort((lows + highs) / 2)  # NaN goes last.
    counts = np.count_nonzero(~np.isnan(middles), axis=1, keepdims=True)
    medians = np.take_along_axis(middles, np.hstack([(counts - 1) // 2, counts // 2]), 1).mean(axis=1, keepdims=True)
    rising = np.sort(np.nan_to_num(np.fmax(np.abs(lows - medians), np.abs(highs - medians))))
    at_rest = np.count_nonzero(rising == 0, axis=1, keepdims=True)
    first = at_rest + np.maximum(FEWEST_READINGS, (rising.shape[1] - at_rest) / 2)
    leaps = (rising[:, 1:] >= LEAP_TO_A_CODE * rising[:, :-1]) & (np.arange(1, rising.shape[1]) >= first)
    has_leap: Mask = np.any(leaps, axis=1)
    return has_leap


def _beyond_each_leap(ends: Array) -> list[Mask]:
    """Mark the samples beyond each leap in distance from the median.

    `ends` is one channel of what `extremes` returns.
    """
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A channel may have no value at all.
        offsets = np.nan_to_num(np.abs(ends - np.nanmedian(ends.mean(axis=0))))
    distances = offsets.max(axis=0)
    furthest = np.where(offsets[0] > offsets[1], ends[0], ends[1])
    # A sparse channel mostly rests at its median, and only its other readings tell its scale.
    order = np.argsort(distances)[np.count_nonzero(distances == 0) :]
    rising = distances[order]
    needed = np.where(np.isin(furthest[order], CODES), LEAP_TO_A_CODE, LEAP)
    leaps = np.flatnonzero(rising[1:] >= needed[1:] * rising[:-1]) + 1
    return [distances >= rising[place] for place in leaps if place >= max(FEWEST_READINGS, len(rising) / 2)]


def _unless_typical(apart: Mask, classes: Array) -> Mask:
    """Unmark the samples whose class mostly stands apart.

    What most samples of a class have is that class's nature: a fault may well shake a machine that much.
    """
    counts = np.bincount(classes[apart], minlength=classes.max() + 1)
    is_typical = (counts >= 2) & (2 * counts > np.bincount(classes))
    unusual: Mask = apart & ~is_typical[classes]
    return unusual
