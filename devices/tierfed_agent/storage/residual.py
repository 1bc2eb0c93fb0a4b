"""Error feedback: what compression left unsent, kept by the whole model's coordinates so that slices can change."""

from dataclasses import dataclass, field

import numpy as np

from tierfed.submodels.runs import Runs
from tierfed.util.arrays import Array, Floats, Indices


@dataclass(frozen=True)
class Residual:
    """Values at some of the whole model's coordinates: an error-feedback residual, or a device's own weights."""

    runs: Runs = field(default_factory=Runs)
    values: Floats = field(default_factory=lambda: np.zeros(0, np.float32))
    """The values are never changed in place, since the saved state knows them by their identity."""
    tier: str = ""
    """The tier whose own weights it belongs to. It is empty for the shared model."""

    @staticmethod
    def of(coordinates: Array, values: Floats, tier: str = "") -> "Residual":
        """Make a residual from distinct coordinates in any order."""
        if (coordinates[1:] > coordinates[:-1]).all():
            return Residual(Runs.of(coordinates), values, tier)
        order = np.argsort(coordinates, kind="stable")
        return Residual(Runs.of(coordinates[order]), values[order], tier)

    @property
    def coordinates(self) -> Indices:
        """The coordinate of each value, which takes twice the memory of the values."""
        return self.runs.coordinates()

    def owed_to(self, tier: str) -> "Residual":
        """Return this residual if it is that tier's, and else an empty one: it means nothing to another model."""
        return self if tier == self.tier else Residual(tier=tier)

    def add_to(self, vector: Floats, runs: Runs) -> None:
        """Add the values that it has in a slice to that slice's vector."""
        if runs == self.runs:
            vector += self.values
        elif len(self.values):
            addends = np.zeros_like(vector)
            self.copy_to(addends, runs)
            vector += addends

    def copy_to(self, vector: Floats, runs: Runs) -> None:
        """Put the values that it has in a slice into that slice's vector."""
        is_wanted = self.runs.among(runs)
        vector[runs.among(self.runs)] = self.values if is_wanted.all() else self.values[is_wanted]

    def replaced(self, runs: Runs, values: Floats) -> "Residual":
        """Return a copy with a slice's values replaced. Those outside it wait until the device holds them again."""
        if runs == self.runs:
            return Residual(self.runs, values, self.tier)
        both = self.runs | runs
        if both == runs:
            return Residual(runs, values, self.tier)
        joined = np.empty(len(both), np.float32)
        joined[both.among(self.runs)] = self.values
        joined[both.among(runs)] = values
        return Residual(both, joined, self.tier)
