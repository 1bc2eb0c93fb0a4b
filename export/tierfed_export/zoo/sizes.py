"""What the zoo's models share."""

from collections.abc import Iterable, Sequence
from math import ceil

from tierfed.errors import UsageError


def scaled(sizes: Iterable[int], width: float) -> list[int]:
    """Multiply each size by the width, rounding up so that no layer is left without units."""
    return [ceil(size * width) for size in sizes]


def check_input(model: str, input: Sequence[int], *axes: str) -> None:
    """Refuse a `model.input` that does not have one size for each of these axes."""
    if len(input) != len(axes):
        raise UsageError(f"the zoo's {model} takes input = [{', '.join(axes)}], but model.input is {list(input)}")
