"""Forecasts of several rows, from windows whose columns lie along their last axis."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from support.graphs import own_module, run_graph
from tierfed.catalog import ModelFile
from tierfed.data import Dataset
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.scoring import tally
from tierfed_agent.inference.prediction import interpret
from tierfed_export import export

RNG = np.random.default_rng(0)
MEAN = (10.0, -200.0)
STD = (2.0, 50.0)
X, Y = (RNG.normal(MEAN, STD, (9, rows, 2)).astype(np.float32) for rows in (2, 3))
SCALING = {"mean": MEAN, "std": STD, "target_mean": 3 * MEAN, "target_std": 3 * STD}
SCHEMA = Schema(task="regression", input=(2, 2), outputs=6, horizon=3, channels_last=True, **SCALING)
MODEL = {"task": "regression", "input": [2, 2], "outputs": [3, 2]}
CODE = """
def build(*, rows):
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 6), nn.Unflatten(1, rows))

def loss(output, target):
    return F.mse_loss(output[:, -1, :], target[:, -1, :])
"""


@pytest.mark.parametrize("rows", [[3, 2], [6]])
def test_the_loss_and_the_prediction_have_the_forecasts_shape_and_each_column_its_scale(job_of, rows):
    bundle = export(job_of(MODEL | {"args": {"rows": rows}, "loss": "model.py:loss"}, CODE), schema=SCHEMA)
    scaled_x, scaled_y = (torch.tensor((values - MEAN) / STD).float() for values in (X, Y))
    own = own_module(bundle)(scaled_x).view(9, 3, 2).detach()
    loss, *_ = run_graph(bundle, "train", x=X, y=Y.reshape(9, 6))
    assert loss == pytest.approx(F.mse_loss(own[:, -1], scaled_y[:, -1]).item(), rel=1e-4)
    expected = own.numpy() * STD + MEAN
    (output,) = run_graph(bundle, "infer", x=X)
    np.testing.assert_allclose(output, expected, rtol=1e-4)
    score = tally(SCHEMA, lambda _: output, Dataset(X, Y.reshape(9, 6))).score(SCHEMA)
    assert score.rmse == pytest.approx(np.sqrt(np.mean((expected - Y) ** 2)), rel=1e-4)
    file = ModelFile(file="large.onnx", tier="large", format="onnx", round=1, digest="", size=0)
    assert interpret(output[0], SCHEMA, file).output.shape == (3, 2)


def test_a_forecast_with_its_axes_swapped_is_refused(job_of):
    with pytest.raises(UsageError, match=r"model.outputs = \[3, 2\] needs \[2, 3, 2\]"):
        export(job_of(MODEL | {"args": {"rows": [2, 3]}}, CODE))
