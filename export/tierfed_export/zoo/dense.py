"""Dense networks, for tables and short windows. They flatten any input, and have no norms."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from tierfed_export.zoo.sizes import scaled


def mlp(
    width: float,
    *,
    input: Sequence[int],
    outputs: int,
    categories: Sequence[int] = (),
    hidden: Sequence[int] = (128, 64),
) -> nn.Module:
    """Build a multilayer perceptron with ReLUs, whose hidden layers follow the width.

    `categories` has the number of codes for each value of a sample, or 0 for a number. Codes are made one-hot.
    """
    if not any(categories):
        return nn.Sequential(nn.Flatten(), *_stack(prod(input), *scaled(hidden, width), outputs))
    features = sum(max(size, 1) for size in categories)
    return nn.Sequential(OneHot(categories), *_stack(features, *scaled(hidden, width), outputs))


class OneHot(nn.Module):
    """A first layer that flattens each sample, and puts a 1 among 0s in the place of each code."""

    def __init__(self, sizes: Sequence[int]) -> None:
        """`sizes` has the number of codes for each value of a sample, or 0 for a number."""
        super().__init__()
        self.sizes = tuple(sizes)

    def forward(self, x: Tensor) -> Tensor:
        expanded: Tensor = one_hot_places(x.flatten(1), self.sizes)
        return expanded


@wrap_torch_function(lambda x, sizes: (x,))
def one_hot_places(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Do the work of `OneHot` on flat samples. Export sees this as one call, which the C client can run."""
    sources = [place for place, size in enumerate(sizes) for _ in range(max(size, 1))]
    codes = [code for size in sizes for code in range(max(size, 1))]
    of_codes = torch.tensor([1.0 if sizes[place] else 0.0 for place in sources])
    values = x.index_select(1, torch.tensor(sources))
    matches = (values == torch.tensor(codes, dtype=x.dtype)).float()
    return matches * of_codes + values * (1 - of_codes)


def autoencoder(width: float, *, input: Sequence[int], hidden: Sequence[int] = (64,), code: int = 4) -> nn.Module:
    """Build a dense autoencoder. The code keeps its size at every width, since it decides what counts as normal."""
    sizes = [prod(input), *scaled(hidden, width), code]
    return nn.Sequential(nn.Flatten(), *_stack(*sizes), *_stack(*reversed(sizes)), nn.Unflatten(1, tuple(input)))


def _stack(*sizes: int) -> Sequence[nn.Module]:
    """Make dense layers of these sizes, with a ReLU between each two."""
    return [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())][:-1]
