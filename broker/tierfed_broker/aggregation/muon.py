"""The gateway's step in a gradient round: momentum, orthogonalised for each matrix as in Muon (Jordan et al., 2024).

A job has only as many of these steps as it has rounds, so each must move every direction and not only the steepest.
A step's size is a share of its tensor's own, whatever the gradient's, so one rate serves all models.
"""

from dataclasses import dataclass

import numpy as np

from tierfed.card import Model
from tierfed.submodels import slices
from tierfed.util.arrays import Array, Floats, Mask

MOMENTUM = 0.7
NOISE_FLOOR = 0.03
"""A direction whose singular value is below this share of the greatest is mostly noise, and is not raised in full."""
VECTOR_SIZE = 0.1
"""Biases, gains and shifts move as if this were their root mean square."""
LEAST_SIZE = 0.1
"""A matrix that starts at zero moves as if its root mean square were this, over the root of its inputs."""


@dataclass(frozen=True)
class Muon:
    """An optimizer for the partitioned average of a round's gradients. It leaves the head alone."""

    model: Model
    weights: Floats
    rate: float
    """The root mean square of a step, as a share of that of its tensor."""
    moments: dict[str, Floats]
    """The saved moments, which are updated in place."""

    def __call__(self, change: Array, active: Mask) -> Array:
        """Return the step of the `active` coordinates, given their mean descent direction."""
        momentum = self.moments.setdefault("muon.momentum", np.zeros(len(active), np.float32))
        momentum[active] = MOMENTUM * momentum[active] + (1 - MOMENTUM) * change
        ahead = np.zeros(len(active), np.float32)  # Nesterov's look ahead.
        ahead[active] = MOMENTUM * momentum[active] + (1 - MOMENTUM) * change
        step = np.zeros(len(active), np.float32)
        places = slices.tensor_places(self.model, self.model.tiers[0])
        for tensor in self.model.tensors:
            place = places[tensor.name]
            moves = ahead[place] != 0
            if tensor.name in (self.model.head or ()) or not moves.any():
                continue
            direction = ahead[place].astype(np.float64)
            size = VECTOR_SIZE
            if len(tensor.shape) > 1:
                matrix = direction.reshape(tensor.shape[0], -1)
                direction = _orthogonalised(matrix).ravel()
                size = max(_rms(self.weights[place]), LEAST_SIZE / matrix.shape[1] ** 0.5)
            step[place] = self.rate * size / _rms(direction[moves]) * direction
        return step[active]


def _orthogonalised(matrix: Array) -> Array:
    """Return the matrix with its singular values raised toward one."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    squares, directions = np.linalg.eigh(matrix @ matrix.T)
    singular = np.sqrt(np.maximum(squares, 0))
    raised: Array = (directions / (singular + NOISE_FLOOR * singular[-1])) @ (directions.T @ matrix)
    return raised


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
