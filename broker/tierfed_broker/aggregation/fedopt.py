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
_VARIANCES: dict[str, Callable[[Array, Array, float], Array]] = {
    "fedadagrad": lambda old, squared, _: old + squared,
    "fedadam": lambda old, squared, beta: beta * old + (1 - beta) * squared,
    "fedyogi": lambda old, squared, beta: old - (1 - beta) * squared * np.sign(old - squared),
}


@dataclass(frozen=True)
class ServerOptimizer:
    settings: ServerTable
    moments: dict[str, Floats]
    """Updated in place. Each optimizer has its own, so that a job can change from one to another."""

    def __call__(self, change: Array, active: Mask) -> Array:
        settings = self.settings
        name = self.settings.optimizer
        if name == "sgd":
            return (settings.lr or 1.0) * change
        beta = (0.0 if name == "fedadagrad" else 0.9) if settings.beta1 is None else settings.beta1
        momentum = self._moment("momentum", len(active))
        momentum[active] = beta * momentum[active] + (change if name == "fedavgm" else (1 - beta) * change)
        if name == "fedavgm":
            return (settings.lr or 1.0) * momentum[active]
        variance = self._moment("variance", len(active))
        variance[active] = np.maximum(0, _VARIANCES[name](variance[active], change**2, settings.beta2))
        step: Array = (settings.lr or ADAPTIVE_LR) * momentum[active] / (np.sqrt(variance[active]) + settings.eps)
        return step

    def _moment(self, kind: str, length: int) -> Floats:
        return self.moments.setdefault(f"{self.settings.optimizer}.{kind}", np.zeros(length, np.float32))
