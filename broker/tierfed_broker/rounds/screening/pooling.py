"""Pooling a round's norm statistics, activation ranges and scores, so that no one device can carry them off.

Each device's figure is set against those of the outer ones among the others. One whose survey showed nothing odd
has far more room, since a rare class may well be far louder than the rest.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tierfed.schema import Schema
from tierfed.scoring import Tally
from tierfed.screening.findings import Severity
from tierfed.training.norm_statistics import NormStatistics, pool_ranges
from tierfed.util.arrays import Array, Floats
from tierfed_broker.rounds.screening.suspects import Suspects

ROOM = 8.0
"""How many times the others' magnitude a device's activations may have."""
VOUCHED_ROOM = 200.0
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
    suspects: Suspects
    vouched: frozenset[str]
    """The devices whose surveys show nothing odd, and the child gateways, which bound their own devices."""
    counted: Mapping[str, float]
    """The most samples for which each device counts."""
    enabled: bool
    """Without screening, only the samples are capped."""

    def norms(self, found: Mapping[str, NormStatistics], last_resort: bool) -> NormStatistics | None:
        """With `last_resort`, odd devices count if there are no others."""
        names = self._sound(found, last_resort)
        if not names:
            return None
        centre = np.median([found[name].moments[0] for name in names], axis=0)
        moments = {name: found[name].moments.astype(np.float64) for name in names}
        sizes = {name: np.sqrt(variance + (mean - centre) ** 2) for name, (mean, variance) in moments.items()}
        pooled = None
        for name, others in self._others(sizes).items():
            excess = float((sizes[name] / others).max())
            if excess > self._room(name):
                self.suspects.name(name, f"its activations are about {excess:,.0f} times the fleet's usual")
                continue
            samples = int(min(found[name].samples, self.counted[name]))
            pooled = NormStatistics(samples, found[name].moments).pooled(pooled)
        return pooled

    def ranges(self, found: Mapping[str, Floats]) -> Floats | None:
        sizes = {name: np.abs(found[name]).max(axis=0) for name in self._sound(found, last_resort=True)}
        pooled = None
        for name, others in self._others(sizes).items():
            if (sizes[name] <= self._room(name) * others).all():
                pooled = pool_ranges(found[name], pooled)
        return pooled

    def tally(self, found: Mapping[str, Tally], schema: Schema, share: float) -> Tally:
        """No device's tally counts for more than `share` times the next largest."""
        if schema.task == "autoencoder":
            names = self._sound(found, last_resort=True)
        else:
            names = [name for name in found if self.suspects.severity(name) < Severity.WRONG]
        tallies = {name: found[name] for name in sorted(names) if found[name].count}
        tallies = {name: tallies[name] for name in self._plausible(tallies, schema)}
        counts = sorted(tally.count for name, tally in tallies.items() if self.counted[name] < np.inf)
        cap = share * max(counts[-2], _FEWEST_CAPPED) if share and len(counts) > 1 else np.inf
        for name, tally in tallies.items():
            if tally.count > cap and self.counted[name] < np.inf:
                tallies[name] = tally.scaled(cap / tally.count)
        return sum(tallies.values(), Tally())

    def _plausible(self, tallies: Mapping[str, Tally], schema: Schema) -> list[str]:
        """Return the devices whose errors, or whose thresholds, are of the same order as the others'."""
        if schema.has_classes:
            return list(tallies)
        sizes = {}
        for name, tally in tallies.items():
            score = tally.score(schema)
            sizes[name] = np.array([score.threshold or (score.rmse or 0.0) ** 2])
        plausible = []
        for name, others in self._others(sizes).items():
            excess = float((sizes[name] / others)[0])
            if excess > ERROR_ROOM:
                what = "anomaly scores" if schema.task == "autoencoder" else "squared errors"
                self.suspects.name(name, f"its {what} are about {excess:,.0f} times the fleet's usual")
            elif excess <= THRESHOLD_ROOM or schema.task != "autoencoder":
                plausible.append(name)
        return plausible

    def _sound(self, found: Mapping[str, object], last_resort: bool) -> list[str]:
        severities = {name: self.suspects.severity(name) for name in sorted(found)}
        sound = [name for name, severity in severities.items() if severity < Severity.ODD]
        if sound or not last_resort:
            return sound
        return [name for name, severity in severities.items() if severity < Severity.WRONG]

    def _room(self, name: str) -> float:
        return VOUCHED_ROOM if name in self.vouched else ROOM

    def _others(self, sizes: Mapping[str, Array]) -> dict[str, Array]:
        """Return for each device the sizes of the outer ones among the others, or infinity if there are none."""
        if len(sizes) < 2 or not self.enabled:
            return dict.fromkeys(sizes, np.array(np.inf))
        falling = -np.sort(-np.array(list(sizes.values()), np.float64), axis=0)
        outer = (len(sizes) - 2) // 4
        floor = max(_FLOOR * float(np.median(falling[outer + 1])), 1e-30)
        return {
            name: np.maximum(np.where(own >= falling[outer], falling[outer + 1], falling[outer]), floor)
            for name, own in sizes.items()
        }
