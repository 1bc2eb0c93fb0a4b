"""Functions that the converter or TFLite Micro lacks, written in terms that both have."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tierfed_export.model.fourier.mode import name_of


def _power(input: Tensor, exponent: object) -> Tensor | None:
    """Raise to a fractional power, as some models do to compress a spectrum."""
    if not (isinstance(exponent, float) and exponent % 1):
        return None
    return input.sqrt() if exponent == 0.5 else (input.log() * exponent).exp()


def _matmul(input: Tensor, other: Tensor) -> Tensor | None:
    """Apply a matrix from the left, such as a filter bank, as a dense layer. TFLite Micro would copy its operands."""
    return (other.mT @ input.T).mT if input.ndim == 2 < other.ndim else None


def _conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve with a padding that is given by its name."""
    if padding == "valid":
        padding = 0
    elif padding == "same":
        spacing = dilation if isinstance(dilation, int) else dilation[0]
        padding, odd = divmod(spacing * (weight.shape[2] - 1), 2)
        if odd:
            input = functional.pad(input, (0, 1))
    return torch.conv1d(input, weight, bias, stride, padding, dilation, groups)


def _adaptive_max_pool1d(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    (length,) = [output_size] if isinstance(output_size, int) else output_size
    return _adaptive_max_pool2d(input.unsqueeze(-2), (1, length)).squeeze(-2)


def _adaptive_max_pool2d(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    """Pool by one fixed window if that fits, and otherwise take each window's maximum apart."""
    wanted = (output_size, output_size) if isinstance(output_size, int) else output_size
    sizes = [(length, count or length) for length, count in zip(input.shape[-2:], wanted, strict=True)]
    if all(length % count == 0 for length, count in sizes):
        return functional.max_pool2d(input, [length // count for length, count in sizes])
    for axis, (length, count) in zip((-2, -1), sizes, strict=True):
        spans = [(place * length // count, ceil((place + 1) * length / count)) for place in range(count)]
        input = torch.stack([input.narrow(axis, start, end - start).amax(axis) for start, end in spans], axis)
    return input


_SUBSTITUTES: dict[str, Callable[..., Tensor | None]] = {
    "adaptive_max_pool1d": _adaptive_max_pool1d,
    "adaptive_max_pool2d": _adaptive_max_pool2d,
    "conv1d": _conv1d,
    "matmul": _matmul,
    "pow": _power,
}
"""By the function's name. One that returns None leaves the call to torch."""


class Substitutes(TorchFunctionMode):
    """Inside this context, each function of `_SUBSTITUTES` runs in the place of torch's own."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        substitute = _SUBSTITUTES.get(name_of(func))
        result = substitute(*args, **kwargs) if substitute else None
        return func(*args, **kwargs) if result is None else result
