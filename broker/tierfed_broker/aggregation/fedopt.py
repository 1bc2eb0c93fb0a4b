"""Server optimizers: FedAvgM, and FedAdagrad, FedAdam and FedYogi (Reddi et al., ICLR 2021), with no bias correction.

A coordinate that nobody held keeps its weight and its moments. Given a zero instead, it would drift on its momentum,
and its next real step would be too large.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tierfed.job.tables.server import ServerTable
from tierfed.util.arrays import Array, Floats, Indices, Mask, blocks

ADAPTIVE_LR = 0.01
"""The default learning rate of FedAdagrad, FedAdam and FedYogi."""
_VARIANCES: dict[str, Callable[[Array, Array, float], Array]] = {
    "fedadagrad": lambda old, squared, _: old + squared,
    "fedadam": lambda old, squared, beta: beta * old + (1 - beta) * squared,
    "fedyogi": lambda old, squared, beta: old - (1 - beta) * squared * np.sign(old - squared),
}
"""Each adaptive optimizer's new second moment, from the old one, the squared change and beta2."""


@dataclass(frozen=True)
class ServerOptimizer:
    """The job's server optimizer, which treats a round's mean change as a pseudo-gradient."""

    settings: ServerTable
    moments: dict[str, Floats]
    """The saved moments, updated in place. Each optimizer has its own, so that a job can switch between them."""

    def __call__(self, change: Floats, active: Mask) -> None:
        """Turn the mean change of the `active` coordinates into their step."""
        if self.settings.optimizer == "sgd":
            if self.settings.lr:
                change *= self.settings.lr
            return
        for block in blocks(len(change)):
            places = block.start + np.flatnonzero(active[block])
            change[places] = self._step(change[places], places, len(change))

    def _step(self, change: Floats, places: Indices, length: int) -> Array:
        """Return the step of these coordinates, and update their moments."""
        settings = self.settings
        name = settings.optimizer
        beta1 = self._beta1
        momentum = self._moment("momentum", length)
        if name == "fedavgm":
            momentum[places] = beta1 * momentum[places] + change
            return (settings.lr or 1.0) * momentum[places]
        momentum[places] = beta1 * momentum[places] + (1 - beta1) * change
        variance = self._moment("variance", length)
        variance[places] = np.maximum(0, _VARIANCES[name](variance[places], change**2, settings.beta2))
        step: Array = (settings.lr or ADAPTIVE_LR) * momentum[places] / (np.sqrt(variance[places]) + settings.eps)
        return step

    @property
    def _beta1(self) -> float:
        if self.settings.beta1 is not None:
            return self.settings.beta1
        return 0.0 if self.settings.optimizer == "fedadagrad" else 0.9

    def _moment(self, kind: str, length: int) -> Floats:
        name = f"{self.settings.optimizer}.{kind}"
        if name not in self.moments:
            self.moments[name] = np.zeros(length, np.float32)
        return self.moments[name]
