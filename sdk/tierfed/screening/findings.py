"""Comparing one device's survey with what is usual, and saying in a user's words what looks wrong.

A device that holds other classes than the fleet may read differently for good reason. Its allowance grows with how
far its mix of classes alone could explain the difference.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from statistics import median

import numpy as np

from tierfed.schema import Schema
from tierfed.screening.survey import Survey, channels_of, count_bands, is_table
from tierfed.screening.usual import Usual, UsualBand
from tierfed.util.arrays import Array
from tierfed.util.record import Record

ODD = 3.0
"""A band is odd once it is so many times as wide or as far off as those of the outer devices."""
WRONG = 20.0
"""A band is wrong once it is so many times as wide or as far off."""
QUIETER = 4.0
"""A band must be narrow by this further factor, since a machine at rest is far quieter than one at work."""
MOST_ALLOWANCE = 25.0
UNLABELLED_ALLOWANCE = 2.0
LIMIT_OVER_PEAK = 64.0
WRONG_DATA = "its data looks wrong: "
"""What stands before the cause, where a device declines a task or is passed over for one."""
FEWEST_PEERS = 2
CROWD = 9
"""Among so many devices, one hardly moves what is usual, and need not be left out of it."""
_FLAT = 1e-5
"""A standard deviation below this share of the usual one is float32's rounding."""
_SURELY_STUCK = 15.0
"""A column would hold one value by chance with a probability below `exp(-this)`."""


class Severity(IntEnum):
    """How grave a fault in a device's data is, which decides what is still used of it."""

    GLITCH = 1
    """A few samples are left out, and the rest count in full."""
    ODD = 2
    """The device trains, and is left out of norm statistics, ranges and thresholds."""
    WRONG = 3
    """Nothing from the device is used."""


class Finding(Record, frozen=True):
    """One thing that looks wrong with a device's data, with its cause in a user's words."""

    severity: Severity
    cause: str


def usual_of(surveys: Sequence[Survey]) -> Usual:
    """Return what is usual among these devices, in a way that a minority of faulty ones does not move."""
    bands = [
        _usual_band([level for level in levels if level])
        for levels in zip(*(survey.levels for survey in surveys), strict=True)
    ]
    mixes = [_mix(survey.classes) for survey in surveys]
    return Usual(
        bands=tuple(bands),
        classes=tuple(map(_short, np.median(mixes, axis=0))),
        limit=_short(LIMIT_OVER_PEAK * median(abs(survey.peak) for survey in surveys)),
    )


def examine_each(surveys: Mapping[str, Survey], expected: Usual | None, schema: Schema) -> dict[str, Finding | None]:
    """Compare each device with the others, or while those are too few with what is `expected`.

    What most devices have in common is the fleet's nature, and no fault.
    """
    shared = usual_of(list(surveys.values())) if len(surveys) >= CROWD else None
    findings = {}
    for name, survey in surveys.items():
        usual = shared or expected
        if not shared and len(surveys) > FEWEST_PEERS:
            usual = usual_of([other for other_name, other in surveys.items() if other_name != name])
        findings[name] = examine(survey, usual, schema)
    if 2 * sum(map(is_odd, findings.values())) > len(findings):
        return {name: examine(survey, None, schema) for name, survey in surveys.items()}
    return findings


def is_odd(finding: Finding | None) -> bool:
    """Say whether a finding is about the device's data as a whole."""
    return finding is not None and finding.severity >= Severity.ODD


def examine(survey: Survey, usual: Usual | None, schema: Schema) -> Finding | None:
    """Return the gravest thing that is wrong with a device's inputs, or None."""
    findings = list(_in_bands(survey, usual, schema)) if usual else []
    if survey.left_out:
        findings.append(Finding(Severity.GLITCH, _glitch_cause(survey, schema)))
    return max(findings, key=lambda finding: finding.severity, default=None)


def _in_bands(survey: Survey, usual: Usual, schema: Schema) -> Iterator[Finding]:
    """Yield a finding for each band that is stuck, too loud, too quiet or off centre."""
    louder, quieter = _allowances(survey, usual)
    for index, (level, band) in enumerate(zip(survey.levels, usual.bands, strict=True)):
        if not (level and band and band.wide):
            continue
        mean, std = level
        name = _band_name(index, schema)
        offset = abs(mean - band.centre) / max(band.wide, band.drift)
        is_flat = std <= _FLAT * max(band.spread, abs(mean) / 100)
        ratio = _about(std / (band.spread or band.wide))
        if is_flat and band.narrow and _is_surely_stuck(mean, survey.samples, band, schema):
            is_harmless = is_table(schema) and offset < WRONG
            cause = f"{name} is stuck at {_unscaled(mean, index, schema):.4g}"
            yield Finding(Severity.ODD if is_harmless else Severity.WRONG, cause)
        if severity := _severity(std / band.wide, louder):
            yield Finding(severity, f"{name} reads about {ratio} times the fleet's usual")
        severity = None if is_flat else _severity(band.narrow / std / QUIETER, quieter)
        if severity:
            yield Finding(severity, f"{name} reads about 1/{_about(band.spread / std)} of the fleet's usual")
        if severity := _severity(offset, louder):
            own, fleets = (_unscaled(value, index, schema) for value in (mean, band.centre))
            yield Finding(severity, f"{name} averages {own:.4g}, where the fleet's usual is {fleets:.4g}")


