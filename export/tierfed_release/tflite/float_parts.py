"""Finding the parts of a model that int8 must leave in float: a fixed front end, and any later Fourier transform.

A spectrum's values span many orders of magnitude, which 8 bits cannot hold until their logarithm has been taken.
Nor can they hold the codes of categories, before a layer has looked those up.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from tierfed_export.model.fourier.mode import TRANSFORMS, name_of

_PRODUCTS = {"bmm", "conv1d", "conv2d", "einsum", "linear", "matmul", "mm", "rmatmul"}
_LOGARITHMS = {"log", "log1p", "log2", "log10"}


class _Signal(NamedTuple):
    """What is known of a tensor that depends on the sample."""

    layers: int = 0
    """The steps with weights that it has passed since the input, or since the last transform."""
    is_delicate: bool = False
    """Whether it comes of codes, of a transform, or of a product with fixed values that may stand for one."""


class FloatParts(TorchFunctionMode):
    """A watcher of one forward pass, which notes where each such part starts and ends."""

    def __init__(self, x: Tensor, weights: Iterable[Tensor], has_codes: bool) -> None:
        super().__init__()
        self.starts: list[Tensor] = []
        """The input of each transform that follows a layer. A front end starts with the model."""
        self.ends: list[Tensor] = []
        self._signals = WeakIdKeyDictionary({x: _Signal(0, has_codes)})
        self._weights = WeakIdKeyDictionary(dict.fromkeys(weights))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        results = _tensors(result)
        operands = _tensors((args, kwargs))
        has_weights = any(operand in self._weights for operand in operands)
        signals = [operand for operand in operands if operand in self._signals]
        if signals and results:
            signal = self._follow(name_of(func), signals, has_weights)
            self._signals.update(dict.fromkeys(results, signal))
        elif has_weights:
            self._weights.update(dict.fromkeys(results))
        return result

    def _follow(self, function: str, operands: list[Tensor], has_weights: bool) -> _Signal:
        """Describe a function's result, and note whether a part starts or ends at its operands."""
        known = [self._signals[operand] for operand in operands]
        layers = max(signal.layers for signal in known)
        is_delicate = any(signal.is_delicate for signal in known)
        if function in TRANSFORMS:
            if layers:
                self.starts += operands
            return _Signal(0, True)
        if function in _LOGARITHMS and is_delicate and layers == 1:  # That one layer was a filter bank.
            return _Signal(0, True)
        if has_weights and not any(operand.is_complex() for operand in operands):
            layers += 1
        if not layers:
            return _Signal(0, is_delicate or function in _PRODUCTS)
        for operand, signal in zip(operands, known, strict=True):
            if signal == _Signal(0, True) and not operand.is_complex():
                self.ends.append(operand)
        return _Signal(layers, is_delicate)


def _tensors(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
