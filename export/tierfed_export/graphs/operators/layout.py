"""Operators that make, move or select values without computing on them."""

from collections.abc import Sequence

import numpy as np

from tierfed_export.graphs.builder import Builder, Sizes, Value, grows
from tierfed_export.graphs.operators.registry import Unsupported, rule

RESHAPES = (
    "view",
    "_unsafe_view",
    "squeeze",
    "unsqueeze",
    "alias",
    "clone",
    "detach",
    "lift_fresh_copy",
)


@rule(*RESHAPES)
def _reshape(g: Builder, out: Value, x: Value, *_: object) -> Value:
    return g.reshape(x, out.shape)


@rule("permute")
def _permute(g: Builder, out: Value, x: Value, order: Sizes) -> Value:
    return g.transpose(x, [axis % x.rank for axis in order])


@rule("expand")
def _expand(g: Builder, out: Value, x: Value, _: Sizes) -> Value:
    if x.shape == out.shape:
        return x
    before = (1,) * (out.rank - x.rank) + x.shape
    return g.op("Expand", x, g.sizes([1 if a == b else b for a, b in zip(before, out.shape, strict=True)]))


@rule("copy")
def _copy(g: Builder, out: Value, _: Value, source: Value) -> Value:
    return _expand(g, out, g.cast(source, out.dtype), out.shape)


@rule("cat")
def _concatenate(g: Builder, out: Value, parts: Sequence[Value], axis: int = 0) -> Value:
    return g.op("Concat", *(g.cast(part, out.dtype) for part in parts), axis=axis)


@rule("split_with_sizes")
def _split(g: Builder, out: Value, x: Value, sizes: Sizes, axis: int = 0) -> list[Value]:
    if len(set(sizes)) == 1:
        return g.ops("Split", len(sizes), x, axis=axis, num_outputs=len(sizes))
    return g.ops("Split", len(sizes), x, g.sizes(sizes), axis=axis)


def _length(shape: Sizes, axis: int) -> int:
    """Return the length of an axis that is to be sliced, which must not be the batch axis."""
    if grows(shape[axis]):
        raise Unsupported("a part of the batch")
    return shape[axis]


@rule("slice")
def _slice(
    g: Builder, out: Value, x: Value, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    if x.shape == out.shape:
        return x
    start, end, step = slice(start, end, step).indices(_length(x.shape, axis))
    return g.op("Slice", x, *(g.ints([number]) for number in (start, end, axis, step)))


@rule("slice_backward")
def _slice_backward(
    g: Builder, out: Value, gradient: Value, _: Sizes, axis: int, start: int, end: int, step: int
) -> Value:
    if gradient.shape == out.shape:
        return gradient
    length = _length(out.shape, axis)
    kept = gradient.shape[axis]
    sources = np.full(length, kept)  # Positions outside the slice read a zero that is appended.
    sources[start:end:step] = np.arange(kept)
    along = np.eye(out.rank, dtype=int)[axis]
    if step == 1:
        before = int(sources.argmin())
        return g.pad(gradient, (along * before).tolist(), (along * (length - kept - before)).tolist())
    return g.op("Gather", g.pad(gradient, [0] * out.rank, along.tolist()), g.ints(sources), axis=axis)


@rule("select")
def _select(g: Builder, out: Value, x: Value, axis: int, index: int) -> Value:
    if index != 0:  # The first entry is in the same place at any batch size.
        index %= _length(x.shape, axis)
    return g.op("Gather", x, g.ints(index), axis=axis)


@rule("select_backward")
def _select_backward(g: Builder, out: Value, gradient: Value, sizes: Sizes, axis: int, index: int) -> Value:
    shape = list(out.shape)
    index = index % out.shape[axis]
    shape[axis] = 1
    return _slice_backward(g, out, g.reshape(gradient, shape), sizes, axis, index, index + 1, 1)


@rule("constant_pad_nd")
def _pad(g: Builder, out: Value, x: Value, pads: Sizes, fill: float = 0.0) -> Value:
    pads = [*pads, *[0] * (2 * x.rank - len(pads))]
    return g.pad(x, pads[-2::-2], pads[::-2], fill)


@rule("flip")
def _flip(g: Builder, out: Value, x: Value, axes: Sizes) -> Value:
    starts, ends, steps = (g.ints([number] * len(axes)) for number in (-1, -(2**31), -1))
    return g.op("Slice", x, starts, ends, g.ints(axes), steps)


@rule("arange")
def _range(g: Builder, out: Value, *bounds: float) -> Value:
    if len(bounds) == 1:
        bounds = (0, *bounds)
    if len(bounds) == 2:
        bounds = (*bounds, 1)
    start, end, step = bounds
    dtype = "float32" if out.dtype.startswith("float") else "int64"
    numbers = g.op("Range", *(g.number(bound, dtype) for bound in (start, end, step)))
    return g.cast(Value(numbers.name, dtype=dtype), out.dtype)


@rule("full", "full_like", "fill")
def _full(g: Builder, out: Value, _: object, fill: Value | float) -> Value:
    if isinstance(fill, Value):
        return g.op("Expand", g.cast(fill, out.dtype), g.sizes(out.shape))
    return g.full(out.shape, fill, out.dtype)


@rule("scalar_tensor")
def _scalar(g: Builder, out: Value, number: float) -> Value:
    return g.number(number, out.dtype)
