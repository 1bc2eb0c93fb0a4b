"""Error feedback: what compression left unsent, kept by the whole model's coordinates so that slices can change."""

from dataclasses import dataclass, field

import numpy as np

from tierfed.util.arrays import Floats, Indices


@dataclass(frozen=True)
class Residual:
    coordinates: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    values: Floats = field(default_factory=lambda: np.zeros(0, np.float32))
    tier: str = ""
    """The tier whose own weights it is owed to, if not the shared model."""

    def owed_to(self, tier: str) -> "Residual":
        """What was left over from one model means nothing to another."""
        return self if tier == self.tier else Residual(tier=tier)

    def at(self, coordinates: Indices) -> Floats:
        """What is owed for a slice."""
        if np.array_equal(coordinates, self.coordinates):
            return self.values
        _, theirs, ours = np.intersect1d(coordinates, self.coordinates, assume_unique=True, return_indices=True)
        values = np.zeros(len(coordinates), np.float32)
        values[theirs] = self.values[ours]
        return values

    def replaced(self, coordinates: Indices, values: Floats) -> "Residual":
        """With a slice's values replaced. What is owed outside it waits until the device holds that again."""
        if np.array_equal(coordinates, self.coordinates):
            return Residual(self.coordinates, values, self.tier)
        if not len(self.coordinates):
            return Residual(coordinates, values, self.tier)
        outside = np.isin(self.coordinates, coordinates, invert=True)
        return Residual(
            np.concatenate([coordinates, self.coordinates[outside]]),
            np.concatenate([values, self.values[outside]]),
            self.tier,
        )
