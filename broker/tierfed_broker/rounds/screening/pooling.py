"""Pooling a round's statistics, feature sums, activation ranges and scores, so that no one device can carry them off.

Each device's figure is set against the upper quartile of the others' figures. One whose survey showed nothing odd
has far more room, since a rare class may well be far louder than the rest.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from tierfed.heads.census import Census
from tierfed.heads.features import FeatureSums
from tierfed.heads.fit import FitSums
from tierfed.schema import Schema
from tierfed.scoring import Tally
from tierfed.screening.findings import Severity
from tierfed.training.norm_statistics import NormStatistics, pool_ranges
from tierfed.util.arrays import Array, Floats
from tierfed_broker.rounds.screening.feature_bounds import bounded
from tierfed_broker.rounds.screening.suspects import Suspects

ROOM = 8.0
"""How many times the others' magnitude a device's activations may have."""
VOUCHED_ROOM = 200.0
"""What takes the place of `ROOM` for a device that is vouched for."""
THRESHOLD_ROOM = 4.0
"""How many times the others' threshold a device's may be, and still count toward the fleet's."""
ERROR_ROOM = 100.0
"""How many times the others' squared error a device may have before it is named."""
_FEWEST_CAPPED = 16
"""A tally is capped as if the next largest had at least so many samples, since few are held out by chance."""
_FLOOR = 0.05
"""A unit that is nearly silent elsewhere is measured against this share of a typical one."""


