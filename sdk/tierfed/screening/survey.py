"""A device's summary of its own inputs, which is small enough to go with every update."""

import struct
from dataclasses import dataclass, replace
from fractions import Fraction
from math import ceil, isnan, prod

import numpy as np

from tierfed.data.dataset import Dataset
from tierfed.data.scaling import Moments
from tierfed.errors import ProtocolError
from tierfed.schema import Schema
from tierfed.screening.glitches import extremes
from tierfed.util.arrays import Array, Mask
from tierfed.util.record import Record

FEWEST_SAMPLES = 16
MOST_BANDS = 16
"""Beyond so many channels, neighbouring ones are summarised together as a band. Classes are counted modulo this."""
LARGEST = 1e30
_HEADER = struct.Struct("<IIfI")
MAX_SURVEY_BYTES = _HEADER.size + 8 * MOST_BANDS + 4 * MOST_BANDS

Level = tuple[float, float] | None
"""The mean and standard deviation of some scaled values, or None if those are too few to tell anything."""


class Survey(Record, frozen=True, kw_only=True):
    """A summary of one device's inputs: their level in each band of channels, their peak, and their classes."""

    samples: int
    left_out: int
    """The samples that have a glitch. They do not count in `levels` or `classes`."""
    peak: float
    """The scaled input of the greatest magnitude."""
    peak_channel: int
    levels: tuple[Level, ...]
    """A level for each band of channels. A regression has a further one for its targets."""
    classes: tuple[int, ...] = ()
    """The number of samples of each class."""

    def pack(self) -> bytes:
        levels = np.array([level or (np.nan, np.nan) for level in self.levels], "<f4")
        header = _HEADER.pack(self.samples, self.left_out, self.peak, self.peak_channel)
        return header + levels.tobytes() + np.array(self.classes, "<u4").tobytes()

    @staticmethod
    def unpack(section: bytes, schema: Schema) -> "Survey":
        levels = count_bands(schema)
        if schema.task == "regression":
            levels += 1
        classes_at = _HEADER.size + 8 * levels
        if len(section) != classes_at + 4 * _count_classes(schema):
            raise ProtocolError("the summary of its inputs has the wrong size")
        samples, left_out, peak, peak_channel = _HEADER.unpack_from(section)
        pairs = np.frombuffer(section, "<f4", 2 * levels, _HEADER.size).reshape(levels, 2)
        if peak_channel >= schema.channels or left_out > samples or (pairs[:, 1] < 0).any():
            raise ProtocolError("the summary of its inputs is not possible")
        return Survey(
            samples=samples,
            left_out=left_out if 2 * left_out <= samples else 0,
            peak=_finite(peak),
            peak_channel=peak_channel,
            levels=tuple(None if np.isnan(mean) else (_finite(mean), _finite(std)) for mean, std in pairs),
            classes=tuple(np.frombuffer(section, "<u4", offset=classes_at).tolist()),
        )


def count_bands(schema: Schema) -> int:
    return min(schema.channels, MOST_BANDS)


def channels_of(band: int, schema: Schema) -> range:
    """Return a band's channels. Channel `c` belongs to band `c * bands // channels`."""
    channels_per_band = Fraction(schema.channels, count_bands(schema))
    return range(ceil(band * channels_per_band), ceil((band + 1) * channels_per_band))


@dataclass(frozen=True)
class Readings:
    """What a survey is made from, in the data's own units. Export gathers these before it has settled the scaling."""

    samples: int
    left_out: int
    ends: Array
    """Each channel's least value in row 0, and its greatest in row 1, with those of the samples that are left out."""
    sound_ends: Array
    """The same as `ends`, without the samples that are left out."""
    inputs: Moments
    targets: Moments
    classes: tuple[int, ...]

    @staticmethod
    def of(data: Dataset, schema: Schema, left_out: Mask) -> "Readings":
        lows, highs = extremes(data.x, schema.channels, schema.channels_last)
        unused = left_out | (data.y > 0) if schema.task == "autoencoder" else left_out
        used = data.view(np.flatnonzero(~unused)) if unused.any() else data
        inputs = Moments(schema.channels)
        inputs.add(used.thinned().x, schema.channels_last)
        targets = Moments(schema.outputs)
        if schema.has_targets:
            targets.add(used.y)
        classes = _count_classes(schema)
        is_sound = ~left_out[:, None]
        return Readings(
            samples=len(data),
            left_out=int(left_out.sum()),
            ends=np.stack([np.fmin.reduce(lows), np.fmax.reduce(highs)]),
            sound_ends=np.stack(
                [
                    np.fmin.reduce(lows, initial=np.nan, where=is_sound),
                    np.fmax.reduce(highs, initial=np.nan, where=is_sound),
                ]
            ),
            inputs=inputs,
            targets=targets,
            classes=tuple(np.bincount(used.y % MOST_BANDS, minlength=classes).tolist()) if classes else (),
        )

    def without_glitches(self) -> "Readings":
        return replace(self, samples=self.samples - self.left_out, left_out=0, ends=self.sound_ends)

    def survey(self, schema: Schema) -> Survey | None:
        """Summarise the readings in the schema's scaling. Return None if the samples are too few to tell anything."""
        if self.samples < FEWEST_SAMPLES:
            return None
        ends = np.nan_to_num((self.ends - np.array(schema.mean)) / np.array(schema.std))
        inputs = _scaled(self.inputs, schema.mean, schema.std)
        for figures in (ends, inputs):
            figures[:, list(schema.codes)] = 0  # The size of a code means nothing.
        peak_at = np.unravel_index(np.abs(ends).argmax(), ends.shape)
        levels = [_level(inputs[:, channels_of(band, schema)]) for band in range(count_bands(schema))]
        if schema.task == "regression":
            levels.append(_level(_scaled(self.targets, schema.target_mean, schema.target_std)))
        return Survey(
            samples=self.samples,
            left_out=self.left_out,
            peak=_finite(ends[peak_at]),
            peak_channel=int(peak_at[1]),
            levels=tuple(levels),
            classes=self.classes,
        )


def is_table(schema: Schema) -> bool:
    """Say whether a channel holds one value of each sample, and not a signal or an image."""
    return prod(schema.input) == schema.channels


def _count_classes(schema: Schema) -> int:
    return min(schema.outputs, MOST_BANDS) if schema.task == "classification" else 0


def _scaled(moments: Moments, mean: tuple[float, ...], std: tuple[float, ...]) -> Array:
    """Return each channel's count, scaled mean and scaled variance, as three rows."""
    return np.stack([moments.counts, (moments.means - mean) / std, moments.variances / np.square(std)])


def _level(moments: Array) -> Level:
    """Pool the rows that `_scaled` gives into one band's level."""
    counts, means, variances = moments
    if counts.sum() < FEWEST_SAMPLES:
        return None
    mean = np.average(means, weights=counts)
    return _finite(mean), _finite(np.sqrt(np.average(variances + (means - mean) ** 2, weights=counts)))


def _finite(value: float) -> float:
    return LARGEST if isnan(value) else min(max(float(value), -LARGEST), LARGEST)
