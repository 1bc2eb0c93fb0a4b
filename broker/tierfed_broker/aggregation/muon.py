"""The gateway's step in a gradient round: momentum, orthogonalised for each matrix as in Muon (Jordan et al., 2024).

A job has only as many of these steps as it has rounds, so each must move every direction and not only the steepest.
A step's size is a share of its tensor's own, whatever the gradient's, so one rate serves all models.
"""

from dataclasses import dataclass
from math import ceil, sqrt

import numpy as np

from tierfed.card import Model
from tierfed.submodels import slices
from tierfed.util.arrays import Floats, Mask, blocks

MOMENTUM = 0.7
NOISE_FLOOR = 0.03
"""A direction whose singular value is below this share of the greatest is mostly noise, and is not raised in full."""
VECTOR_SIZE = 0.1
"""Biases, gains and shifts move as if this were their root mean square."""
LEAST_SIZE = 0.1
"""A matrix that starts at zero moves as if its root mean square were this, over the root of its inputs."""
MOST_ROWS = 1024
"""A matrix that is larger both ways is orthogonalised in bands, since the cost grows with the cube of its rows."""
_COLUMNS = 512
"""So many columns of a matrix are multiplied at a time, which keeps the temporary arrays small."""


@dataclass(frozen=True)
class Muon:
    """An optimizer for the partitioned average of a round's gradients. It leaves the head alone."""

    model: Model
    weights: Floats
    rate: float
    """The root mean square of a step, as a share of that of its tensor."""
    moments: dict[str, Floats]
    """The saved moments, which are updated in place."""

    def __call__(self, change: Floats, active: Mask) -> None:
        """Turn the mean descent direction of the `active` coordinates into their step."""
        self._look_ahead(change, active)
        places = slices.tensor_places(self.model, self.model.tiers[0])
        for tensor in self.model.tensors:
            direction = change[places[tensor.name]]
            moves = direction != 0
            if tensor.name in (self.model.head or ()) or not moves.any():
                direction[:] = 0
                continue
            size = VECTOR_SIZE
            if len(tensor.shape) > 1:
                matrix = direction.reshape(tensor.shape[0], -1)
                wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
                for band in np.array_split(wide, ceil(len(wide) / MOST_ROWS)):
                    _orthogonalise(band)
                rms = sqrt(_squares(self.weights[places[tensor.name]]) / tensor.size)
                size = max(rms, LEAST_SIZE / sqrt(matrix.shape[1]))
            direction *= np.float64(self.rate * size / sqrt(_squares(direction, moves) / np.count_nonzero(moves)))

    def _look_ahead(self, change: Floats, active: Mask) -> None:
        """Update the momentum, and put Nesterov's look ahead in place of the change."""
        momentum = self.moments.setdefault("muon.momentum", np.zeros(len(active), np.float32))
        for block in blocks(len(change)):
            fresh = (1 - MOMENTUM) * change[block]
            np.copyto(momentum[block], MOMENTUM * momentum[block] + fresh, where=active[block])
            change[block] = np.where(active[block], MOMENTUM * momentum[block] + fresh, 0)


def _orthogonalise(wide: Floats) -> None:
    """Raise the singular values of a matrix toward one, in place. It has no more rows than columns."""
    columns = np.array_split(wide, ceil(wide.shape[1] / _COLUMNS), axis=1)
    gram = np.zeros((len(wide), len(wide)))
    for part in columns:
        precise = part.astype(np.float64)
        gram += precise @ precise.T
    if not gram.any():
        return
    squares, directions = np.linalg.eigh(gram)
    singular = np.sqrt(np.maximum(squares, 0))
    np.matmul(directions / (singular + NOISE_FLOOR * singular[-1]), directions.T, out=gram)
    for part in columns:
        part[:] = gram @ part


def _squares(values: Floats, counted: Mask | None = None) -> float:
    """Return the sum of the squares of the values that are counted, or by default of all."""
    total = 0.0
    for block in blocks(len(values)):
        total += np.square(values[block], dtype=np.float64).sum(where=True if counted is None else counted[block])
    return total
