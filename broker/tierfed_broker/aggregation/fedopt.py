"""Server optimizers: FedAvgM, and FedAdagrad, FedAdam and FedYogi (Reddi et al., ICLR 2021), with no bias correction.

A coordinate that nobody held keeps its weight and its moments. Given a zero instead, it would drift on its momentum,
and its next real step would be too large.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tierfed.job.tables.server import ServerTable
from tierfed.util.arrays import Array, Floats, Mask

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

    def __call__(self, change: Array, active: Mask) -> Array:
        """Return the step of the `active` coordinates, given their mean change."""
        settings = self.settings
        name = settings.optimizer
        if name == "sgd":
            return (settings.lr or 1.0) * change
        beta1 = self._beta1
        momentum = self._moment("momentum", len(active))
        if name == "fedavgm":
            momentum[active] = beta1 * momentum[active] + change
            return (settings.lr or 1.0) * momentum[active]
        momentum[active] = beta1 * momentum[active] + (1 - beta1) * change
        variance = self._moment("variance", len(active))
        variance[active] = np.maximum(0, _VARIANCES[name](variance[active], change**2, settings.beta2))
        step: Array = (settings.lr or ADAPTIVE_LR) * momentum[active] / (np.sqrt(variance[active]) + settings.eps)
        return step

    @property
    def _beta1(self) -> float:
        if self.settings.beta1 is not None:
            return self.settings.beta1
        return 0.0 if self.settings.optimizer == "fedadagrad" else 0.9

    def _moment(self, kind: str, length: int) -> Floats:
        return self.moments.setdefault(f"{self.settings.optimizer}.{kind}", np.zeros(length, np.float32))
