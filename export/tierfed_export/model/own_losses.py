"""Finding out what a user's loss expects, by trying it on a few made-up samples."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from tierfed_export.model.objectives import Loss, OneLogit

_ANSWERS = (1.0, 0.0, 0.0, 1.0, 1.0, 1.0, 0.0, 0.0)
_CONFIDENT = 1.5
"""As a logit, this is right but not yet sure. As a value, it overshoots a target of 1."""


def takes_logits(loss: Loss, shape: tuple[int, ...]) -> bool:
    """Say whether a loss drives outputs on past targets of 0 and 1, as binary cross-entropy does with logits."""
    targets = _targets(shape)
    outputs = (_CONFIDENT * (2 * targets - 1)).requires_grad_()
    with suppress(Exception), torch.enable_grad():  # Whatever is wrong with the loss is reported when it is checked.
        (gradient,) = torch.autograd.grad(loss(outputs, targets), outputs)
        return bool((gradient * outputs < 0).all())
    return False


def turns_negative(loss: Loss, shape: tuple[int, ...]) -> bool:
    """Say whether a loss that takes logits falls below zero on targets outside 0 to 1."""
    signs = 2 * _targets(shape) - 1
    return bool(loss(10 * signs, 2 * signs) < 0)


def with_loss_shapes(objective: OneLogit, logit_shape: tuple[int, ...]) -> OneLogit:
    """Choose the first way of calling the user's loss in which it pairs each sample's logit with its own label.

    A loss may squeeze the output, unsqueeze the target, or take two logits. Shapes that do not suit it may broadcast
    with no error, and then it cannot tell right answers from the same answers in another order.
    """
    assert objective.own_loss
    y = _targets(()).long()
    right = objective.fit(_CONFIDENT * (2 * y - 1), len(y))
    ways = [replace(objective, loss_shapes=shapes) for shapes in ((logit_shape, logit_shape), ((1,), ()), None)]
    for way in ways:
        with suppress(Exception):
            if way.loss(right, {"y": y}) < way.loss(right.roll(1, 0), {"y": y}) - 1e-5:
                return way
    return ways[0]


def _targets(shape: tuple[int, ...]) -> Tensor:
    """Make a batch of targets of 0 and 1."""
    return torch.tensor(_ANSWERS).view(-1, *[1] * len(shape)).expand(-1, *shape).clone()
