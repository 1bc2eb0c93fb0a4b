"""Pooling windows along one axis, and averages over windows that ONNX's own operators cannot express."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from tierfed_export.graphs.builder import Builder, Value

Spans = Sequence[tuple[range, int]]
"""For each window, the positions that it covers and its divisor."""


@dataclass(frozen=True)
class Windows:
    """The `count` windows that a kernel visits along an axis of `length` positions."""

    length: int
    count: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        """The number of positions from a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """The padding at the far end that gives exactly `count` windows."""
        return max(0, (self.count - 1) * self.stride + self.reach - self.padding - self.length)


def window_places(g: Builder, windows: Sequence[Windows]) -> tuple[Value, list[int]]:
    """Return where each window starts in a flattened plane, and the offset of each kernel tap.

    The starts are not stored in the graph; the runtime works them out when it loads it.
    """
    starts = g.number(0, "int32")
    taps = [0]
    for axis, along in enumerate(windows):
        pitch = prod(later.length for later in windows[axis + 1 :])
        step = pitch * along.stride
        each = g.op("Range", *(g.number(bound, "int32") for bound in (0, along.count * step, step)))
        starts = g.op("Add", starts, g.reshape(each, [along.count, *[1] * (len(windows) - axis - 1)]))
        taps = [tap + index * pitch * along.dilation for tap in taps for index in range(along.kernel)]
    return g.reshape(starts, [prod(along.count for along in windows)]), taps


def sliding(windows: Windows, count_padding: bool) -> Spans:
    """List the spans of an average pooling, whose divisors may count the padding."""
    spans = []
    for index in range(windows.count):
        start = index * windows.stride - windows.padding
        end = min(start + windows.kernel, windows.length + windows.padding)
        inside = range(max(start, 0), min(end, windows.length))
        spans.append((inside, end - start if count_padding else len(inside)))
    return spans


def adaptive(length: int, count: int) -> Spans:
    """List the spans with which adaptive pooling makes `count` values of `length`."""
    spans = (range(index * length // count, -(-(index + 1) * length // count)) for index in range(count))
    return [(span, len(span)) for span in spans]


def average(g: Builder, x: Value, axis: int, spans: Spans) -> Value:
    """Average `x` over each span along a negative axis."""
    return _mix(g, x, axis, [[(position, 1 / divisor) for position in span] for span, divisor in spans])


def spread(g: Builder, gradient: Value, axis: int, spans: Spans, length: int) -> Value:
    """Write the gradient of `average`, which shares each window's gradient among its positions."""
    size = length // len(spans)
    shape = list(gradient.shape)
    if list(spans) == [(range(start, start + size), size) for start in range(0, length, size or 1)]:
        if size == 1:
            return gradient
        shape[axis] = length
        shares = g.op("Unsqueeze", g.op("Div", gradient, size), g.ints([axis]))
        return g.reshape(g.op("Concat", *[shares] * size, axis=axis), shape)
    terms: list[list[tuple[int, float]]] = [[] for _ in range(length)]
    for index, (span, divisor) in enumerate(spans):
        for position in span:
            terms[position].append((index, 1 / divisor))
    return _mix(g, gradient, axis, terms)


def _mix(g: Builder, x: Value, axis: int, terms: Sequence[Sequence[tuple[int, float]]]) -> Value:
    """Make each position of a negative axis the weighted sum of the positions that its terms name."""
    if list(terms) == [[(position, 1)] for position in range(x.shape[axis])]:
        return x
    longest = max(map(len, terms))
    shape = list(x.shape)
    table = np.array([[*row, *[(0, 0)] * (longest - len(row))] for row in terms])
    gathered = g.op("Gather", x, g.constant(table[..., 0], "int32"), axis=axis)
    weights = g.constant(table[..., 1].reshape(len(terms), longest, *[1] * (-1 - axis)))
    shape[axis] = len(terms)
    return g.reduce("Sum", g.op("Mul", gathered, weights), [axis]).shaped(shape)
