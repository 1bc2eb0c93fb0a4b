"""Merging updates. An aggregator lives for one round, and also says which weights each device starts from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from tierfed.compression.codec import Sparse
from tierfed.submodels.extraction import Submodel
from tierfed.util.arrays import Array, Floats, Indices, Mask
from tierfed_broker.aggregation.broadcast import BroadcastWeights


@dataclass(frozen=True)
class Update:
    """A device's change to its tier's weights, checked and decoded."""

    device: str
    submodel: Submodel
    change: Sparse
    weight: float
    labels: Mask | None
    """The classes whose output rows the device holds, or None if it holds all."""
    scale: float = 1.0
    """A factor on the change that, unlike `weight`, does not enter the divisor."""
    stretch: float = 1.0
    """FedNova's effective steps. A coordinate's average is multiplied by the weighted mean of this over its holders."""
    means: tuple[Indices, Floats] | None = None
    """For FedGH, the classes that the device has, and each one's mean features."""
    within: float = 0.0
    """The device's vote on the clipping bound of differential privacy, if it clipped its own update."""


@dataclass(frozen=True)
class Partial:
    """A sum of several updates, from a child gateway or secure aggregation, as their mean and its divisors."""

    submodel: Submodel
    group: str
    """The tier of the devices behind it, or empty for all."""
    mean: Sparse
    divisors: Floats
    """For each coordinate, the total weight of the devices that hold it."""
    within: float = 0.0
    """The sum of those devices' votes on the clipping bound of differential privacy."""


Optimizer = Callable[[Floats, Mask], None]
"""A server optimizer. It turns each coordinate's mean change into its step, in place, where the mask is true."""


class Aggregator(Protocol):
    """A rule that turns one round's updates into the next model."""

    def start(self, device: str, submodel: Submodel) -> BroadcastWeights:
        """Return the weights that this device starts from: its slice of the model, as it receives it."""

    def add(self, update: Update) -> None:
        """Take in one device's update."""

    def add_partial(self, partial: Partial, weight: float, scale: float) -> None:
        """Take in a sum of updates. `weight` and `scale` act as those of an `Update` do."""

    def partials(self) -> dict[str, tuple[Array, Array]]:
        """Return the mean change and the divisors for each group of devices that is averaged alone, until `merge`."""

    def close(self) -> Mapping[str, str]:
        """End the round's intake, and return each device whose update is rejected, with the reason."""

    def merge(self, optimizer: Optimizer | None = None) -> Floats:
        """Return the new model, which takes the place of the sums. The old one is untouched."""

    def influence(self) -> dict[str, float]:
        """Return for each tier the sum of its updates' L2 norms, each times its weight in the average."""