@dataclass(frozen=True)
class Pooling:
    """The pooling of one round's figures, which leaves out the devices that are suspect or far from the rest."""

    suspects: Suspects
    vouched: frozenset[str]
    """The devices whose surveys show nothing odd, and the child gateways, which bound their own devices."""
    counted: Mapping[str, float]
    """The most samples for which each device counts."""
    enabled: bool
    """Whether screening is on. Without it, only the samples are capped."""

    def norms(self, by_device: Mapping[str, NormStatistics], last_resort: bool) -> NormStatistics | None:
        """Pool the devices' batch-norm statistics. With `last_resort`, odd devices count if there are no others."""
        names = self._sound(by_device, last_resort)
        if not names:
            return None
        centre = np.median([by_device[name].moments[0] for name in names], axis=0)
        moments = {name: by_device[name].moments.astype(np.float64) for name in names}
        sizes = {name: np.sqrt(variance + (mean - centre) ** 2) for name, (mean, variance) in moments.items()}
        pooled = None
        for name, others in self._others(sizes).items():
            excess = float((sizes[name] / others).max())
            if excess > self._room(name):
                self.suspects.name(name, f"its activations are about {excess:,.0f} times the fleet's usual")
                continue
            samples = int(min(by_device[name].samples, self.counted[name]))
            pooled = NormStatistics(samples, by_device[name].moments).pooled(pooled)
        return pooled

    def census(self, by_device: Mapping[str, Census], reported: Mapping[str, float]) -> Census | None:
        """Add up the devices' counts. None counts for more samples than it has reported, or than it may."""
        parts = []
        for name, census in sorted(by_device.items()):
            if self.suspects.severity(name) < Severity.WRONG:
                parts.append(census.scaled(min(1.0, min(reported[name], self.counted[name]) / census.samples)))
        return reduce(add, parts) if parts else None

    def features(self, by_device: Mapping[str, FeatureSums]) -> FeatureSums | None:
        """Pool the sums of the devices' features.

        A device whose features are far larger than the others' counts for so much less that it cannot swamp the
        covariance. It is not left out, since it may be the only one that has some class.
        """
        sound = {name: by_device[name] for name in self._sound(by_device, last_resort=True)}
        if not sound:
            return None
        factors = self._shares({name: sums.samples for name, sums in sound.items()})
        if self.enabled:
            sound = bounded(sound)
        sizes = {name: np.array([sums.magnitude]) for name, sums in sound.items()}
        for name, others in self._others(sizes).items():
            excess = float((sizes[name] / others)[0])
            if excess > ROOM:
                factors[name] /= excess**2
        return reduce(add, (sums.scaled(factors[name]) for name, sums in sound.items()))

    def fit(self, by_device: Mapping[str, FitSums]) -> FitSums | None:
        """Add up how well a head fits the devices' samples."""
        sound = {name: by_device[name] for name in self._sound(by_device, last_resort=True)}
        factors = self._shares({name: fit.samples for name, fit in sound.items()})
        return reduce(add, (fit.scaled(factors[name]) for name, fit in sound.items())) if sound else None

    def _shares(self, samples: Mapping[str, float]) -> dict[str, float]:
        """Return the factor on each device's sums that keeps it within the samples for which it counts."""
        return {name: min(1.0, self.counted[name] / count) for name, count in samples.items()}

    def ranges(self, by_device: Mapping[str, Floats]) -> Floats | None:
        """Pool the ranges of the devices' activations."""
        sizes = {name: np.abs(by_device[name]).max(axis=0) for name in self._sound(by_device, last_resort=True)}
        pooled = None
        for name, others in self._others(sizes).items():
            if (sizes[name] <= self._room(name) * others).all():
                pooled = pool_ranges(by_device[name], pooled)
        return pooled

    def tally(self, by_device: Mapping[str, Tally], schema: Schema, share: float) -> Tally:
        """Add up the devices' tallies. None counts for more than `share` times the next largest."""
        if schema.task == "autoencoder":
            names = self._sound(by_device, last_resort=True)
        else:
            names = [name for name in by_device if self.suspects.severity(name) < Severity.WRONG]
        tallies = {name: by_device[name] for name in sorted(names) if by_device[name].count}
        tallies = {name: tallies[name] for name in self._plausible(tallies, schema)}
        limited = {name: tally for name, tally in tallies.items() if self.counted[name] < np.inf}
        if share and len(limited) > 1:
            second_largest = sorted(tally.count for tally in limited.values())[-2]
            cap = share * max(second_largest, _FEWEST_CAPPED)
            for name, tally in limited.items():
                if tally.count > cap:
                    tallies[name] = tally.scaled(cap / tally.count)
        return sum(tallies.values(), Tally())

    def _plausible(self, tallies: Mapping[str, Tally], schema: Schema) -> list[str]:
        """Return the devices whose errors, or whose thresholds, are of the same order as the others'."""
        if schema.has_classes or schema.task == "multi-label":
            return list(tallies)
        sizes = {}
        for name, tally in tallies.items():
            score = tally.score(schema)
            squared_error = (score.rmse or 0.0) ** 2
            sizes[name] = np.array([score.threshold or squared_error])
        plausible = []
        for name, others in self._others(sizes).items():
            excess = float((sizes[name] / others)[0])
            if excess > ERROR_ROOM:
                what = "anomaly scores" if schema.task == "autoencoder" else "squared errors"
                self.suspects.name(name, f"its {what} are about {excess:,.0f} times the fleet's usual")
            elif excess <= THRESHOLD_ROOM or schema.task != "autoencoder":
                plausible.append(name)
        return plausible

    def _sound(self, by_device: Mapping[str, object], last_resort: bool) -> list[str]:
        """Return the devices that are not odd. If there are none, `last_resort` takes all that are not wrong."""
        severities = {name: self.suspects.severity(name) for name in sorted(by_device)}
        sound = [name for name, severity in severities.items() if severity < Severity.ODD]
        if sound or not last_resort:
            return sound
        return [name for name, severity in severities.items() if severity < Severity.WRONG]

    def _room(self, name: str) -> float:
        return VOUCHED_ROOM if name in self.vouched else ROOM

    def _others(self, sizes: Mapping[str, Array]) -> dict[str, Array]:
        """Return for each device the upper quartile of the others' sizes, or infinity if there is no comparing."""
        if len(sizes) < 2 or not self.enabled:
            return dict.fromkeys(sizes, np.array(np.inf))
        descending = -np.sort(-np.array(list(sizes.values()), np.float64), axis=0)
        rank = (len(sizes) - 2) // 4
        quartile = descending[rank]
        next_lower = descending[rank + 1]  # It moves up to that rank when a size at or above the quartile is left out.
        floor = max(_FLOOR * float(np.median(next_lower)), 1e-30)
        return {name: np.maximum(np.where(own >= quartile, next_lower, quartile), floor) for name, own in sizes.items()}
