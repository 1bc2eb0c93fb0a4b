"""From a trained network to a float TFLite file that takes one unscaled sample."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tierfed_broker.state.gateway_state import TierModel
from tierfed_export.model.functional import Network
from tierfed_release.rebuilding import infer
from tierfed_release.tflite import flatbuffer

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("LITERT_TORCH_SHOW_PROGRESS", "no")

import litert_torch


@dataclass(frozen=True)
class Converted:
    """A float TFLite model, and which of its tensors may be quantized."""

    contents: bytes
    inner: set[int]
    """The tensors that the user's module computes. The rest scale data and fill in missing values."""


def convert(network: Network, trained: TierModel) -> Converted:
    """Convert a trained network to TFLite, with one input `x` and one output `output`."""
    sample = torch.zeros(1, *network.schema.input)
    made = litert_torch.convert(_Bounded(network, trained).eval(), (sample,))
    model = flatbuffer.parse(made.model_content())
    graph = model.subgraphs[0]
    signature = model.signatureDefs[0]
    signature.outputs.sort(key=lambda output: output.name)
    prediction, module_input, module_output = (output.tensorIndex for output in signature.outputs)
    graph.outputs = [prediction]
    del signature.outputs[1:]
    signature.inputs[0].name = b"x"
    signature.outputs[0].name = b"output"
    steps = flatbuffer.operators(model)
    inner = flatbuffer.sources(steps, [module_output]) - flatbuffer.sources(steps, [module_input])
    return Converted(flatbuffer.serialize(model), inner)


class _Bounded(nn.Module):
    """A network that gives its module's own input and output too, so that the converter fuses nothing across them."""

    def __init__(self, network: Network, trained: TierModel) -> None:
        super().__init__()
        self._infer = partial(infer, network, trained)
        self._watch = network.module.register_forward_hook

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        bounds: list[Tensor] = []
        with self._watch(lambda _, inputs, output: bounds.extend((inputs[0], output))), _FoldNorms():
            return self._infer(x), *bounds


class _FoldNorms(TorchFunctionMode):
    """Fold a batch norm into the Conv1d before it. The converter does not, and int8 would round in between."""

    def __init__(self) -> None:
        super().__init__()
        self._last: tuple[Tensor, int, Sequence[Any]] | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and self._last:
            output, version, (x, weight, bias, *rest) = self._last
            norm_input, mean, variance = args[:3]
            if norm_input is output and output._version == version:
                gain = 1 if kwargs["weight"] is None else kwargs["weight"]
                shift = 0 if kwargs["bias"] is None else kwargs["bias"]
                if bias is None:
                    bias = 0
                factor = (variance + kwargs["eps"]).rsqrt() * gain
                bias = (bias - mean) * factor + shift
                return torch.conv1d(x, weight * factor[:, None, None], bias, *rest)
        result = func(*args, **kwargs)
        if func is torch.conv1d and len(args) > 2 and not kwargs:
            self._last = (result, result._version, args)
        return result
