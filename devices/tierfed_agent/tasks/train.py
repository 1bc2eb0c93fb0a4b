"""Local steps around a training graph, with FjORD's ordered dropout (Horvath et al., 2021) if asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tierfed.card import Tier
from tierfed.data.lazy import Rows
from tierfed.screening.guesses import MOST_GUESSES, pack_guesses
from tierfed.submodels import slices
from tierfed.submodels.extraction import frozen
from tierfed.submodels.placement import Placement
from tierfed.training.feeds import dropout_masks
from tierfed.training.optimizers import optimizer_for
from tierfed.util.arrays import Array, Floats
from tierfed.util.onnx_session import Graph
from tierfed_agent.tasks.context import TaskContext

DIVERGED = "training diverged; lower train.lr, or scale the input with data.mean and data.std"


@dataclass(frozen=True)
class Trained:
    """What local training ended with."""

    weights: Floats
    steps: int
    loss: float
    """The mean loss over the steps."""
    guesses: bytes = b""
    """The classes that the device's tier predicted for its first samples, if the task asks for them."""
    sections: Mapping[str, bytes] = field(default_factory=dict)
    """Further sections for the upload."""


Trainer = Callable[[TaskContext], Trained]


def sgd(context: TaskContext) -> Trained:
    """Train with the task's optimizer for its steps, or until the meter says to stop."""
    optimizer = optimizer_for(context.task, context.weights, frozen(context.model, context.tier))
    gradient_of = _Gradients(context)
    steps = 0
    loss_sum = 0.0
    for rows in context.batches():
        if not context.meter.may_continue():
            break
        loss, gradient, operations = gradient_of(optimizer.weights, rows)
        optimizer.step(gradient, optimizer.weigh(gradient))
        del gradient  # The next one can then take its place.
        steps += 1
        loss_sum += loss
        context.meter.count(len(rows) * operations)
    return Trained(optimizer.weights, steps, loss_sum / max(steps, 1), gradient_of.guesses[: 2 * MOST_GUESSES])


@dataclass(frozen=True)
class _NestedTier:
    """A narrower tier that ordered dropout may draw."""

    tier: Tier
    session: Graph
    placement: Placement
    """Where its weights lie among those of the device's own tier."""


class _Gradients:
    """Computes the gradient of each batch.

    Under ordered dropout each batch draws one of the device's tiers. A narrower one is trained in place of the
    device's own. With distillation it is trained beside the device's own, on that tier's outputs.
    """

    def __init__(self, context: TaskContext) -> None:
        task = context.task
        model = context.model
        self._context = context
        self._tier = context.tier
        self._session = context.session(self._tier, "train")
        self.guesses = b""
        graph = "distil" if task.distil else "train"
        self._nested = [
            _NestedTier(tier, context.session(tier, graph), slices.placement(model, tier, self._tier))
            for tier in map(model.tier, task.nested_tiers)
        ]
        self._noise = np.random.default_rng([task.seed, 1])
        """Draws augmentation and dropout masks."""
        self._tier_draws = np.random.default_rng([task.seed, 3])

    def __call__(self, weights: Floats, rows: Array) -> tuple[float, Floats, int]:
        """Return the loss, its gradient, and the operations spent on each sample."""
        inputs = self._context.inputs(rows, self._noise)
        nested = self._draw_nested()
        if nested is None:
            loss, gradient, _ = self._run_own(weights, rows, inputs)
            return loss, gradient, self._tier.train_operations
        operations = nested.tier.train_operations
        if self._context.task.distil:
            loss, gradient, output = self._run_own(weights, rows, inputs)
            inputs.pop("y", None)
            inputs["teacher"] = output
            _, nested_gradient = self._run_nested(nested, weights, rows, inputs)
            operations += self._tier.train_operations
        else:
            loss, nested_gradient = self._run_nested(nested, weights, rows, inputs)
            gradient = np.zeros_like(weights)
        nested.placement.add(gradient, nested_gradient)
        return loss, gradient, operations

    def _draw_nested(self) -> _NestedTier | None:
        """Draw the tier for one batch. None stands for the device's own, which is as likely as any other."""
        if not self._nested:
            return None
        drawn = self._tier_draws.integers(len(self._nested) + 1)
        return self._nested[drawn - 1] if drawn else None

    def _run_own(self, weights: Floats, rows: Array, inputs: dict[str, Rows]) -> tuple[float, Floats, Array]:
        """Return the loss, gradient and output of the device's own tier, and note its guesses if they are wanted."""
        context = self._context
        masks = dropout_masks(self._tier, len(rows), self._noise)
        loss, gradient, output = self._session.run(inputs | masks | {"weights": weights})
        if context.task.guess == self._tier.name and len(self.guesses) < 2 * MOST_GUESSES:
            self.guesses += pack_guesses(context.data.y[rows], output.argmax(axis=1))
        return float(loss), gradient, output

    def _run_nested(
        self, nested: _NestedTier, weights: Floats, rows: Array, inputs: dict[str, Rows]
    ) -> tuple[float, Floats]:
        """Return the loss of a narrower tier, and the gradient of its weights."""
        masks = dropout_masks(nested.tier, len(rows), self._noise)
        loss, gradient, _ = nested.session.run(inputs | masks | {"weights": nested.placement.take(weights)})
        return float(loss), gradient
