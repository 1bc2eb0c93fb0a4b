"""Error feedback: what compression left unsent, kept by the whole model's coordinates so that slices can change."""

from dataclasses import dataclass, field

import numpy as np

from tierfed.util.arrays import Floats, Indices


@dataclass(frozen=True)
class Residual:
    """Values at some of the whole model's coordinates: an error-feedback residual, or a device's own weights."""

    coordinates: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    values: Floats = field(default_factory=lambda: np.zeros(0, np.float32))
    tier: str = ""
    """The tier whose own weights it belongs to. It is empty for the shared model."""

    def owed_to(self, tier: str) -> "Residual":
        """Return this residual if it is that tier's, and else an empty one: it means nothing to another model."""
        return self if tier == self.tier else Residual(tier=tier)

    def at(self, coordinates: Indices) -> Floats:
        """Return the values at a slice's coordinates, with zero where there is none."""
        if np.array_equal(coordinates, self.coordinates):
            return self.values
        _, in_slice, in_residual = np.intersect1d(
            coordinates, self.coordinates, assume_unique=True, return_indices=True
        )
        values = np.zeros(len(coordinates), np.float32)
        values[in_slice] = self.values[in_residual]
        return values

    def replaced(self, coordinates: Indices, values: Floats) -> "Residual":
        """Return a copy with a slice's values replaced. Those outside it wait until the device holds them again."""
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
