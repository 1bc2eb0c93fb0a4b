"""A network in two halves, cut at the input of one layer: the front for a device, and the back for the gateway.

Each half runs the whole forward pass. What its outputs do not depend on falls out of the trace.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from tierfed_export.model.functional import Network
from tierfed_export.model.modes import Measure, Pass, Train
from tierfed_export.model.objectives import Tensors


@dataclass(frozen=True)
class Place:
    """Where a network can be cut, and what lies before that."""

    layer: str
    shape: tuple[int, ...]
    """Of one sample's activations."""
    tensors: tuple[str, ...] = ()
    dropouts: int = 0
    norm_channels: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)


@contextmanager
def at_input(module: nn.Module, layer: str, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    def hook(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (change(inputs[0]), *inputs[1:])

    with module.get_submodule(layer).register_forward_pre_hook(hook):
        yield


def activations(network: Network, place: Place, tensors: Tensors, inputs: Tensors, kind: Pass) -> Tensor:
    seen: list[Tensor] = []

    def see(x: Tensor) -> Tensor:
        seen.append(x)
        return x

    with at_input(network.module, place.layer, see):
        network.forward(tensors, inputs, kind)
    return seen[0].reshape(len(inputs["x"]), -1).clone()


@dataclass(frozen=True, kw_only=True)
class Front(Network):
    """Its weights are only those before the cut."""

    whole: Network
    place: Place

    @classmethod
    def of(cls, whole: Network, place: Place) -> "Front":
        same: dict[str, Any] = {one.name: getattr(whole, one.name) for one in fields(Network)}
        same |= {"dropouts": whole.dropouts[: place.dropouts], "norm_channels": place.norm_channels}
        return cls(**same, whole=whole, place=place)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, shape in self.whole.shapes.items() if name in self.place.tensors}

    @property
    def graphs(self) -> tuple[str, ...]:
        return ("forward", "train", "norm")

    def inputs(self, graph: str, batch: int) -> Tensors:
        inputs = {"weights": torch.zeros(self.parameters), "x": torch.zeros(()).expand(batch, *self.schema.input)}
        if graph in ("forward", "train"):
            inputs |= {mask.input: torch.zeros(()).expand(batch, *mask.shape) for mask in self.dropouts}
        return inputs | ({"slope": torch.zeros(()).expand(batch, self.place.size)} if graph == "train" else {})

    def completed(self, tensors: Tensors) -> Tensors:
        return {name: torch.zeros(shape) for name, shape in self.whole.shapes.items()} | tensors

    def run(self, graph: str, inputs: Tensors) -> Tensors:
        tensors = self.unpack(inputs["weights"])
        if graph == "train":
            return self._with_gradient(tensors, lambda all: ((self._reach(all, inputs) * inputs["slope"]).sum(), {}))
        if graph == "forward":
            return {"activations": self._reach(tensors, inputs)}
        measure = Measure() if graph == "norm" else Pass()
        found = {"activations": activations(self.whole, self.place, self.completed(tensors), inputs, measure)}
        if isinstance(measure, Measure) and self.norm_channels:
            found["norm"] = _moments(measure, 0, self.norm_channels)
        return found

    def _reach(self, tensors: Tensors, inputs: Tensors) -> Tensor:
        masks = (inputs.get(one.input, torch.ones(len(inputs["x"]), *one.shape)) for one in self.whole.dropouts)
        return activations(self.whole, self.place, self.completed(tensors), inputs, Train(list(masks)))


@dataclass(frozen=True)
class Features(Front):
    """For FedGH: from all of a tier's weights to the input of its head."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.whole.shapes

    @property
    def graphs(self) -> tuple[str, ...]:
        return ("features",)


@dataclass(frozen=True)
class ServerHalf(Features):
    """It takes all of the tier's weights, and its gradient is zero for the front's."""

    @property
    def graphs(self) -> tuple[str, ...]:
        return ("back", *["back-norm"] * (self.whole.norm_channels > self.place.norm_channels))

    def inputs(self, graph: str, batch: int) -> Tensors:
        inputs = self.whole.inputs("train" if graph == "back" else "norm", batch)
        del inputs["x"]
        return inputs | {"activations": torch.zeros(()).expand(batch, self.place.size)}

    def run(self, graph: str, inputs: Tensors) -> Tensors:
        tensors = self.unpack(inputs["weights"])
        given = inputs["activations"].detach().requires_grad_(graph == "back")

        def output(all: Tensors, kind: Pass) -> Tensor:
            x = inputs.get("x", torch.zeros(len(given), *self.schema.input))
            with at_input(self.module, self.place.layer, lambda _: given.view(len(given), *self.place.shape)):
                return self.whole.forward(all, {"x": x}, kind)

        if graph == "back-norm":
            output(tensors, measure := Measure())
            return {"norm": _moments(measure, self.place.norm_channels, self.whole.norm_channels)}
        masks = [inputs[mask.input] for mask in self.whole.dropouts]
        return self._with_gradient(
            tensors, lambda all: (self.objective.loss(output(all, Train(masks)), inputs), {}), {"slope": given}
        )


def _moments(measure: Measure, start: int, end: int) -> Tensor:
    """Of whole norm layers, so that the others fall out of the trace."""
    ends = torch.Size(len(mean) for mean in measure.means)
    kept = [at for at in range(len(ends)) if start < sum(ends[: at + 1]) <= end]
    return torch.cat([one[at] for one in (measure.means, measure.variances) for at in kept]).view(2, -1)
