"""Following complex tensors through a forward pass, so that a trace records only real ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from tierfed.errors import UsageError
from tierfed_export.model.fourier.functions import fft, stft, unfold
from tierfed_export.model.fourier.transform import Parts

TRANSFORMS = {"stft", "fft_rfft", "fft_fft"}
_LINEAR = {
    *("getitem", "cat", "chunk", "clone", "contiguous", "detach", "flatten", "flip", "movedim", "mT", "narrow"),
    *("permute", "reshape", "select", "split", "squeeze", "stack", "swapaxes", "transpose", "unbind", "unflatten"),
    *("unsqueeze", "view", "add", "sub", "neg", "mean", "sum"),
}
"""These functions treat the real and the imaginary part alike."""
_TINY = 1e-30
"""It gives a magnitude of zero a gradient of zero, as in torch."""


def name_of(func: Any) -> str:
    """Name a torch function, a method, or the attribute that is being read."""
    name = getattr(func, "__name__", "")
    return str(func.__self__.__name__ if name == "__get__" else name).strip("_")


class RealArithmetic(TorchFunctionMode):
    """Inside this context, whatever real values come of a Fourier transform are computed without complex ones.

    The model still gets torch's own complex tensors, but only their shapes are used, and so a trace drops them.
    `values_at_once` bounds the size of an `stft`'s steps, for a batch whose size is known.
    """

    def __init__(self, values_at_once: int | None = None) -> None:
        super().__init__()
        self._parts = WeakIdKeyDictionary()
        self._transforms: dict[str, Callable[..., Parts]] = {
            "stft": partial(stft, values_at_once=values_at_once),
            "fft_rfft": partial(fft, onesided=True),
            "fft_fft": partial(fft, onesided=False),
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if _has_complex(args) or _has_complex(tuple(kwargs.values())):
            return self._on_complex(name, func, args, kwargs)
        if name in TRANSFORMS:
            parts = self._transforms[name](*args, **kwargs)
            return torch.stack(parts, -1) if kwargs.get("return_complex") is False else self._joined(parts)
        if name.endswith(("_window", "fftfreq")):
            return _as_constant(func, args, kwargs)
        if func is Tensor.unfold:
            return unfold(*args, **kwargs)
        if name == "view_as_complex":
            return self._joined(Parts(args[0][..., 0], args[0][..., 1]))
        if name == "complex":
            return self._joined(Parts(*args))
        if name.startswith("fft_") and not name.endswith("shift"):
            raise UsageError(f"uses fft.{name[4:]}, which is not supported; use stft, or fft.rfft along one axis")
        return func(*args, **kwargs)

    def _on_complex(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Compute a function that has a complex argument from that argument's parts."""
        if name in _LINEAR:
            return self._on_each_part(name, func, args, kwargs)
        if name in ("real", "imag"):
            return getattr(self._split(args[0]), name)
        if name in ("abs", "absolute"):
            real, imag = self._split(args[0])
            return (real * real + imag * imag + _TINY).sqrt()
        if name == "view_as_real":
            return torch.stack(self._split(args[0]), -1)
        if name == "conj":
            real, imag = self._split(args[0])
            return self._joined(Parts(real, -imag))
        if name == "square" or (name == "pow" and isinstance(args[-1], int | float) and args[-1] == 2):
            return self._joined(self._split(args[0]).times(self._split(args[0])))
        if name in ("mul", "rmul"):
            return self._joined(self._split(args[0]).times(self._split(args[1])))
        if name in ("div", "truediv") and not _has_complex(args[1]):
            return self._joined(Parts(*(part / args[1] for part in self._split(args[0]))))
        result = func(*args, **kwargs)
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            raise UsageError(
                f"uses {name.replace('fft_', 'fft.')} on complex numbers, which is not supported; "
                "go on from the spectrum's abs(), real or imag"
            )
        return result

    def _on_each_part(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a linear function once for the real parts of its operands, and once for the imaginary ones."""
        operands = 2 if name in ("add", "sub") else 1
        results = []
        for part in range(2):
            own = tree_map(lambda operand, part=part: self._split(operand)[part], args[:operands])
            results.append(func(*own, *args[operands:], **kwargs))
        return tree_map(lambda real, imag: self._joined(Parts(real, imag)), *results)

    def _joined(self, parts: Parts) -> Tensor:
        """Make the complex tensor that stands for these parts."""
        whole = torch.empty(torch.broadcast_shapes(parts.real.shape, parts.imag.shape), dtype=torch.complex64)
        self._parts[whole] = parts
        return whole

    def _split(self, operand: Tensor | complex) -> Parts:
        """Return the parts of a tensor or a number, which may be real."""
        if not isinstance(operand, Tensor):
            return Parts(torch.tensor(float(operand.real)), torch.tensor(float(operand.imag)))
        if not operand.is_complex():
            return Parts(operand, torch.zeros_like(operand))
        if operand not in self._parts:
            raise UsageError("holds complex numbers of its own; keep their real and imaginary parts in two tensors")
        parts: Parts = self._parts[operand]
        return parts


def _as_constant(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Call a function that takes no tensors, so that a trace holds its values and not its formula."""
    with _disable_current_modes():
        values = func(*args, **kwargs).numpy()
    return torch.tensor(values)


def _has_complex(value: object) -> bool:
    """Say whether a value is complex, or is a list that holds one."""
    if isinstance(value, Tensor):
        with torch._C.DisableTorchFunction():  # Otherwise the question would pass through every other mode.
            return value.is_complex()
    return any(map(_has_complex, value)) if isinstance(value, list | tuple) else isinstance(value, complex)
