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
    """The classes whose rows it holds, if not all."""
    scale: float = 1.0
    """Multiplies the change, and not its place in the divisor."""
    stretch: float = 1.0
    """The average is multiplied by the weighted mean of its holders' values of this."""
    means: tuple[Indices, Floats] | None = None
    """For FedGH, the classes that it has, and each one's mean features."""
    within: float = 0.0
    """Its vote on the bound of differential privacy, if it clipped itself."""


@dataclass(frozen=True)
class Partial:
    """A child gateway's sums, or those of secure aggregation, as their mean and their divisors."""

    submodel: Submodel
    group: str
    """The tier of the devices behind it, or empty for all."""
    mean: Sparse
    divisors: Floats
    within: float = 0.0


Optimizer = Callable[[Array, Mask], Array]
"""From the average change of the coordinates that someone held, and which those are, to their step."""


class Aggregator(Protocol):
    def start(self, device: str, submodel: Submodel) -> BroadcastWeights:
        """The common model's slice, as this device receives it."""

    def add(self, update: Update) -> None: ...

    def add_partial(self, partial: Partial, weight: float, scale: float) -> None: ...

    def partials(self) -> dict[str, tuple[Array, Array]]:
        """For each group of devices that is averaged alone, the mean change and the divisors."""

    def close(self) -> Mapping[str, str]:
        """End the round's intake, and return each device whose update is rejected, with the reason."""

    def merge(self, optimizer: Optimizer | None = None) -> Floats:
        """The new model. The old one is untouched, so a round that fails costs nothing."""

    def influence(self) -> dict[str, float]:
        """For each tier, the lengths of its updates, times their weights in the average."""
