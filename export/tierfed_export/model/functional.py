"""One tier of the user's model as pure functions of a flat weight vector: one for each graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor, nn
from torch.func import functional_call

from tierfed.card import FROZEN, OFFSET, Dropout
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed_export.model.attention import unfused
from tierfed_export.model.layer_hooks import uses
from tierfed_export.model.modes import Infer, Measure, Pass, Train
from tierfed_export.model.objectives import Objective, Tensors
from tierfed_export.model.user_code import describe


@dataclass(frozen=True)
class Network:
    """One tier of the user's model, as functions of a flat weight vector that can be traced into graphs."""

    module: nn.Module
    objective: Objective
    dropouts: tuple[Dropout, ...] = ()
    norm_channels: int = 0
    """The number of channels in the batch norms that devices calibrate."""
    scaler: Mapping[str, float] = field(default_factory=dict)
    """The divisors of HeteroFL's Scaler, by tensor.

    Dividing a layer's weights and bias divides its output, and folds away later.
    """
    frozen: tuple[str, ...] = ()
    """The names of the tensors that training leaves as they are."""
    frozen_layers: tuple[str, ...] = ()
    """These layers run as under `eval()`, in training too."""
    stored_statistics: tuple[tuple[str, str], ...] = ()
    """The names of each frozen batch norm's mean and variance, which are among the frozen tensors."""
    student: bool = False
    """Whether it also learns from a wider tier's output."""
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    """The graphs' further inputs: frozen tensors that are no part of the vector, and offsets on those that are."""

    @property
    def schema(self) -> Schema:
        return self.objective.schema

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each tensor's shape by name, in the order of the flat weight vector."""
        tensors = self.module.named_parameters()
        return {name: tuple(tensor.shape) for name, tensor in tensors if FROZEN + name not in self.constants}

    @property
    def parameters(self) -> int:
        return sum(map(prod, self.shapes.values()))

    @property
    def graphs(self) -> tuple[str, ...]:
        """The names of the graphs that this network is exported as."""
        graphs = ["infer"]
        if self.norm_channels:
            graphs.append("norm")
        graphs.append("train")
        if self.student:
            graphs.append("distil")
        return tuple(graphs)

    def first_weights(self) -> Tensor:
        """Return the module's parameters as one flat vector."""
        return torch.cat([self.module.get_parameter(name).detach().flatten() for name in self.shapes])

    def inputs(self, graph: str, batch: int) -> Tensors:
        """Make a graph's inputs, which apart from the constants are zeros that take no memory."""
        inputs = {"weights": torch.zeros(self.parameters), **self.constants}
        if graph == "infer" and self.norm_channels:
            inputs["norm"] = torch.zeros(2, self.norm_channels)
        inputs["x"] = torch.zeros(()).expand(batch, *self.schema.input)
        if graph in ("train", "distil"):
            with torch.random.fork_rng(devices=[]):
                single, pair = (self.objective.targets(graph, size) for size in (1, 2))
            for name, like in single.items():
                shape = like.shape if like.shape == pair[name].shape else (batch, *like.shape[1:])
                inputs[name] = torch.zeros((), dtype=like.dtype).expand(shape)
            inputs |= {mask.input: torch.zeros(()).expand(batch, *mask.shape) for mask in self.dropouts}
        return inputs

    def run(self, graph: str, inputs: Tensors) -> Tensors:
        """Compute in torch what a graph computes, and return its outputs by name."""
        functions = {"train": self._train, "distil": self._train, "norm": self._norm, "infer": self._infer}
        return functions[graph](inputs)

    def forward(self, tensors: Tensors, inputs: Tensors, kind: Pass) -> Tensor:
        """Run the user's module with these tensors, divided by the Scaler, and return its own output."""
        scaled = {use: tensors[name] for use, name in uses(self.module).items()}
        scaled |= {use: scaled[use] / rate for use, rate in self.scaler.items()}
        x = self.objective.model_input(inputs)
        self.set_mode(kind.training)
        kind.stored_means = [tensors[mean] for mean, _ in self.stored_statistics]
        with kind, unfused(), self.objective.adapting(kind.training):
            output = functional_call(self.module, scaled, (x,), tie_weights=False)
        return self.objective.fit(output, len(x))

    def set_mode(self, training: bool) -> None:
        """Put the module in training or evaluation mode. Frozen layers stay in evaluation mode."""
        self.module.train(training)
        for name, layer in self.module.named_modules(remove_duplicate=False):
            if name in self.frozen_layers:
                layer.eval()

    def completed(self, tensors: Tensors) -> Tensors:
        """Add zeros for any tensors of the module that this network does not hold."""
        return tensors

    def unpack(self, weights: Tensor) -> Tensors:
        """Split a flat weight vector into views of its tensors, by name."""
        shapes = self.shapes
        parts = weights.split([torch.Size(shape).numel() for shape in shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}

    def tensors(self, inputs: Tensors) -> Tensors:
        """Return every tensor by name: those of `weights` with any offsets, and then the other frozen ones."""
        tensors = self.unpack(inputs["weights"])
        for name, own in self.constants.items():
            constant = inputs.get(name, own)
            if name.startswith(OFFSET):
                tensors[name.removeprefix(OFFSET)] = tensors[name.removeprefix(OFFSET)] + constant
            else:
                tensors[name.removeprefix(FROZEN)] = constant
        return tensors

    def _train(self, inputs: Tensors) -> Tensors:
        def loss_of(tensors: Tensors) -> tuple[Tensor, Tensors]:
            output = self.forward(tensors, inputs, Train([inputs[mask.input] for mask in self.dropouts]))
            return self.objective.loss(output, inputs), {"output": output}

        return self._with_gradient(self.tensors(inputs), loss_of)

    @torch.enable_grad()
    def _with_gradient(
        self, tensors: Tensors, loss_of: Callable[[Tensors], tuple[Tensor, Tensors]], also: Tensors | None = None
    ) -> Tensors:
        """Return the loss, its flat gradient, its gradient at each of `also`, and whatever else `loss_of` gives."""
        trained = {name: part.detach().requires_grad_() for name, part in tensors.items() if name not in self.frozen}
        loss, others = loss_of(tensors | trained)
        also = also or {}
        if not loss.requires_grad:
            raise UsageError("gives an output with no gradient; return logits, with no argmax or detach")
        try:
            found = torch.autograd.grad(loss, [*trained.values(), *also.values()], materialize_grads=True)
        except RuntimeError as error:
            raise UsageError(
                f"has no gradient in torch: {describe(error)}. Try it without in-place operations"
            ) from error
        gradients = {name: torch.zeros_like(tensors[name]) for name in self.shapes if name in self.frozen}
        gradients |= zip(trained, found, strict=False)
        gradient = torch.cat([gradients[name].detach().flatten() for name in self.shapes])
        others |= zip(also, found[len(trained) :], strict=True)
        return {"loss": loss.detach(), "gradient": gradient} | {
            name: tensor.detach() for name, tensor in others.items()
        }

    def _norm(self, inputs: Tensors) -> Tensors:
        measure = Measure()
        self.forward(self.tensors(inputs), inputs, measure)
        return {"norm": torch.cat(measure.means + measure.variances).view(2, -1)}

    def _infer(self, inputs: Tensors) -> Tensors:
        output = self.forward(self.tensors(inputs), inputs, Infer(inputs.get("norm")))
        return {"output": self.objective.prediction(output, inputs)}
