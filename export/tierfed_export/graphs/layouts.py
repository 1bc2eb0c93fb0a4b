"""Working out the shapes and strides of an operator's results by torch's compiled kernels.

Torch's own way, for tensors without data, is written in Python and loads SymPy. It remains for whatever has no answer
here, and so it still words every error.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.node import map_aggregate
from torch.utils._mode_utils import no_dispatch

from tierfed_export.graphs.builder import BATCH, grows

_BATCHES = (2, 3)
_MOST_VALUES = 500_000
"""A larger tensor is not worth a real run."""
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}


class Layout(NamedTuple):
    """All that there is to know of a tensor without data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def without_data(self) -> Tensor:
        """Make a tensor of this layout on the meta device. Call it where no dispatch mode is at work."""
        empty = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        if not self.offset:
            return empty
        return empty.new_empty(self.offset + empty.untyped_storage().nbytes()).as_strided(*self[:3])


Layouts = Layout | list[Layout | None]


def result_layouts(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Layouts | None:
    """Give the layouts of a call's results, if they are quickly found."""
    if func.namespace != "aten" or _NEED_VALUES.intersection(func.tags) or torch.Tag.inplace_view in func.tags:
        return None
    if layouts := _batch_norm_layouts(func, args):
        return layouts
    try:
        with no_dispatch(), torch._C.DisableTorchFunction():
            if func.is_view:
                return cast(Layouts, _run(func, args, kwargs, _without_data))
            small, large = (_run(func, args, kwargs, partial(_shrunk, batch)) for batch in _BATCHES)
        if isinstance(small, Layout):
            return _grown(small, large)
        return [first and _grown(first, second) for first, second in zip(small, large, strict=True)]
    except Exception:  # Torch's own way then gives the result, or says why there is none.
        return None


def _run(func: OpOverload, args: Any, kwargs: dict[str, Any], convert: Callable[[Any], Any]) -> Any:
    converted: Any = map_aggregate((args, kwargs), convert)
    result = func(*converted[0], **converted[1])
    if isinstance(result, Tensor):
        return _layout(result)
    return [None if part is None else _layout(part) for part in result]


def _layout(result: Tensor) -> Layout:
    if result.is_complex() or result.layout != torch.strided:
        raise ValueError("a layout does not describe it in full")
    return Layout.of(result)


def _without_data(value: Any) -> Any:
    return Layout.of(value).without_data() if isinstance(value, Tensor) else value


def _shrunk(batch: int, value: Any) -> Any:
    """Give what an argument would be with a small batch. A tensor becomes a real one, of zeros."""
    if isinstance(value, Tensor):
        shape = [_at(batch, size) for size in value.shape]
        strides = [_at(batch, stride) for stride in value.stride()]
        if prod(shape) > _MOST_VALUES:
            raise ValueError("too large")
        last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        return torch.zeros(last + 1, dtype=value.dtype).as_strided(shape, strides)
    if isinstance(value, torch.device) and value.type != "cpu":
        raise ValueError("a layout has no device")
    if isinstance(value, int) and not grows(value) and abs(value) > BATCH // 8:
        raise ValueError("it may follow the batch in some other way")
    return _at(batch, value)


def _at(batch: int, number: Any) -> Any:
    return number // BATCH * batch if grows(number) else number


def _grown(small: Layout, large: Layout) -> Layout:
    """Give the layout at the full batch from those at two small ones. Each number must be fixed, or in proportion."""

    def number(first: int, second: int) -> int:
        if first == second:
            return first
        if first * _BATCHES[1] != second * _BATCHES[0]:
            raise ValueError("out of proportion")
        return first // _BATCHES[0] * BATCH

    shape = tuple(number(*sizes) for sizes in zip(small.shape, large.shape, strict=True))
    strides = tuple(number(*strides) for strides in zip(small.strides, large.strides, strict=True))
    return Layout(shape, strides, number(small.offset, large.offset), small.dtype)


def _batch_norm_layouts(func: OpOverload, args: Any) -> list[Layout | None] | None:
    """Give the layouts of a plain batch norm's results, whatever its size. Torch's own way is slowest on these."""
    if func is not torch.ops.aten.native_batch_norm.default or not args[0].is_contiguous() or 1 in args[0].shape:
        return None
    x, *_, is_training, _momentum, _eps = args
    statistic = Layout((x.shape[1] if is_training else 0,), (1,), 0, x.dtype)
    return [Layout.of(x)._replace(offset=0), statistic, statistic]
