"""A module's last sigmoid. Leaving it out gives logits, which losses, solved heads and int8 all need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SIGMOIDS = (torch.sigmoid, torch.sigmoid_, torch.special.expit, Tensor.sigmoid, Tensor.sigmoid_)


class WatchSigmoids(TorchFunctionMode):
    """A watcher of the sigmoids in one forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self._results: list[Tensor] = []
        self._version = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in _SIGMOIDS:
            self._results.append(result)
            self._version = result._version
        return result

    def call_that_gave(self, output: Tensor) -> int | None:
        """Return the number of the last call, if the output is its result or a view of that."""
        if not self._results:
            return None
        is_view = output.untyped_storage().data_ptr() == self._results[-1].untyped_storage().data_ptr()
        return len(self._results) - 1 if is_view and output._version == self._version else None


class SkipSigmoid(TorchFunctionMode):
    """A forward pass in which one call of a sigmoid, counted from 0, returns its argument."""

    def __init__(self, call: int) -> None:
        super().__init__()
        self._calls_left = call + 1

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SIGMOIDS:
            self._calls_left -= 1
            if not self._calls_left:
                return args[0] if args else kwargs["input"]
        return func(*args, **kwargs)
