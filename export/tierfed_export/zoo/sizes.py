"""What the zoo's models share."""

from collections.abc import Iterable, Sequence
from math import ceil

from torch import Tensor, nn

from tierfed.errors import UsageError


def scaled(sizes: Iterable[int], width: float) -> list[int]:
    """Multiply each size by the width, rounding up so that no layer is left without units."""
    return [ceil(size * width) for size in sizes]


def check_input(model: str, input: Sequence[int], *axes: str) -> None:
    """Refuse a `model.input` that does not have one size for each of these axes."""
    if len(input) != len(axes):
        raise UsageError(f"the zoo's {model} takes input = [{', '.join(axes)}], but model.input is {list(input)}")


def channels_first(input: Sequence[int], channels_last: bool) -> tuple[Sequence[int], list[nn.Module]]:
    """Return the input's shape as a convolution takes it, and the layers that a model needs to make it so."""
    return ((input[-1], *input[:-1]), [ChannelsFirst()]) if channels_last else (input, [])


class ChannelsFirst(nn.Module):
    """Moves each sample's last axis to the front."""

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(-1, 1)
