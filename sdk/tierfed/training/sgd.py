"""HeteroFL's local step: clip the gradient, then SGD with weight decay and fresh momentum."""

import numpy as np

from tierfed.protocol.messages import Task
from tierfed.util.arrays import Floats, Mask


class SGD:
    """A step has two halves, so that in split learning both sides can clip by their joint length."""

    def __init__(self, task: Task, start: Floats, fixed: Mask | None) -> None:
        self.weights = start.copy()
        self._task = task
        self._start = start
        self._velocity = np.zeros_like(start)
        self._decay = task.decay if fixed is None else np.float32(task.decay) * ~fixed

    def weigh(self, gradient: Floats) -> float:
        """Add the proximal term to the gradient, and return its squared length if that matters."""
        if self._task.proximal:
            pull = self.weights - self._start
            gradient += np.multiply(pull, self._task.proximal, out=pull)
        # einsum, unlike dot, starts no BLAS threads beside the limit that the user set.
        return float(np.einsum("i,i", gradient, gradient)) if self._task.clip else 0.0

    def step(self, gradient: Floats, squares: float) -> None:
        """It overwrites the gradient."""
        task = self._task
        velocity = self._velocity
        if task.clip and (size := squares**0.5) > task.clip:
            gradient *= task.clip / size
        velocity *= task.momentum
        velocity += gradient
        if task.decay:
            velocity += np.multiply(self.weights, self._decay, out=gradient)
        self.weights -= np.multiply(velocity, task.lr, out=gradient)
