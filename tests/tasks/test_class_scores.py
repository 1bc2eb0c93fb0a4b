"""Scores by class, against scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics

from tierfed.data import Dataset
from tierfed.errors import ProtocolError, UsageError
from tierfed.protocol import upload
from tierfed.schema import Schema
from tierfed.scoring import Score, Tally, tally
from tierfed.scoring.metric import Metric, triviality


def classified(classes, count=3000, signal=1.5):
    """The samples are their own logits."""
    rng = np.random.default_rng(classes)
    shares = 0.4 ** np.arange(classes)
    y = rng.choice(classes, count, p=shares / shares.sum())
    logits = rng.normal(size=(count, classes)) + np.log(shares) + signal * np.eye(classes)[y]
    return Schema(task="classification", input=(classes,), outputs=classes), Dataset(logits.astype(np.float32), y)


def same(x):
    return x


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize(("devices", "auc_error"), [(0, 1e-4), (7, 2e-3)])
def test_every_figure_is_that_of_scikit_learn_on_one_machine_and_from_devices_sums(classes, devices, auc_error):
    schema, data = classified(classes)
    total = tally(schema, same, data)
    if devices:
        parts = (tally(schema, same, data.take(slice(device, None, devices))) for device in range(devices))
        total = sum((upload.decode_tally(upload.encode_tally(part, True), classes) for part in parts), Tally())
    score = total.score(schema)
    y = data.y
    answers = data.x.argmax(axis=1)
    chances = np.exp(data.x) / np.exp(data.x).sum(axis=1, keepdims=True)
    assert np.array_equal(score.confusion, metrics.confusion_matrix(y, answers))
    assert score.recall == pytest.approx(tuple(metrics.recall_score(y, answers, average=None)))
    assert score.precision == pytest.approx(tuple(metrics.precision_score(y, answers, average=None, zero_division=0)))
    assert score.f1 == pytest.approx(metrics.f1_score(y, answers, average="macro"))
    assert score.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(y, answers))
    assert score.auc == pytest.approx(metrics.roc_auc_score(np.eye(classes)[y], chances), abs=auc_error)
    assert score.baseline == pytest.approx(np.mean(y == 0))


def test_counts_that_cannot_be_true_are_refused():
    schema, data = classified(2)
    sections = upload.encode_tally(tally(schema, same, data), True)
    for broken in ({"tally": b'{"count":5}'}, {"classes": b""}, {"classes": b"\x04\x02" + bytes(9)}):
        with pytest.raises(ProtocolError):
            upload.decode_tally(sections | broken, 2)


def test_the_default_metric_counts_a_rare_class_and_a_key_overrides_it():
    schema = Schema(task="classification", input=(2,), outputs=2, labels=("ok", "fault"))
    rare = Score(accuracy=0.9, confusion=((90, 0), (9, 1)), recall=(1.0, 0.1))
    assert Metric.of(None, schema, rare).name == "balanced-accuracy"
    assert Metric.of(None, schema, Score(accuracy=0.9, confusion=((50, 5), (5, 40)))).name == "accuracy"
    assert Metric.of("recall:fault", schema, rare).value(rare) == 0.1
    with pytest.raises(UsageError, match=r"no class 'falt'.*fault"):
        Metric.of("recall:falt", schema, rare)


@pytest.mark.parametrize(("signal", "is_trivial"), [(0, True), (2, False)])
def test_a_model_that_ignores_its_input_is_trivial(signal, is_trivial):
    schema, data = classified(2, signal=signal)
    score = tally(schema, same, data).score(schema)
    assert bool(triviality(score, Metric.of(None, schema, score), schema)) == is_trivial


@pytest.mark.parametrize(("slope", "is_trivial"), [(0, True), (-1, True), (0.5, False)])
def test_a_regression_must_beat_the_mean(slope, is_trivial):
    schema = Schema(task="regression", input=(1,), outputs=1, target_mean=(10.0,))
    x = np.random.default_rng(0).normal(size=(200, 1)).astype(np.float32)
    score = tally(schema, lambda x: 10.0 + slope * x.astype(np.float64), Dataset(x, 10 + x)).score(schema)
    assert score.baseline_rmse == pytest.approx(np.sqrt(np.mean(x**2)), rel=1e-5)
    assert bool(triviality(score, Metric("rmse"), schema)) == is_trivial
