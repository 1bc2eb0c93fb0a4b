"""Dense networks, for tables and short windows. They flatten any input, and have no norms."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from torch import nn

from tierfed_export.zoo.sizes import scaled


def mlp(width: float, *, input: Sequence[int], outputs: int, hidden: Sequence[int] = (128, 64)) -> nn.Module:
    """Build a multilayer perceptron with ReLUs, whose hidden layers follow the width."""
    return nn.Sequential(nn.Flatten(), *_stack(prod(input), *scaled(hidden, width), outputs))


def autoencoder(width: float, *, input: Sequence[int], hidden: Sequence[int] = (64,), code: int = 4) -> nn.Module:
    """Build a dense autoencoder. The code keeps its size at every width, since it decides what counts as normal."""
    sizes = [prod(input), *scaled(hidden, width), code]
    return nn.Sequential(nn.Flatten(), *_stack(*sizes), *_stack(*reversed(sizes)), nn.Unflatten(1, tuple(input)))


def _stack(*sizes: int) -> Sequence[nn.Module]:
    """Make dense layers of these sizes, with a ReLU between each two."""
    return [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())][:-1]
