"""HeteroFL's local step: clip the gradient, then SGD with weight decay and fresh momentum."""

from typing import Protocol

import numpy as np

from tierfed.util.arrays import Floats, Mask


class SGDSettings(Protocol):
    """The settings that `SGD` reads. A task from the gateway has them all."""

    @property
    def lr(self) -> float:
        """The learning rate."""

    @property
    def momentum(self) -> float:
        """The share of the velocity that carries over to the next step."""

    @property
    def decay(self) -> float:
        """The weight decay."""

    @property
    def clip(self) -> float:
        """The largest L2 norm of a gradient. Zero switches clipping off."""

    @property
    def proximal(self) -> float:
        """FedProx's mu, which pulls the weights toward those that training started from."""


class SGD:
    """Stochastic gradient descent on a flat vector of weights.

    A step has two halves, `weigh` and `step`, so that in split learning both sides can clip by their joint L2 norm.
    """

    def __init__(self, settings: SGDSettings, start: Floats, fixed: Mask | None) -> None:
        """Start from a copy of `start`. Weight decay spares the weights that `fixed` marks."""
        self.weights = start.copy()
        self._settings = settings
        self._start = start
        self._velocity = np.zeros_like(start)
        self._decay: float | Floats = settings.decay
        if fixed is not None:
            self._decay = np.where(fixed, np.float32(0), np.float32(settings.decay))

    def weigh(self, gradient: Floats) -> float:
        """Add the proximal term to the gradient in place, and return its squared L2 norm, or 0 with clipping off."""
        if self._settings.proximal:
            pull = self.weights - self._start
            gradient += np.multiply(pull, self._settings.proximal, out=pull)
        # einsum, unlike dot, starts no BLAS threads beside the limit that the user set.
        return float(np.einsum("i,i", gradient, gradient)) if self._settings.clip else 0.0

    def step(self, gradient: Floats, squares: float) -> None:
        """Clip the gradient by `squares`, the whole model's squared L2 norm, and take a step.

        This overwrites `gradient`.
        """
        settings = self._settings
        velocity = self._velocity
        if settings.clip:
            norm = squares**0.5
            if norm > settings.clip:
                gradient *= settings.clip / norm
        velocity *= settings.momentum
        velocity += gradient
        if settings.decay:
            velocity += np.multiply(self.weights, self._decay, out=gradient)
        self.weights -= np.multiply(velocity, settings.lr, out=gradient)
