"""Max and average pooling, and their gradients. ATen gives 1-D pooling as 2-D with a height of one."""

from functools import partial
from itertools import accumulate
from math import prod

import numpy as np

from tierfed_export.graphs.builder import Builder, Sizes, Value
from tierfed_export.graphs.operators.registry import Unsupported, rule
from tierfed_export.graphs.operators.windows import Windows, adaptive, average, sliding, spread, window_places


def _pair(sizes: Sizes) -> list[int]:
    """Return a setting for both axes, which torch may give as one number."""
    return [sizes[0], sizes[-1]]


def _pool(g: Builder, kind: str, x: Value, out: Value, windows: list[Windows], **extra: int) -> list[Value]:
    """Write ONNX's `MaxPool` or `AveragePool`. Max pooling gives the indices as a second result."""
    if x.shape[-2] == 1 and x.rank == 4:
        x = g.reshape(x, [*x.shape[:2], x.shape[3]])
        windows = windows[1:]
    elif x.rank == 3:
        x = g.reshape(x, [x.shape[0], 1, *x.shape[1:]])
    shape = [*x.shape[:2], *(along.count for along in windows)]
    attributes = {
        "kernel_shape": [along.kernel for along in windows],
        "strides": [along.stride for along in windows],
        "pads": [along.padding for along in windows] + [along.overhang for along in windows],
    }
    if kind == "MaxPool":
        attributes["dilations"] = [along.dilation for along in windows]
    results = g.ops(kind, 2 if kind == "MaxPool" else 1, x, **attributes, **extra)
    if kind == "MaxPool":
        if prod(along.kernel for along in windows) == 4 and not any(attributes["pads"]):
            results[1] = _first_maxima(g, x, windows)
        g.pooled[results[1].name] = g.unreshaped(x), results[0]
    return [g.reshape(result.shaped(shape), out.shape) for result in results]


def _first_maxima(g: Builder, x: Value, windows: list[Windows]) -> Value:
    """Compute MaxPool's indices, which onnxruntime finds four times as slowly.

    The planes come last, to make long runs.
    """
    planes = prod(x.shape[:2])
    area = prod(x.shape[2:])
    starts, taps = window_places(g, windows)
    columns = g.transpose(g.reshape(x, [planes, area]), [1, 0])
    seen = (g.op("Gather", columns, g.op("Add", starts, g.number(tap, "int32"))) for tap in taps)
    *so_far, largest = accumulate(seen, partial(g.op, "Max"))
    of_planes = g.op("Range", *(g.number(bound, "int32") for bound in (0, planes * area, area)))
    places = g.op("Add", g.reshape(starts, [*starts.shape, 1]), of_planes)
    for earlier, step in zip(so_far, np.diff(taps).tolist(), strict=True):
        passed = g.cast(Value(g.op("Less", earlier, largest).name, dtype="bool"), "int32")
        places = g.op("Add", places, passed if step == 1 else g.op("Mul", passed, g.number(step, "int32")))
    return g.cast(g.transpose(places.shaped([*starts.shape, planes]), [1, 0]), "int64")


def _sliding(
    x: Value, out: Value, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)
) -> list[Windows]:
    """Describe a pooling's windows along the last two axes."""
    sizes = (x.shape[-2:], out.shape[-2:], *map(_pair, (kernel, stride or kernel, padding, dilation)))
    return [Windows(*along) for along in zip(*sizes, strict=True)]


def _tiles(x: Value, out: Value) -> list[Windows] | None:
    """Return adaptive pooling's windows, if they are equal and do not overlap."""
    kernel, rest = np.divmod(x.shape[-2:], out.shape[-2:])
    return None if rest.any() else _sliding(x, out, kernel.tolist(), (), (0,))


@rule("max_pool2d_with_indices")
def _max_pool(
    g: Builder,
    out: Value,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    _ceil: bool = False,
) -> list[Value]:
    """Write a max pooling.

    Its indices are ONNX's, which count through the whole tensor. Only the gradient reads them.
    """
    return _pool(g, "MaxPool", x, out, _sliding(x, out, kernel, stride, padding, dilation))


