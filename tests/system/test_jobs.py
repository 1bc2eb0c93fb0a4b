"""Whole jobs on tables and on real recordings."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tierfed import load_job
from tierfed.data import infer_schema, read_data
from tierfed.util.onnx_session import Session
from tierfed_broker import read_status
from tierfed_emulator import emulate

ACTIVITY = Path(__file__).parents[2] / "examples/activity"
MLP = """
from torch import nn
def build(width, inputs, outputs):
    hidden = int(32 * width)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, outputs))
"""


def table_job(folder, inputs, outputs, task, data):
    (folder / "model.py").write_text(MLP)
    model = f'build = "model.py:build"\ninput = [{inputs}]\n{task}\nargs = {{inputs = {inputs}, outputs = {outputs}}}'
    (folder / "job.toml").write_text(f'name = "table"\nrounds = 40\n[model]\n{model}\n[data]\n{data}\n')
    return folder / "job.toml"


def predict(folder, x):
    return Session((folder / "models/large.onnx").read_bytes()).run({"x": np.float32(x)})[0]


def test_word_labels_and_columns_mean_the_same_on_every_device(tmp_path):
    rng = np.random.default_rng(0)
    centres = {"cold": 0, "hot": 100, "warm": 50}
    (tmp_path / "sites").mkdir()
    for index, states in enumerate([("hot", "warm"), ("cold", "warm"), ("cold", "hot"), ("cold", "hot", "warm")]):
        rows = [("state", "heat", "noise")]
        rows += [(state, rng.normal(centres[state], 5), rng.normal()) for state in states for _ in range(40)]
        lines = (",".join(map(str, row[::-1] if index % 2 else row)) for row in rows)
        (tmp_path / f"sites/{index}.csv").write_text("\n".join(lines))
    emulate(table_job(tmp_path, 2, 3, "classes = 3", 'train = "sites"\nlabel = "state"'), tmp_path / "run")
    described = {
        prop.key: json.loads(prop.value) for prop in onnx.load(tmp_path / "run/models/large.onnx").metadata_props
    }
    assert (described["columns"], described["labels"]) == (["heat", "noise"], ["cold", "hot", "warm"])
    assert predict(tmp_path / "run", [[0, 0], [100, np.nan], [50, 0]]).argmax(1).tolist() == [0, 1, 2]


def test_a_regression_predicts_in_the_targets_units(tmp_path):
    x = np.random.default_rng(0).normal(size=(1000, 2))
    y = 500 + 40 * x[:, 0] - 20 * x[:, 1]
    np.savez(tmp_path / "train.npz", x=x[:800], y=y[:800])
    np.savez(tmp_path / "test.npz", x=x[800:], y=y[800:])
    job = table_job(tmp_path, 2, 1, 'task = "regression"', 'train = "train.npz"\ntest = "test.npz"')
    status = emulate(job, tmp_path / "run")
    error = np.sqrt(np.mean((predict(tmp_path / "run", x[800:])[:, 0] - y[800:]) ** 2))
    assert (status.rmse["large"], status.accuracy["large"]) == (pytest.approx(error, rel=1e-3), None)
    assert error < y.std() / 3


@pytest.mark.data
def test_the_hospitals_files_train_as_they_are(real_data, tmp_path):
    job = table_job(tmp_path, 13, 2, "classes = 2", f"train = '{real_data / 'heart'}'\nlabel = 'disease'")
    status = emulate(job, tmp_path / "run")
    data = read_data(real_data / "heart", infer_schema(load_job(job)))
    assert [device.report.samples for device in status.devices.values()] == [294, 303, 200, 123]
    assert np.isnan(data.x).any()
    assert np.mean(predict(tmp_path / "run", data.x).argmax(1) == data.y) > 0.78  # The commoner class is 55%.


@pytest.mark.data
def test_the_activity_example_runs_as_22_processes(real_data, tmp_path):
    command = [sys.executable, ACTIVITY / "run_fleet.py", "--data", real_data / "har", "--out", tmp_path]
    subprocess.run([*command, "--set=rounds=10", "--set=compress.density=0.02"], check=True, timeout=250)
    status = read_status(tmp_path / "state")
    assert (len(status.devices), sum(device.updates for device in status.devices.values())) == (21, 70)
    assert status.accuracy["large"] > 0.5  # Chance is a sixth.
    assert status.traffic.updates_float32 > 100 * status.traffic.updates
