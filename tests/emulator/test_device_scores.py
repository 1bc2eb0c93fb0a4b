"""A gateway with no data learns from the devices how each tier is doing."""

from dataclasses import replace

import numpy as np
import pytest

from support.projects import fleet
from support.virtual import Rig
from tierfed.data import Dataset
from tierfed.util.onnx_session import Session
from tierfed_agent.data.holdout import split_rows
from tierfed_agent.tasks.train import sgd
from tierfed_broker import read_status

FLEET = fleet("board='pi4',tier='large'", "board='pi4',tier='small'")


@pytest.fixture(scope="module")
def run(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    rig = Rig(project, folder, FLEET, "rounds=12", "train.steps=6", "train.norm_samples=1000", test=False)
    rig.trained = set()

    def spy(context):
        rig.trained.update(row.tobytes() for row in context.data.x[context.rows])
        return sgd(context)

    for device in rig.devices.values():
        device.worker = replace(device.worker, trainer=spy)
    rig.finish()
    return rig, folder


def rows_of(project, rig, devices, trained):
    data = Dataset.join(rig.devices[name].worker.data(project.schema) for name in devices)
    return data.take(np.flatnonzero([(row.tobytes() in rig.trained) == trained for row in data.x]))


@pytest.mark.parametrize(("tier", "able"), [("large", ["pi4-0"]), ("medium", ["pi4-0"]), ("small", ["pi4-0", "pi4-1"])])
def test_the_score_is_that_of_samples_that_were_never_trained_on(project, run, tier, able):
    rig, folder = run
    shares = {name: rig.devices[name].data for name in able}
    unseen = Dataset.join(data.take(split_rows(data, 0.1, name)[1]) for name, data in shares.items())
    assert not any(row.tobytes() in rig.trained for row in unseen.x)
    assert 0.06 < len(unseen) / (700 * len(able)) < 0.14
    (logits,) = Session((folder / f"models/{tier}.onnx").read_bytes()).run({"x": unseen.x})
    status = read_status(folder)
    assert status.accuracy[tier] == pytest.approx(np.mean(logits.argmax(1) == unseen.y))
    assert [entry.round for entry in status.history if entry.accuracy[tier] is not None] == [10, 12]


def test_activation_ranges_are_pooled_over_the_devices(project, run):
    rig, _ = run
    small = rig.state.usable["small"]
    seen = rows_of(project, rig, rig.devices, trained=True)
    graph = rig.bundle.graph(project.model.tier("small"), "evaluate")
    np.testing.assert_allclose(small.ranges, Session(graph).run(small.inputs() | {"x": seen.x})[1], atol=1e-5)


def test_devices_hold_out_different_samples_and_a_tiny_one_trains_on_all(project):
    assert split_rows(project.train, 0.2, "b")[1].tolist() != split_rows(project.train, 0.2, "a")[1].tolist()
    assert [len(rows) for rows in split_rows(project.train.take(slice(1)), 0.9, "a")] == [1, 0]


def test_with_test_data_on_the_gateway_devices_train_on_everything(project, tmp_path):
    rig = Rig(project, tmp_path, FLEET, "rounds=1", "train.steps=1")
    rig.finish()
    assert {result.samples for result in rig.messages("result")} == {700}
