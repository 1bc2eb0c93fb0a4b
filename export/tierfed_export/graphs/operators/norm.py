"""Batch and layer norm and their gradients, in few passes over the activations."""

from collections.abc import Sequence
from math import prod

from tierfed_export.graphs.builder import Builder, Sizes, Value
from tierfed_export.graphs.operators.registry import rule


def _other_axes(x: Value) -> list[int]:
    """List every axis but that of the channels."""
    return [0, *range(2, x.rank)]


def _per_channel(g: Builder, values: Value, x: Value) -> Value:
    """Shape one value for each channel so that it broadcasts over `x`."""
    return g.reshape(values, [x.shape[1], *[1] * (x.rank - 2)])


@rule("native_batch_norm")
def _batch_norm(
    g: Builder,
    out: Value,
    x: Value,
    gain: Value | None,
    shift: Value | None,
    mean: Value | None,
    variance: Value | None,
    _training: bool,
    _momentum: float,
    eps: float,
) -> list[Value]:
    """Write a batch norm, and return its output, its mean and its variance.

    Torch's third result is the inverse root of the variance. Only the rule below reads it.
    """
    zeros = g.full(x.shape[1:2], 0)
    gain = gain or g.full(x.shape[1:2], 1)
    shift = shift or zeros
    if mean and variance:
        return [g.op("BatchNormalization", x, gain, shift, mean, variance, epsilon=eps), mean, variance]
    mean = g.reduce("Mean", x, _other_axes(x)).shaped(x.shape[1:2])
    centred = g.op("Sub", x, _per_channel(g, mean, x))
    variance = g.reduce("Mean", g.op("Mul", centred, centred), _other_axes(x))
    return [g.op("BatchNormalization", centred, gain, shift, zeros, variance, epsilon=eps), mean, variance]


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    g: Builder,
    out: Value,
    gradient: Value,
    x: Value,
    gain: Value | None,
    _running_mean: None,
    _running_variance: None,
    mean: Value,
    variance: Value,
    _training: bool,
    eps: float,
    _wanted: Sequence[bool],
) -> list[Value]:
    count = prod(x.shape) // x.shape[1]
    channels = x.shape[1:2]
    centred = g.op("Sub", x, _per_channel(g, mean, x))  # The forward node again, so `x` need not be kept.
    total = g.reduce("Sum", gradient, _other_axes(x))
    moment = g.reduce("Sum", g.op("Mul", gradient, centred), _other_axes(x))
    spread = g.op("Add", variance, eps)
    slope = g.op("Div", moment, g.op("Mul", spread, count))
    rest = g.op("Sub", gradient, g.op("Mul", centred, _per_channel(g, slope, x)))
    # What remains, gain * (rest - mean gradient) / sqrt(variance + eps), has the form of a batch norm.
    statistics = (g.op("Div", total, count), variance)
    gain = gain or g.full(channels, 1)
    zeros = g.full(channels, 0)
    input_gradient = g.op("BatchNormalization", rest, gain, zeros, *statistics, epsilon=eps)
    return [input_gradient, g.op("Div", moment, g.op("Sqrt", spread)), total]


@rule("native_layer_norm")
def _layer_norm(
    g: Builder, out: Value, x: Value, shape: Sizes, gain: Value | None, shift: Value | None, eps: float
) -> list[Value]:
    affine = [gain or g.full(shape, 1)]
    if shift:
        affine.append(shift)
    return g.ops("LayerNormalization", 3, x, *affine, axis=-len(shape), epsilon=eps)
