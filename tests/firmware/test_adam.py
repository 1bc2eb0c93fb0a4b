"""Adam in the C client, against torch's."""

import numpy as np
import pytest
import torch
from torch import nn

from support.scripted_board import ScriptedBoard, only
from support.tables import CLASSES, Tabulated, head


@pytest.mark.parametrize(
    ("momentum", "beta2", "proximal", "clip"),
    [(0.9, 0.999, 0.3, 0.2), (0.9, 0.999, 0, 0), (0, 0.999, 0, 0.2), (0, 0, 0, 0)],
)
def test_each_plan_steps_as_torch_does_in_exactly_its_arena(momentum, beta2, proximal, clip):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(2, 5, 3), nn.GroupNorm(1, 5), nn.Tanh(), *head(30))
    module[1].bias.requires_grad_(False).fill_(0.5)
    model = Tabulated([module], input=(2, 8))
    x = torch.randn(8, 2, 8)
    y = torch.arange(8) % CLASSES
    asked = {"optimizer": "adam", "lr": 0.01, "decay": 0.1, "epochs": 6}
    asked |= {"momentum": momentum, "beta2": beta2, "proximal": proximal, "clip": clip}
    arena = model.tier.arena(8, np.count_nonzero([momentum, beta2, proximal]))
    board = ScriptedBoard(x.numpy(), y.numpy(), arena)
    updates = [model.update(board, **asked) for _ in range(2)]

    start = torch.tensor(model.weights)
    optimizer = torch.optim.AdamW(module.parameters(), 0.01, (float(momentum), float(beta2)), weight_decay=0.1)
    for _ in range(6):
        optimizer.zero_grad()
        moved = nn.utils.parameters_to_vector(module.parameters()) - start
        (nn.functional.cross_entropy(module(x), y) + proximal / 2 * moved.square().sum()).backward()
        if clip:
            nn.utils.clip_grad_norm_(module.parameters(), clip)
        optimizer.step()
    wanted = nn.utils.parameters_to_vector(module.parameters()).detach() - start
    assert wanted.abs().max() > 0.05
    np.testing.assert_allclose(updates, [wanted] * 2, atol=1e-5)

    board = ScriptedBoard(x.numpy(), y.numpy(), arena - 4)
    (decline,) = only(board.send(board.task(model, "train", **asked)), "decline")
    assert decline.reason == "the task does not fit its arena"
