"""Multi-label, one logit and forecasts in the C client, against torch and the agent's scores."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from support.probe import probe
from support.scripted_board import ScriptedBoard
from support.tables import BATCH, CLASSES, Tabulated, Written, compare, tabulated
from tierfed.compression import codec
from tierfed.heads.fit import FitSums


def dense(outputs, *ending):
    return [nn.Linear(7, 6), nn.Tanh(), nn.Linear(6, outputs), *ending]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("ending", [[], [nn.Sigmoid()]])
def test_multi_label_matches_torch_with_a_weight_for_a_rare_label(ending):
    keys = {"task": "multi-label", "positive_shares": (0.5, 0.01, 0.3, 0.9), "settle": True}
    parts = tabulated(dense(CLASSES, *ending), input=(7,), **keys)
    assert parts[0].objective.positive_weights[1] > 2
    compare(*parts, 3 * torch.randn(BATCH, 7), torch.randint(2, (BATCH, CLASSES)).float())
    assert probe("fuzz-table", (parts[2], 500)) != [bytes(4)]


def test_multi_label_counts_each_labels_answers():
    model = Tabulated(dense(CLASSES), input=(7,), task="multi-label")
    x = 3 * torch.randn(7, 7).numpy()
    y = torch.randint(2, (7, CLASSES)).numpy()
    sections = ScriptedBoard(x, y).work(model, "evaluate", holdout=0.1, classes=True)[1]
    answers = model.outputs(x[2:4]) >= 0
    truths = y[2:4] == 1
    assert json.loads(sections["tally"]) == {"count": 8, "correct": (answers == truths).sum(), "error": 0}
    counts = np.frombuffer(sections["classes"], "<u2", offset=2).reshape(CLASSES, -1)
    assert not counts[:, :CLASSES].any()
    wanted = [((truths == truth) & (answers == answer)).sum(0) for truth in (True, False) for answer in (False, True)]
    np.testing.assert_array_equal(counts[:, CLASSES:].reshape(CLASSES, 4, -1).sum(2).T, wanted)


@pytest.mark.parametrize("ending", [[], [nn.Sigmoid(), Written(lambda x: x.squeeze(1))]])
def test_one_logit_matches_torch_whatever_the_label_mask(ending):
    parts = tabulated(dense(1, *ending), input=(7,), outputs=2, settle=True)
    compare(*parts, torch.randn(BATCH, 7), torch.zeros(BATCH).long(), labels=[True, False])
    compare(*parts, torch.randn(BATCH, 7), torch.tensor([0, 1, 1, 0, 1]), labels=[True, True])
    assert probe("fuzz-table", (parts[2], 500)) != [bytes(4)]


def test_one_logit_takes_a_solved_head_as_two_would():
    """The two rows of a least-squares head give estimates that add up to one."""
    single = Tabulated(dense(1), input=(7,), outputs=2, settle=True)
    pair = Tabulated(dense(2), input=(7,), outputs=2)
    pair.weights[:48] = single.weights[:48]
    row = np.linspace(-1, 1, 7, dtype=np.float32)
    board = ScriptedBoard(torch.randn(12, 7).numpy(), np.arange(12) % 2)
    solved = board.stock(codec.encode(np.concatenate([np.eye(7, dtype=np.float32)[-1] - row, row]))).digest
    updates = [model.update(board, "gradient", lr=0.1, head=solved)[:48] for model in (single, pair)]
    assert np.abs(updates[1]).max() > 0.1
    np.testing.assert_allclose(*updates, atol=1e-5)
    sums = [board.work(model, "sum", features=True, fit=True, head=solved)[1] for model in (single, pair)]
    assert sums[0]["features/whole"] == sums[1]["features/whole"]
    np.testing.assert_allclose(*(FitSums.decode(sections["fit"], 2).rows for sections in sums), rtol=1e-4)


def test_one_logit_predicts_two():
    model = Tabulated(dense(1), input=(7,), outputs=2, settle=True)
    x = torch.randn(3, 7).numpy()
    board = ScriptedBoard(x, np.zeros(3))
    board.offer(model)
    np.testing.assert_allclose([board.client.predict(sample) for sample in x], model.outputs(x), atol=1e-6)


def test_a_forecast_matches_torch():
    scales = {"target_mean": (5.0, -3.0) * 3, "target_std": (2.0, 0.5) * 3}
    parts = tabulated(dense(6, nn.Unflatten(1, (3, 2))), input=(7,), task="regression", outputs=6, horizon=3, **scales)
    compare(*parts, torch.randn(BATCH, 7), torch.tensor(scales["target_mean"]) + torch.randn(BATCH, 6))
