"""Convolutions and their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from tierfed_export.graphs.builder import Builder, Sizes, Value
from tierfed_export.graphs.operators.registry import rule
from tierfed_export.graphs.operators.windows import Windows, window_places

_FEW = 16
"""Up to this many channels or positions, it pays to put the samples last."""


@dataclass(frozen=True)
class _Geometry:
    """How a convolution's kernel moves over its input, with one entry for each spatial axis."""

    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int

    @classmethod
    def of(cls, weight: Value, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int) -> "_Geometry":
        kernel = weight.shape[2:]
        strides, pads, dilations = (
            np.broadcast_to(sizes, len(kernel)).tolist() for sizes in (stride, padding, dilation)
        )
        return cls(kernel, strides, pads, dilations, groups)

    @property
    def attributes(self) -> dict[str, object]:
        return {
            "kernel_shape": self.kernel,
            "strides": self.stride,
            "pads": [*self.padding, *self.padding],
            "dilations": self.dilation,
            "group": self.groups,
        }


@rule("convolution")
def _convolution(
    g: Builder,
    out: Value,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    geometry = _Geometry.of(weight, stride, padding, dilation, groups)
    inputs = (x, weight, bias) if bias else (x, weight)
    if transposed:
        extra = np.broadcast_to(output_padding, x.rank - 2).tolist()
        return g.op("ConvTranspose", *inputs, output_padding=extra, **geometry.attributes)
    return g.op("Conv", *inputs, **geometry.attributes)


@rule("convolution_backward")
def _convolution_backward(
    g: Builder,
    out: Value,
    gradient: Value,
    x: Value,
    weight: Value,
    _bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    _output_padding: Sizes,
    groups: int,
    _wanted: Sequence[bool],
) -> list[Value]:
    geometry = _Geometry.of(weight, stride, padding, dilation, groups)
    bias_gradient = g.reduce("Sum", gradient, [0, *range(2, x.rank)])
    if transposed:  # It is itself the input gradient of a convolution, so the two sides change places.
        input_gradient = g.op("Conv", gradient, weight, **geometry.attributes)
        return [input_gradient, _weight_gradient(g, x, gradient, weight, geometry), bias_gradient]
    return [
        _input_gradient(g, gradient, x, weight, geometry),
        _weight_gradient(g, gradient, x, weight, geometry),
        bias_gradient,
    ]


def _input_gradient(g: Builder, gradient: Value, x: Value, weight: Value, geometry: _Geometry) -> Value:
    """Write the gradient of a convolution's input, in whichever form onnxruntime runs fastest."""
    reach = np.multiply(geometry.dilation, np.subtract(geometry.kernel, 1))
    margins = reach - geometry.padding
    groups = geometry.groups
    taps = prod(geometry.kernel)
    outputs = weight.shape[0] // groups
    inputs = weight.shape[1]
    # With no stride, it is also a convolution with the kernel mirrored.
    mirrors = set(geometry.stride) == {1} and margins.min() >= 0
    backward = replace(geometry, padding=margins.tolist())
    if mirrors and prod(x.shape[2:]) <= _FEW:  # onnxruntime would make a tiny product for each sample.
        rows = g.transpose(g.reshape(weight, [groups, outputs, inputs, taps]), [0, 2, 1, 3])
        patches = _patches(g, gradient, x.shape[2:], backward, order=-1)
        product = g.op("MatMul", g.reshape(rows, [groups, inputs, outputs * taps]), patches)
        return g.reshape(g.transpose(g.reshape(product, [prod(x.shape[1:]), x.shape[0]]), [1, 0]), x.shape)
    if mirrors and x.rank == 3:  # Along one axis, onnxruntime runs that twice as fast.
        split = g.reshape(weight, [groups, outputs, inputs, taps])
        mirrored = g.op("Gather", g.transpose(split, [3, 0, 2, 1]), g.ints(range(taps - 1, -1, -1)))
        mirrored = g.transpose(g.reshape(mirrored, [taps, x.shape[1] * outputs]), [1, 0])
        mirrored = g.reshape(mirrored, [x.shape[1], outputs, *geometry.kernel])
        return g.op("Conv", gradient, mirrored, **backward.attributes)
    unread = (np.add(x.shape[2:], np.multiply(geometry.padding, 2)) - reach - 1) % geometry.stride
    return g.op("ConvTranspose", gradient, weight, output_padding=unread.tolist(), **geometry.attributes)


def _weight_gradient(g: Builder, gradient: Value, x: Value, weight: Value, geometry: _Geometry) -> Value:
    """Write the weight's gradient as one product of the output gradient with the input's patches.

    The product sums over samples and positions. A single `Gather` copies the patches, and its time goes by the
    number of runs. So the channels come last, or the samples where there are few channels.
    """
    if weight.shape[1] > _FEW:
        return _with_channels_last(g, gradient, x, weight, geometry)
    patches = g.transpose(_patches(g, x, gradient.shape[2:], geometry), [0, 2, 1])
    rows = g.reshape(
        _samples_last(g, gradient), [geometry.groups, weight.shape[0] // geometry.groups, patches.shape[1]]
    )
    return g.reshape(g.op("MatMul", rows, patches), weight.shape)


def _samples_last(g: Builder, x: Value) -> Value:
    return g.transpose(g.reshape(x, [x.shape[0], prod(x.shape[1:])]), [1, 0])


def _patches(g: Builder, x: Value, output: Sizes, geometry: _Geometry, order: int = 1) -> Value:
    """Gather the input's patches into a matrix for each group (im2col).

    It has a row for each channel and kernel tap, and a column for each output position and sample. An `order` of -1
    mirrors the kernel.
    """
    batch, channels = x.shape[:2]
    margins = [0, *geometry.padding, 0]
    padded = g.pad(g.reshape(_samples_last(g, x), [*x.shape[1:], batch]), margins, margins)
    starts, taps = _places(g, padded.shape[1:-1], output, geometry)
    places = g.op("Add", g.constant([[tap] for tap in taps[::order]], "int32"), starts)
    patches = g.op("Gather", g.reshape(padded, [channels, prod(padded.shape[1:-1]), batch]), places, axis=1)
    return g.reshape(patches, [geometry.groups, channels // geometry.groups * len(taps), prod(output) * batch])


def _with_channels_last(g: Builder, gradient: Value, x: Value, weight: Value, geometry: _Geometry) -> Value:
    """Write the weight's gradient from patches that have the channels as their last axis."""
    batch = x.shape[0]
    groups = geometry.groups
    positions = prod(gradient.shape[2:])
    taps = prod(geometry.kernel)
    outputs = weight.shape[0] // groups
    inputs = weight.shape[1]
    margins = [0, *geometry.padding, 0]
    padded = g.pad(g.transpose(x, [0, *range(2, x.rank), 1]), margins, margins)
    starts, offsets = _places(g, padded.shape[1:-1], gradient.shape[2:], geometry)
    places = g.op("Add", g.reshape(starts, [positions, 1]), g.constant(offsets, "int32"))
    patches = g.op("Gather", g.reshape(padded, [batch, prod(padded.shape[1:-1]), x.shape[1]]), places, axis=1)
    patches = g.transpose(g.reshape(patches, [batch * positions, taps, groups, inputs]), [2, 0, 1, 3])
    rows = g.transpose(g.reshape(gradient, [batch, weight.shape[0], positions]), [1, 0, 2])
    product = g.op(
        "MatMul",
        g.reshape(rows, [groups, outputs, batch * positions]),
        g.reshape(patches, [groups, batch * positions, taps * inputs]),
    )
    return g.reshape(g.transpose(g.reshape(product, [weight.shape[0], taps, inputs]), [0, 2, 1]), weight.shape)


def _places(g: Builder, padded: Sizes, output: Sizes, geometry: _Geometry) -> tuple[Value, list[int]]:
    """Return where each window starts in a flattened, padded plane, and the offset of each kernel tap."""
    sizes = (padded, output, geometry.kernel, geometry.stride, [0] * len(padded), geometry.dilation)
    return window_places(g, [Windows(*along) for along in zip(*sizes, strict=True)])
