"""A device's local step: clip the gradient, then SGD as in HeteroFL, or Adam. Moments start from zero in each task."""

from abc import ABC, abstractmethod
from math import sqrt
from typing import TYPE_CHECKING

import numpy as np

from tierfed.util.arrays import Floats, Mask

if TYPE_CHECKING:
    from tierfed.protocol.messages import Task

ADAM_BETA2 = 0.999
ADAM_EPSILON = 1e-8


class Optimizer(ABC):
    """Descends on a flat vector of weights, with the settings of a task.

    A step has two halves, `weigh` and `step`, so that in split learning both sides can clip by their joint L2 norm.
    """

    def __init__(self, task: "Task", start: Floats, fixed: Mask | None) -> None:
        """Start from a copy of `start`. Weight decay spares the weights that `fixed` marks."""
        self.weights = start.copy()
        self._task = task
        self._start = start
        self._decay: float | Floats = task.decay
        if fixed is not None:
            self._decay = np.where(fixed, np.float32(0), np.float32(task.decay))

    def weigh(self, gradient: Floats) -> float:
        """Add the proximal term to the gradient in place, and return its squared L2 norm, or 0 with clipping off."""
        if self._task.proximal:
            pull = self.weights - self._start
            gradient += np.multiply(pull, self._task.proximal, out=pull)
        # einsum, unlike dot, starts no BLAS threads beside the limit that the user set.
        return float(np.einsum("i,i", gradient, gradient)) if self._task.clip else 0.0

    def step(self, gradient: Floats, squares: float) -> None:
        """Clip the gradient by `squares`, the whole model's squared L2 norm, and take a step.

        This overwrites `gradient`.
        """
        norm = squares**0.5
        if 0 < self._task.clip < norm:
            gradient *= self._task.clip / norm
        self._descend(gradient)

    @abstractmethod
    def _descend(self, gradient: Floats) -> None:
        """Move the weights, with `gradient` as scratch space."""


class SGD(Optimizer):
    """Stochastic gradient descent with momentum and weight decay, as `torch.optim.SGD` does it."""

    def __init__(self, task: "Task", start: Floats, fixed: Mask | None) -> None:
        super().__init__(task, start, fixed)
        self._velocity = np.zeros_like(start)

    def _descend(self, gradient: Floats) -> None:
        task = self._task
        velocity = self._velocity
        velocity *= task.momentum
        velocity += gradient
        if task.decay:
            velocity += np.multiply(self.weights, self._decay, out=gradient)
        self.weights -= np.multiply(velocity, task.lr, out=gradient)


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015) with decoupled weight decay, as `torch.optim.AdamW` does it.

    Decay that went through the moments would move a weight that has no gradient, such as a row of a class that the
    device lacks, toward zero at the full rate.
    """

    def __init__(self, task: "Task", start: Floats, fixed: Mask | None) -> None:
        super().__init__(task, start, fixed)
        self._mean = np.zeros_like(start)
        self._mean_square = np.zeros_like(start)
        self._steps = 0

    def _descend(self, gradient: Floats) -> None:
        task = self._task
        self._steps += 1
        self._mean *= task.momentum
        self._mean += (1 - task.momentum) * gradient
        np.square(gradient, out=gradient)
        self._mean_square *= task.beta2
        self._mean_square += np.multiply(gradient, 1 - task.beta2, out=gradient)
        if task.decay:
            np.multiply(self.weights, self._decay, out=gradient)
            self.weights -= np.multiply(gradient, task.lr, out=gradient)

        spread = np.sqrt(self._mean_square, out=gradient)
        spread /= sqrt(1 - task.beta2**self._steps)
        spread += ADAM_EPSILON
        direction = np.divide(self._mean, spread, out=gradient)
        self.weights -= np.multiply(direction, task.lr / (1 - task.momentum**self._steps), out=gradient)


OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "adam": Adam}


def optimizer_for(task: "Task", start: Floats, fixed: Mask | None) -> Optimizer:
    """Return the optimizer that the task names."""
    return OPTIMIZERS[task.optimizer](task, start, fixed)
