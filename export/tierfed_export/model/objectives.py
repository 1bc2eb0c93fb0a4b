"""What a task asks of a model: its input, its targets, its loss and its prediction."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tierfed.errors import UsageError
from tierfed.schema import Problem, Schema

Tensors = dict[str, Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]
IGNORED = -100
"""The target of a position that the loss leaves out, as torch's own losses expect it."""


class _MeanApart(TorchFunctionMode):
    """Take the mean of a loss as a step of its own.

    The gradients of these losses hold one over the batch's size as a constant, which a graph cannot vary.
    """

    _LOSSES = ("mse_loss", "huber_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy")

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in self._LOSSES and kwargs.get("reduction") == "mean":
            return func(*args, **kwargs | {"reduction": "none"}).mean()
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Objective(ABC):
    """A kind of task: how it feeds a model, scores its output and makes a prediction of it."""

    schema: Schema
    own_loss: Loss | None = None
    """The user's loss, if any. It learns from the data; learning from a teacher keeps the task's loss."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the model's own output, for one sample."""
        return (self.schema.outputs,)

    @property
    @abstractmethod
    def shape_key(self) -> tuple[str, object]:
        """The key of `[model]` that decides `shape`, and its value."""

    def samples(self, batch: int, draw: int) -> Tensor:
        """Draw a random unscaled `x`. Every other draw is positive, for models that take a root or a logarithm."""
        x = torch.randn(batch, *self.schema.input)
        if draw % 2:
            x = x.abs()
        else:
            x.view(-1)[0] = torch.nan
        return _restore(x, self.schema.mean, self.schema.std)

    def targets(self, graph: str, batch: int) -> Tensors:
        """Draw random values for what `train` or `distil` takes beside weights, `x` and dropout masks."""
        inputs = {"teacher": torch.randn(batch, *self.shape)} if graph == "distil" else {"y": self._random_y(batch)}
        if self.schema.has_classes:
            inputs["label_mask"] = (torch.arange(self.schema.outputs) > 0).float()
        return inputs

    def model_input(self, inputs: Tensors) -> Tensor:
        """Standardize `x`, and put zero for each missing value."""
        x = _standardize(inputs["x"], self.schema.mean, self.schema.std)
        return torch.where(x.isnan(), 0.0, x)

    def fit(self, output: object, batch: int) -> Tensor:
        """Return the model's output as `[N, *shape]`, or raise an error that continues a sentence about it."""
        if not isinstance(output, Tensor):
            raise UsageError(
                f"returns {type(output).__name__}; return one tensor of shape [N, {str(list(self.shape))[1:]}"
            )
        if output.shape == (batch,):
            output = output[:, None]
        if output.shape != (batch, *self.shape):
            key, value = self.shape_key
            raise UsageError(
                f"returns shape {list(output.shape)} for {batch} samples, but model.{key} = {value} "
                f"needs {[batch, *self.shape]}; change the last layer or model.{key}"
            )
        return output

    def loss(self, output: Tensor, inputs: Tensors) -> Tensor:
        """Return the batch's mean loss, against `y` or against a teacher's output."""
        if self.own_loss and "y" in inputs:
            compared = self.compared(output, inputs)
            with _MeanApart():
                return self.own_loss(*compared)
        return self._loss(output, inputs)

    @abstractmethod
    def compared(self, output: Tensor, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """Return the output and the target, as a loss takes them."""

    def prediction(self, output: Tensor, inputs: Tensors) -> Tensor:
        """Turn the model's own output into what an application gets."""
        return output

    def _loss(self, output: Tensor, inputs: Tensors) -> Tensor:
        wanted = inputs["teacher"] if "teacher" in inputs else self.compared(output, inputs)[1]
        return (output - wanted).square().mean()

    @abstractmethod
    def _random_y(self, batch: int) -> Tensor: ...


class Regression(Objective):
    """Predicting numbers, by the mean squared error of standardized targets."""

    @property
    def shape_key(self) -> tuple[str, object]:
        return "outputs", self.schema.outputs

    def compared(self, output: Tensor, inputs: Tensors) -> tuple[Tensor, Tensor]:
        return output, _standardize(inputs["y"], self.schema.target_mean, self.schema.target_std)

    def prediction(self, output: Tensor, inputs: Tensors) -> Tensor:
        return _restore(output, self.schema.target_mean, self.schema.target_std)

    def _random_y(self, batch: int) -> Tensor:
        return self.prediction(torch.randn(batch, *self.shape), {})


class Reconstruction(Objective):
    """An autoencoder's task. `y` is the sample without its noise, and a missing value has no error."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.schema.input

    @property
    def shape_key(self) -> tuple[str, object]:
        return "input", list(self.shape)

    def compared(self, output: Tensor, inputs: Tensors) -> tuple[Tensor, Tensor]:
        wanted = _standardize(inputs["y"], self.schema.mean, self.schema.std)
        return output, torch.where(wanted.isnan(), output.detach(), wanted)

    def prediction(self, output: Tensor, inputs: Tensors) -> Tensor:
        """Return the anomaly score, which is the mean squared error of the values that are there."""
        present = torch.where(inputs["x"].isnan(), 0.0, torch.ones_like(output)).flatten(1)
        errors = (output - self.model_input(inputs)).flatten(1).square() * present
        return errors.sum(1, keepdim=True) / present.sum(1, keepdim=True).clamp(min=1)

    def _random_y(self, batch: int) -> Tensor:
        return self.samples(batch, 0)


class Classification(Objective):
    """Predicting a class, by cross-entropy. `label_mask` zeroes the logits of the classes that it leaves out."""

    @property
    def shape_key(self) -> tuple[str, object]:
        return "classes", self.schema.outputs

    def compared(self, output: Tensor, inputs: Tensors) -> tuple[Tensor, Tensor]:
        return output * inputs["label_mask"], inputs["y"]

    def _loss(self, output: Tensor, inputs: Tensors) -> Tensor:
        return self._cross_entropies(output, inputs).mean()

    def _cross_entropies(self, output: Tensor, inputs: Tensors) -> Tensor:
        logs = (output * inputs["label_mask"]).log_softmax(-1)
        if "teacher" in inputs:
            return -(logs * (inputs["teacher"] * inputs["label_mask"]).softmax(-1)).sum(-1)
        return -self._picked(logs, inputs["y"])

    def _picked(self, logs: Tensor, y: Tensor) -> Tensor:
        """Pick each sample's log-probability of its true class."""
        is_true_class = y[:, None] == torch.tensor(range(self.schema.outputs))
        return (logs * is_true_class).sum(1)

    def _random_y(self, batch: int) -> Tensor:
        return torch.randint(self.schema.outputs, (batch, *self.shape[:-1]))


class Tokens(Classification):
    """Predicting a class for each position of a sequence. Tokens arrive as float32, like every other input."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.schema.input, self.schema.outputs)

    @property
    def shape_key(self) -> tuple[str, object]:
        return "vocabulary", self.schema.outputs

    def samples(self, batch: int, draw: int) -> Tensor:
        x = self._random_y(batch)
        x[::2, ::3] = self.schema.mask_token
        return x.float()

    def model_input(self, inputs: Tensors) -> Tensor:
        return inputs["x"].long()

    def compared(self, output: Tensor, inputs: Tensors) -> tuple[Tensor, Tensor]:
        output, y = super().compared(output, inputs)
        if self.schema.masked_only:
            y = torch.where(inputs["x"] == self.schema.mask_token, y, IGNORED)
        return output.flatten(0, 1), y.flatten()

    def _loss(self, output: Tensor, inputs: Tensors) -> Tensor:
        if not self.schema.masked_only:
            return super()._loss(output, inputs)
        counted = (inputs["x"] == self.schema.mask_token).float()
        return (self._cross_entropies(output, inputs) * counted).sum() / counted.sum().clamp(min=1)

    def _picked(self, logs: Tensor, y: Tensor) -> Tensor:
        return logs.gather(2, y[..., None]).squeeze(2)


_OBJECTIVES: dict[Problem, Callable[[Schema, Loss | None], Objective]] = {
    "classification": Classification,
    "regression": Regression,
    "next-token": Tokens,
    "masked-token": Tokens,
    "autoencoder": Reconstruction,
}


def choose_objective(schema: Schema, own_loss: Loss | None = None) -> Objective:
    """Return the objective of the schema's task."""
    return _OBJECTIVES[schema.task](schema, own_loss)


def _along_first_axis(values: Sequence[float], rank: int) -> Tensor:
    """Shape one value for each entry of a sample's first axis to broadcast over a batch of this rank."""
    return torch.tensor(values, dtype=torch.float32).view(-1, *[1] * (rank - 2))


def _standardize(x: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    if any(mean):
        x = x - _along_first_axis(mean, x.ndim)
    return x if set(std) == {1.0} else x / _along_first_axis(std, x.ndim)


def _restore(x: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Undo `_standardize`."""
    return x * _along_first_axis(std, x.ndim) + _along_first_axis(mean, x.ndim)
