"""Local training: SGD around a training graph, with FjORD's ordered dropout (Horvath et al., 2021) if asked for."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tierfed.screening.guesses import MOST_GUESSES, pack_guesses
from tierfed.submodels import slices
from tierfed.submodels.extraction import frozen
from tierfed.training.feeds import dropout_masks
from tierfed.training.sgd import SGD
from tierfed.util.arrays import Array, Floats
from tierfed_agent.tasks.context import TaskContext

DIVERGED = "training diverged; lower train.lr, or scale the input with data.mean and data.std"


@dataclass(frozen=True)
class Trained:
    weights: Floats
    steps: int
    loss: float
    """The mean over the steps."""
    guesses: bytes = b""
    """What the device's tier took its first samples for, if the task asks for that."""


Trainer = Callable[[TaskContext], Trained]


def sgd(context: TaskContext) -> Trained:
    descent = SGD(context.task, context.weights, frozen(context.model, context.tier))
    gradient_of = _Gradients(context)
    steps = 0
    losses = 0.0
    for rows in context.batches():
        if not context.meter.may_continue():
            break
        loss, gradient, operations = gradient_of(descent.weights, rows)
        descent.step(gradient, descent.weigh(gradient))
        steps = steps + 1
        losses = losses + loss
        context.meter.count(len(rows) * operations)
    return Trained(descent.weights, steps, losses / max(steps, 1), gradient_of.guesses[: 2 * MOST_GUESSES])


class _Gradients:
    """Under ordered dropout each batch draws one of the device's tiers. A narrower one is trained in place of the
    device's own, or with distillation beside it, on its outputs.
    """

    def __init__(self, context: TaskContext) -> None:
        task = context.task
        model = context.model
        self._lesson = context
        self._tier = context.tier
        self._session = context.session(self._tier, "train")
        self.guesses = b""
        self._nested = [
            (
                tier,
                context.session(tier, "distil" if task.distil else "train"),
                slices.within(model, tier, self._tier),
            )
            for tier in map(model.tier, task.nested_tiers)
        ]
        self._noise = np.random.default_rng([task.seed, 1])
        self._draws = np.random.default_rng([task.seed, 3])

    def __call__(self, weights: Floats, rows: Array) -> tuple[float, Floats, int]:
        """The loss, its gradient, and the operations spent on each sample."""
        context = self._lesson
        own = self._tier
        noise = self._noise
        inputs = context.inputs(rows, noise)
        drawn = self._draws.integers(len(self._nested) + 1) if self._nested else 0
        if drawn == 0 or context.task.distil:
            loss, gradient, output = self._session.run(
                inputs | dropout_masks(own, len(rows), noise) | {"weights": weights}
            )
            if context.task.guess == own.name and len(self.guesses) < 2 * MOST_GUESSES:
                self.guesses += pack_guesses(context.data.y[rows], output.argmax(axis=1))
            if drawn == 0:
                return float(loss), gradient, own.train_operations
            inputs.pop("y", None)
            inputs["teacher"] = output
        narrow, session, places = self._nested[drawn - 1]
        inputs |= dropout_masks(narrow, len(rows), noise)
        narrow_loss, part, _ = session.run(inputs | {"weights": weights[places]})
        if not context.task.distil:
            loss = narrow_loss
            gradient = np.zeros_like(weights)
        gradient[places] += part
        return float(loss), gradient, narrow.train_operations + own.train_operations * context.task.distil
