"""A device's local step: clip the gradient, then SGD as in HeteroFL, or Adam. Moments start from zero in each task."""

from abc import ABC, abstractmethod
from math import sqrt
from typing import TYPE_CHECKING

import numpy as np

from tierfed.util.arrays import Floats, Mask, blocks

if TYPE_CHECKING:
    from tierfed.protocol.messages import Task

ADAM_BETA2 = 0.999
ADAM_EPSILON = 1e-8


class Optimizer(ABC):
    """Descends on a flat vector of weights, with the settings of a task.

    A step has two halves, `weigh` and `step`, so that in split learning both sides can clip by their joint L2 norm.
    It goes block by block, so that each vector passes through the processor's cache only once.
    """

    def __init__(self, task: "Task", start: Floats, fixed: Mask | None) -> None:
        """Start from a copy of `start`. Weight decay spares the weights that `fixed` marks."""
        self.weights = start.copy()
        self._task = task
        self._start = start
        self._fixed = fixed
        self._blocks = list(blocks(len(start)))
        self._steps = 0

    def weigh(self, gradient: Floats) -> float:
        """Add the proximal term to the gradient in place, and return its squared L2 norm, or 0 with clipping off."""
        if self._task.proximal:
            for block in self._blocks:
                pull = self.weights[block] - self._start[block]
                gradient[block] += np.multiply(pull, self._task.proximal, out=pull)
        # einsum, unlike dot, starts no BLAS threads beside the limit that the user set.
        return float(np.einsum("i,i", gradient, gradient)) if self._task.clip else 0.0

    def step(self, gradient: Floats, squares: float) -> None:
        """Clip the gradient by `squares`, the whole model's squared L2 norm, and take a step.

        This overwrites `gradient`.
        """
        norm = squares**0.5
        self._steps += 1
        for block in self._blocks:
            part = gradient[block]
            if 0 < self._task.clip < norm:
                part *= self._task.clip / norm
            self._descend(block, part)

    @abstractmethod
    def _descend(self, block: slice, gradient: Floats) -> None:
        """Move one block of the weights, with its `gradient` as scratch space."""

    def _decay(self, block: slice, out: Floats) -> Floats:
        """Write the block's weights times the weight decay into `out`, and return that."""
        np.multiply(self.weights[block], self._task.decay, out=out)
        if self._fixed is not None:
            out[self._fixed[block]] = 0
        return out


class SGD(Optimizer):
    """Stochastic gradient descent with momentum and weight decay, as `torch.optim.SGD` does it."""

    def __init__(self, task: "Task", start: Floats, fixed: Mask | None) -> None:
        super().__init__(task, start, fixed)
        self._velocity = np.zeros_like(start)

    def _descend(self, block: slice, gradient: Floats) -> None:
        task = self._task
        weights = self.weights[block]
        velocity = self._velocity[block]
        velocity *= task.momentum
        velocity += gradient
        if task.decay:
            velocity += self._decay(block, out=gradient)
        weights -= np.multiply(velocity, task.lr, out=gradient)


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015) with decoupled weight decay, as `torch.optim.AdamW` does it.

    Decay that went through the moments would move a weight that has no gradient, such as a row of a class that the
    device lacks, toward zero at the full rate.
    """

    def __init__(self, task: "Task", start: Floats, fixed: Mask | None) -> None:
        super().__init__(task, start, fixed)
        self._mean = np.zeros_like(start)
        self._mean_square = np.zeros_like(start)

    def _descend(self, block: slice, gradient: Floats) -> None:
        task = self._task
        weights = self.weights[block]
        mean = self._mean[block]
        mean_square = self._mean_square[block]
        mean *= task.momentum
        mean += (1 - task.momentum) * gradient
        np.square(gradient, out=gradient)
        mean_square *= task.beta2
        mean_square += np.multiply(gradient, 1 - task.beta2, out=gradient)
        if task.decay:
            weights -= np.multiply(self._decay(block, out=gradient), task.lr, out=gradient)

        spread = np.sqrt(mean_square, out=gradient)
        spread /= sqrt(1 - task.beta2**self._steps)
        spread += ADAM_EPSILON
        direction = np.divide(mean, spread, out=gradient)
        weights -= np.multiply(direction, task.lr / (1 - task.momentum**self._steps), out=gradient)


OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "adam": Adam}


def optimizer_for(task: "Task", start: Floats, fixed: Mask | None) -> Optimizer:
    """Return the optimizer that the task names."""
    return OPTIMIZERS[task.optimizer](task, start, fixed)
