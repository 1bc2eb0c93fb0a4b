"""The predictor, on models small enough to check by hand."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import onnx
import pytest
from onnx import helper

from tierfed.catalog import Catalog, ModelFile
from tierfed.digests import digest
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.scoring import Score
from tierfed_agent import Predictor
from tierfed_agent.inference import predictor

CLASSES = Schema(task="classification", input=(2,), outputs=2, labels=("still", "moving"))


def linear(weights):
    weights = np.array(weights, np.float32)
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", len(weights)])
    output = helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, ["N", weights.shape[1]])
    node = helper.make_node("MatMul", ["x", "w"], ["output"])
    constant = onnx.numpy_helper.from_array(weights, "w")
    graph = helper.make_graph([node], "linear", [x], [output], [constant])
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)]).SerializeToString()


def hand_out(folder, round, contents=None, schema=CLASSES, **keys):
    """As an agent does. By default, the model multiplies its input by `round`."""
    contents = contents or linear(round * np.eye(2))
    keys = {"tier": "small", "format": "onnx", "digest": digest(contents), "size": len(contents)} | keys
    file = ModelFile(file=f"{round}.onnx", round=round, **keys)
    folder.mkdir(exist_ok=True)
    old = set(folder.glob("*.onnx"))
    (folder / file.file).write_bytes(contents)
    Catalog(run="run", data=schema, files=(file,)).save(folder)
    for path in old:
        path.unlink()


def test_one_sample_or_a_batch(tmp_path):
    hand_out(tmp_path, 1)
    model = Predictor(tmp_path)
    single = model.predict([0, np.log(3)])
    assert (single.label, single.probability, single.score) == ("moving", pytest.approx(0.75), None)
    assert [prediction.label for prediction in model.predict(np.array([[2, 1], [1, 2]]))] == ["still", "moving"]
    assert model.predict(np.zeros((0, 2))) == []
    for x, message in (([1, 2, 3], r"one sample \[2\]"), (1, "shape"), ([1, 1e99], "infinite"), ("ab", "numbers")):
        with pytest.raises(UsageError, match=message):
            model.predict(x)


def test_regressions_and_autoencoders(tmp_path):
    hand_out(tmp_path, 1, linear([[1], [2]]), Schema(task="regression", input=(2,), outputs=1))
    single = Predictor(tmp_path).predict([1, 2])
    assert (single.output.tolist(), single.label) == ([5], None)
    hand_out(
        tmp_path, 2, linear([[1], [2]]), Schema(task="autoencoder", input=(2,), outputs=1), score=Score(threshold=4)
    )
    found = Predictor(tmp_path).predict([[1, 2], [1, 1]])
    assert [(prediction.score, prediction.anomalous) for prediction in found] == [(5, True), (3, False)]


def test_it_waits_for_an_agents_first_model(tmp_path):
    model = Predictor(tmp_path)
    assert model.model is None
    with pytest.raises(UsageError, match="no model yet"):
        model.predict([1, 2])
    hand_out(tmp_path / "models", 3)
    assert model.predict([1, 2]).output.tolist() == [3, 6]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: hand_out(folder, 2, digest="0" * 16),
        lambda folder: hand_out(folder, 2, b"not a model"),
        lambda folder: hand_out(folder, 2, format="tflite"),
        lambda folder: hand_out(folder, 2, linear(np.full((2, 2), np.nan))),
        lambda folder: hand_out(folder, 2, linear(np.ones((2, 3)))),
        lambda folder: hand_out(
            folder, 2, linear(np.ones((3, 2))), Schema(task="classification", input=(3,), outputs=2)
        ),
        lambda folder: (folder / "models.json").write_text("{"),
        lambda folder: (folder / "models.json").write_text('{"format": 99}'),
        lambda folder: Catalog(run="run", data=CLASSES).save(folder),
    ],
)
def test_a_bad_model_leaves_the_old_one_in_use(tmp_path, spoil, caplog, monkeypatch):
    monkeypatch.setattr(predictor, "RETRY_SECONDS", 0)
    hand_out(tmp_path, 1)
    model = Predictor(tmp_path)
    spoil(tmp_path)
    assert [model.predict([1, 2]).output.tolist() for _ in range(3)] == [[1, 2]] * 3
    assert len(caplog.records) == 1
    hand_out(tmp_path, 3)
    assert model.predict([1, 2]).output.tolist() == [3, 6]


def test_a_file_that_arrives_after_its_catalog_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(predictor, "RETRY_SECONDS", 0)
    hand_out(tmp_path, 1)
    model = Predictor(tmp_path)
    hand_out(tmp_path, 2)
    (tmp_path / "2.onnx").rename(tmp_path / "late")
    assert model.model.round == 1
    (tmp_path / "late").rename(tmp_path / "2.onnx")
    assert model.model.round == 2


def test_threads_never_see_half_a_swap(tmp_path):
    hand_out(tmp_path, 1)
    model = Predictor(tmp_path)
    over = Event()

    def use():
        rounds = []
        while not over.wait(0.0005):
            batch = model.predict(np.ones((3, 2)))
            rounds.append(batch[0].model.round)
            assert all(prediction.output.tolist() == [rounds[-1]] * 2 for prediction in batch)
        return rounds

    with ThreadPoolExecutor(4) as pool:
        users = [pool.submit(use) for _ in range(4)]
        for round in range(2, 30):
            hand_out(tmp_path, round)
            over.wait(0.01)
        over.set()
    seen = [user.result() for user in users]
    assert all(rounds == sorted(rounds) for rounds in seen)
    assert len(set().union(*seen)) > 1
    assert model.model.round == 29


def test_mistakes_at_opening(tmp_path, monkeypatch):
    hand_out(tmp_path, 1)
    for message, keys in {
        "there is no folder": {"folder": tmp_path / "absent"},
        "it has small as onnx": {"tier": "large"},
        "did you mean 'onnx'": {"format": "ONNX"},
    }.items():
        with pytest.raises(UsageError, match=message):
            Predictor(**{"folder": tmp_path} | keys)
    hand_out(tmp_path, 2, format="tflite")
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[lite\]'"):
        Predictor(tmp_path)


def test_it_imports_only_what_it_uses(tmp_path):
    hand_out(tmp_path, 1)
    code = "import sys, tierfed_agent; tierfed_agent.Predictor(sys.argv[1]).predict([1, 2]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code, tmp_path], check=True, capture_output=True, text=True).stdout
    assert not {"pydantic", "rich", "paho", "torch", "onnx", "ai_edge_litert", "sqlite3"} & set(loaded.split())
