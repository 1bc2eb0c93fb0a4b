"""Functions that a trace records in other terms. The checks run torch's own, so each is proved at every export."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from tierfed_export.model import attention, recurrent
from tierfed_export.model.weight_norm import weight_norm


def _group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    grouped = x.reshape(len(x), num_groups, -1)
    x = functional.layer_norm(grouped, grouped.shape[2:], eps=eps).view(x.shape)
    by_channel = (-1, *[1] * (x.ndim - 2))
    if weight is not None:
        x = x * weight.view(by_channel)
    if bias is not None:
        x = x + bias.view(by_channel)
    return x


def _instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **_: object) -> Tensor:
    return _group_norm(x, x.shape[1], weight, bias, eps)


def _rms_norm(x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Tensor:
    power = x.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    if eps is None:
        eps = torch.finfo(x.dtype).eps
    x = x * (power + eps).rsqrt()
    return x if weight is None else x * weight


def _interpolate(x: Tensor, size: Any, scale_factor: Any, mode: str, **options: Any) -> Tensor:
    """Resize by a few weighted look-ups along each axis, since each mode is linear and treats the axes apart."""
    resize = partial(functional.interpolate, size=size, scale_factor=scale_factor, mode=mode, **options)
    shape = x.shape[2:]
    for axis, length in enumerate(shape):
        with _disable_current_modes():
            sources, shares = _taps(resize, shape, axis, nearest=mode.startswith("nearest"))
            factor = sources.shape[1] // length
            repeats = sources.equal(torch.arange(length).repeat_interleave(factor)[None])
            shares = shares.view(*shares.shape, *[1] * (len(shape) - axis - 1))
            terms = [(row.clone(), share.clone()) for row, share in zip(sources, shares, strict=True)]
        if repeats:
            x = x.repeat_interleave(factor, 2 + axis)
        else:
            x = reduce(torch.add, (x.index_select(2 + axis, row) * share for row, share in terms))
    return x


def _taps(resize: Callable[[Tensor], Tensor], shape: Sequence[int], axis: int, nearest: bool) -> tuple[Tensor, Tensor]:
    """Find each position's sources and their shares, `[taps, positions]`, by resizing a ramp or an identity matrix."""
    length = shape[axis]
    lines = torch.arange(length).float()[None] if nearest else torch.eye(length)
    planes = lines.view(1, -1, *(length if at == axis else 1 for at in range(len(shape)))).expand(1, -1, *shape)
    resized = resize(planes)[0].movedim(1 + axis, 1)
    lines = resized.reshape(*resized.shape[:2], -1)[..., 0]
    if nearest:
        return lines.long(), torch.ones_like(lines)
    sources = lines.abs().topk(int(lines.count_nonzero(0).max()), 0).indices
    return sources, lines.gather(0, sources)


def _pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pad a tensor. Any mode but a constant becomes a look-up along each axis."""
    if mode == "constant":
        return functional.pad(x, pad, mode, value)
    for at in range(len(pad) // 2):
        with _disable_current_modes():
            ramp = torch.arange(x.shape[-1 - at]).float()[None]
            sources = functional.pad(ramp, pad[2 * at :][:2], mode)[0].long()
        x = x.index_select(-1 - at, sources)
    return x


def _adaptive_average(x: Tensor, output_size: Any) -> Tensor:
    """Pool a tensor that is laid out plainly. With its channels last in memory, torch would set raw strides."""
    return functional.adaptive_avg_pool2d(x.contiguous(), output_size)


def _vector_norm(x: Tensor, order: float = 2, axes: Any = None, keep: bool = False, **_: object) -> Tensor:
    if abs(order) == torch.inf:
        return (torch.amax if order > 0 else torch.amin)(x.abs(), axes or [], keep)
    return x.abs().pow(order).sum(axes, keep).pow(1 / order)


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    x = x.reshape(*[1] * (len(counts) - x.ndim), *x.shape)
    for axis, count in enumerate(counts):
        x = x.unsqueeze(axis).expand(*x.shape[:axis], count, *x.shape[axis:]).flatten(axis, axis + 1)
    return x


def _empty(shape: Sequence[int], dtype: torch.dtype | None = None, **_: object) -> Tensor:
    return torch.zeros(shape, dtype=dtype)


def _filled(value: int, shape: Sequence[int], dtype: torch.dtype | None = None, **_: object) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    return torch.full(shape, bool(value) if dtype == torch.bool else value, dtype=dtype)


def _log_softmax_backward(gradient: Tensor, output: Tensor, axis: int, _dtype: object) -> Tensor:
    return gradient - output.exp() * gradient.sum(axis, keepdim=True)


_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch._weight_norm: weight_norm,
    functional.adaptive_avg_pool2d: _adaptive_average,
    functional.group_norm: _group_norm,
    functional.instance_norm: _instance_norm,
    functional.interpolate: _interpolate,
    functional.pad: _pad,
    functional.rms_norm: _rms_norm,
    functional.scaled_dot_product_attention: attention.attend,
    **{function: partial(recurrent.one_layer, kind) for function, kind in recurrent.KINDS.items()},
}

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.empty.memory_format: _empty,
    torch.ops.aten.empty_like.default: lambda x, dtype=None, **_: _empty(x.shape, dtype or x.dtype),
    torch.ops.aten.new_empty.default: lambda x, shape, dtype=None, **_: _empty(shape, dtype or x.dtype),
    torch.ops.aten.linalg_vector_norm.default: _vector_norm,
    torch.ops.aten.repeat.default: _repeat,
    # Nearly every model has these, and torch's own forms of them load SymPy.
    torch.ops.aten.zeros.default: partial(_filled, 0),
    torch.ops.aten.ones.default: partial(_filled, 1),
    torch.ops.aten._log_softmax_backward_data.default: _log_softmax_backward,
}


class Rewrites(TorchFunctionMode):
    """Inside this context, the functions of `_FUNCTIONS` run in the terms that a trace can record."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _FUNCTIONS.get(func, func)(*args, **kwargs or {})


@contextmanager
def masks_as_given(module: nn.Module) -> Iterator[None]:
    """Tell torch's Transformer stacks whether their masks are causal.

    Unless told, they read a mask's values to find out, which no trace can.
    """

    def tell(layer: nn.Module, args: Any, kwargs: Any) -> Any:
        call = signature(layer.forward).bind(*args, **kwargs)
        for hint in call.signature.parameters.keys() & {"is_causal", "tgt_is_causal"}:
            call.arguments[hint] = bool(call.arguments.get(hint))
        return call.args, call.kwargs

    with ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.TransformerEncoder | nn.TransformerDecoder):
                hooks.enter_context(layer.register_forward_pre_hook(tell, with_kwargs=True))
        yield
