"""The census: how many samples of each class a fleet has, and how unevenly the classes lie over its devices."""

from dataclasses import dataclass

import numpy as np

from tierfed.errors import ProtocolError
from tierfed.heads.sampling import FEWEST_SUMMED
from tierfed.util.arrays import Array


@dataclass(frozen=True)
class Census:
    """Sums over one device's labels, or over those of several."""

    counts: Array
    """The samples of each class."""
    matches: float
    """The sum, over the samples, of the chance that another one from the same device has the same class."""
    summable: float
    """The samples whose device has enough of their class to send sums of it."""

    @classmethod
    def of_device(cls, counts: Array) -> "Census":
        counts = counts.astype(np.float64)
        matches = (counts * (counts - 1)).sum() / max(1.0, counts.sum() - 1)
        return cls(counts, float(matches), float(counts[counts >= FEWEST_SUMMED].sum()))

    @property
    def samples(self) -> float:
        return float(self.counts.sum())

    @property
    def skew(self) -> float:
        """How well a sample's device tells its class: from 0 in an even split, to 1 with one class on each device.

        This is Goodman and Kruskal's tau.
        """
        by_chance = float(np.square(self.counts / self.samples).sum())
        if by_chance >= 1:
            return 0.0
        return min(1.0, max(0.0, (self.matches / self.samples - by_chance) / (1 - by_chance)))

    def __add__(self, other: "Census") -> "Census":
        return Census.from_vector(self.vector() + other.vector())

    def scaled(self, factor: float) -> "Census":
        return Census.from_vector(factor * self.vector())

    def vector(self) -> Array:
        """Return the census as numbers that add up over devices."""
        return np.append(self.counts, [self.matches, self.summable])

    @classmethod
    def from_vector(cls, vector: Array) -> "Census":
        return cls(vector[:-2], float(vector[-2]), float(vector[-1]))

    def encode(self, is_one_device: bool = True) -> bytes:
        """Encode it as float32. One device sends only its counts, from which the rest follows."""
        return (self.counts if is_one_device else self.vector()).astype("<f4").tobytes()

    @staticmethod
    def size(classes: int, is_one_device: bool = True) -> int:
        return 4 * (classes if is_one_device else classes + 2)

    @classmethod
    def decode(cls, section: bytes, classes: int, is_one_device: bool = True) -> "Census":
        if len(section) != cls.size(classes, is_one_device):
            raise ProtocolError(f"the census does not have {classes} classes")
        values = np.frombuffer(section, "<f4").astype(np.float64)
        if not (np.isfinite(values).all() and (values >= 0).all() and values[:classes].any()):
            raise ProtocolError("the census has counts that are negative, not finite, or all zero")
        return cls.of_device(values) if is_one_device else cls.from_vector(values)