def _severity(excess: float, allowance: float) -> Severity | None:
    """Grade how far a band exceeds the usual, given the factor that its device's classes could explain."""
    if excess >= max(WRONG, 2 * ODD * allowance):
        return Severity.WRONG
    return Severity.ODD if excess >= ODD * allowance else None


def _allowances(survey: Survey, usual: Usual) -> tuple[float, float]:
    """Return by what factor the device's classes could make it louder than the fleet, and by what factor quieter.

    If each class reads alike on all devices, a device's mean square lies between the least and the greatest ratio
    of its class shares to the fleet's, times the fleet's mean square.
    """
    if not usual.classes:
        return UNLABELLED_ALLOWANCE, UNLABELLED_ALLOWANCE
    own = _mix(survey.classes)
    fleets = np.array(usual.classes)
    tiny = 1e-12
    louder = np.sqrt((own / (fleets + tiny)).max())
    quieter = np.sqrt((fleets / (own + tiny)).max())
    return float(np.clip(louder, 1, MOST_ALLOWANCE)), float(np.clip(quieter, 1, MOST_ALLOWANCE))


def _is_surely_stuck(value: float, samples: int, band: UsualBand, schema: Schema) -> bool:
    """Say whether a flat band is a fault, and no chance.

    A table's column may rest at one value because other values are rare. Cantelli's inequality bounds how rare.
    """
    if not is_table(schema):
        return True
    squared_gap = (value - band.centre) ** 2
    return samples * squared_gap / (squared_gap + band.spread**2) > _SURELY_STUCK


def _usual_band(levels: Sequence[tuple[float, float]]) -> UsualBand | None:
    """Summarise the devices' levels in one band. The outer devices are those at the quartiles."""
    if not levels:
        return None
    centre = median(mean for mean, _ in levels)
    offsets = sorted(abs(mean - centre) for mean, _ in levels)
    stds = sorted(std for _, std in levels)
    outer = (len(levels) - 1) // 4
    return UsualBand(
        centre=float(f"{centre:.7g}"),
        drift=_short(offsets[-1 - outer]),
        spread=_short(median(stds)),
        narrow=_short(stds[outer]),
        wide=_short(stds[-1 - outer]),
    )


def _mix(counts: Sequence[int]) -> Array:
    """Return each class's share of the samples."""
    return np.array(counts, np.float64) / max(sum(counts), 1)


def _glitch_cause(survey: Survey, schema: Schema) -> str:
    count = f"{survey.left_out:,} of its {survey.samples:,} samples {'is' if survey.left_out == 1 else 'are'} left out"
    if schema.task == "regression" and abs(survey.peak) < ODD * QUIETER:
        return f"{count}, for a target that is far from all others"
    channel = survey.peak_channel
    value = survey.peak * _at(schema.std, channel) + _at(schema.mean, channel)
    return f"{_channel_name(channel, schema)} has readings as far out as {value:.5g}; {count}"


def _band_name(band: int, schema: Schema) -> str:
    if band == count_bands(schema):
        return "the target"
    first, *others = channels_of(band, schema)
    if others:
        return f"the input from {_channel_name(first, schema)} to {_channel_name(others[-1], schema)}"
    return _channel_name(first, schema)


def _channel_name(channel: int, schema: Schema) -> str:
    if schema.columns and len(schema.columns) == schema.channels:
        return f"column {schema.columns[channel]}"
    return f"channel {channel}"


def _unscaled(value: float, band: int, schema: Schema) -> float:
    """Return a scaled value in the units of the band's first channel."""
    if band == count_bands(schema):
        return value * schema.target_std[0] + schema.target_mean[0]
    channel = channels_of(band, schema)[0]
    std = _at(schema.std, channel)
    reading = value * std + _at(schema.mean, channel)
    return 0.0 if abs(reading) < _FLAT * std else reading


def _at(values: tuple[float, ...], channel: int) -> float:
    """Return a channel's entry of a scaling that has one value for all channels, or one for each."""
    return values[channel if len(values) > 1 else 0]


def _about(ratio: float) -> str:
    """Format a ratio roughly: to two significant digits, or to one from 100 up."""
    digits = 1 if ratio >= 100 else 2
    rough = float(f"{ratio:.{digits}g}")
    return f"{rough:,.10g}"


def _short(value: float) -> float:
    """Round to four significant digits."""
    return float(f"{value:.4g}")