def _unpool(g: Builder, gradient: Value, indices: Value, shape: Sizes, overlap: bool) -> Value:
    """Send each window's gradient to the position of its maximum."""
    if not overlap:  # The indices say where each value goes, so the kernel only has to give a plane its size.
        windows = prod(gradient.shape[-2:])
        area = prod(shape[-2:])
        gradient, indices = (g.reshape(value, [1, prod(shape[:-2]), windows]) for value in (gradient, indices))
        return g.reshape(g.op("MaxUnpool", gradient, indices, kernel_shape=[area - windows + 1], strides=[1]), shape)
    pooled = prod(gradient.shape)
    whole = prod(shape)
    gradient, indices = (g.reshape(value, [pooled]) for value in (gradient, indices))
    return g.reshape(g.op("ScatterElements", g.full([whole], 0), indices, gradient, reduction="add"), shape)


@rule("max_pool2d_with_indices_backward")
def _max_pool_backward(
    g: Builder,
    out: Value,
    gradient: Value,
    x: Value,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    _ceil: bool,
    indices: Value,
) -> Value:
    windows = _sliding(x, gradient, kernel, stride, padding, dilation)
    return _unpool(g, gradient, indices, x.shape, any(along.reach > along.stride for along in windows))


def _side_by_side(x: Value, out: Value) -> dict[int, list[int]]:
    """List, for each axis, the positions that lay adaptive windows end to end, each filled up to the longest."""
    positions = {}
    for axis in (-2, -1):
        spans = [span for span, _ in adaptive(x.shape[axis], out.shape[axis])]
        longest = max(map(len, spans))
        positions[axis] = [span[min(index, len(span) - 1)] for span in spans for index in range(longest)]
    return positions


@rule("adaptive_max_pool2d")
def _adaptive_max_pool(g: Builder, out: Value, x: Value, _: Sizes) -> list[Value]:
    if tiles := _tiles(x, out):
        return _pool(g, "MaxPool", x, out, tiles)
    shape = list(x.shape)
    for axis, positions in _side_by_side(x, out).items():
        shape[axis] = len(positions)
        x = g.op("Gather", x, g.ints(positions), axis=axis).shaped(shape)
    return _adaptive_max_pool(g, out, x, _)


@rule("adaptive_max_pool2d_backward")
def _adaptive_max_pool_backward(g: Builder, out: Value, gradient: Value, x: Value, indices: Value) -> Value:
    if _tiles(x, gradient):
        return _unpool(g, gradient, indices, x.shape, overlap=False)
    laid_out = _side_by_side(x, gradient)
    gradient = _unpool(g, gradient, indices, [*x.shape[:-2], *map(len, laid_out.values())], overlap=False)
    for axis, positions in laid_out.items():
        gradient = spread(g, gradient, axis, [(range(at, at + 1), 1) for at in positions], x.shape[axis])
    return gradient


@rule("avg_pool2d")
def _average_pool(
    g: Builder,
    out: Value,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    if divisor:
        raise Unsupported("divisor_override")
    windows = _sliding(x, out, kernel, stride, padding)
    if not ceil:
        return _pool(g, "AveragePool", x, out, windows, count_include_pad=int(count_padding))[0]
    for axis in (-2, -1):  # Runtimes disagree on the divisor of a window that overhangs.
        x = average(g, x, axis, sliding(windows[axis], count_padding))
    return x


@rule("avg_pool2d_backward")
def _average_pool_backward(
    g: Builder,
    out: Value,
    gradient: Value,
    x: Value,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    _ceil: bool,
    count_padding: bool,
    _divisor: None,
) -> Value:
    windows = _sliding(x, gradient, kernel, stride, padding)
    for axis in (-1, -2):
        gradient = spread(g, gradient, axis, sliding(windows[axis], count_padding), x.shape[axis])
    return gradient


@rule("_adaptive_avg_pool2d")
def _adaptive_average_pool(g: Builder, out: Value, x: Value, _: Sizes) -> Value:
    if tiles := _tiles(x, out):
        return _pool(g, "AveragePool", x, out, tiles)[0]
    for axis in (-2, -1):
        x = average(g, x, axis, adaptive(x.shape[axis], out.shape[axis]))
    return x


@rule("_adaptive_avg_pool2d_backward")
def _adaptive_average_pool_backward(g: Builder, out: Value, gradient: Value, x: Value) -> Value:
    for axis in (-1, -2):
        gradient = spread(g, gradient, axis, adaptive(x.shape[axis], gradient.shape[axis]), x.shape[axis])
    return gradient
