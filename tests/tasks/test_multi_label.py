"""Several labels to a sample: losses against torch, scores against scikit-learn, and a fleet that learns them."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.nn import functional as F

from support.graphs import assert_trains_as, own_module, run_graph
from tierfed.data import Dataset
from tierfed.errors import UsageError
from tierfed.protocol import upload
from tierfed.schema import Schema
from tierfed.scoring import Tally, tally
from tierfed.scoring.figures import class_rows
from tierfed.scoring.metric import Metric, triviality
from tierfed_agent import Predictor
from tierfed_emulator import emulate
from tierfed_export import export

NAMES = ("hot", "loud", "leaking")
SCHEMA = Schema(task="multi-label", input=(3,), outputs=3, labels=NAMES)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(2000, 3)).astype(np.float32)
Y = (np.quantile(X, [0.5, 0.7, 0.97], axis=0).diagonal() < X).astype(np.float32)
LOGITS = (2 * Y - 1.5 + RNG.normal(size=Y.shape)).astype(np.float32)
MODEL = {"task": "multi-label", "input": [3], "classes": 3}
LINEAR = "def build(): return nn.Linear(3, 3)\n"
SQUASHED = "def build(): return nn.Sequential(nn.Linear(3, 3), nn.Sigmoid())\n"
OWN = {"loss": "model.py:loss"}


@pytest.fixture
def data(tmp_path):
    np.savez(tmp_path / "train.npz", x=X, y=Y)
    return {"train": "train.npz"}


def scored(logits, y=Y):
    return tally(SCHEMA, lambda x: x, Dataset(logits, y))


@pytest.mark.parametrize("devices", [0, 7])
def test_every_figure_is_that_of_scikit_learn_on_one_machine_and_from_devices_sums(devices):
    total = scored(LOGITS)
    if devices:
        parts = (scored(LOGITS[device::devices], Y[device::devices]) for device in range(devices))
        total = sum((upload.decode_tally(upload.encode_tally(part, True), 3) for part in parts), Tally())
    score = total.score(SCHEMA)
    on = LOGITS >= 0
    assert np.array_equal(score.label_confusion, metrics.multilabel_confusion_matrix(Y, on))
    assert score.recall == pytest.approx(tuple(metrics.recall_score(Y, on, average=None)))
    assert score.precision == pytest.approx(tuple(metrics.precision_score(Y, on, average=None)))
    assert score.f1 == pytest.approx(metrics.f1_score(Y, on, average="macro"))
    assert score.balanced_accuracy == pytest.approx(np.mean(list(map(metrics.balanced_accuracy_score, Y.T, on.T))))
    assert score.auc == pytest.approx(metrics.roc_auc_score(Y, LOGITS), abs=2e-3)
    assert score.accuracy == pytest.approx(1 - metrics.hamming_loss(Y, on))
    assert score.baseline == pytest.approx((0.5 + 0.7 + 0.97) / 3)
    assert Tally.of_counts(total.classes, SCHEMA).score(SCHEMA) == score
    row = class_rows(score, NAMES)[2]
    assert (row["Label"], row["Samples"], row["Missed"]) == ("leaking", "60", str((Y[:, 2] > on[:, 2]).sum()))


def test_models_go_by_f1_and_answers_that_ignore_the_input_are_trivial():
    score = scored(LOGITS).score(SCHEMA)
    metric = Metric.of(None, SCHEMA, score)
    assert metric.name == "f1"
    assert Metric.of("recall:leaking", SCHEMA, score).value(score) == score.recall[2]
    assert triviality(score, metric, SCHEMA) is None
    for logits in (np.ones_like(Y), -np.ones_like(Y), LOGITS[::-1]):
        assert "does not clearly beat" in triviality(scored(logits).score(SCHEMA), metric, SCHEMA)


def test_the_default_loss_weighs_only_the_rare_label(job_of, data):
    weights = torch.tensor([1, 1, 0.97 / 0.03 / 4])
    bundle = export(job_of(MODEL, LINEAR, data=data))
    assert_trains_as(bundle, torch.nn.BCEWithLogitsLoss(pos_weight=weights), X, Y)


@pytest.mark.parametrize("task", [MODEL, {"task": "regression", "input": [3], "outputs": 3}])
@pytest.mark.parametrize("has_sigmoid", [False, True])
def test_a_users_binary_cross_entropy_gets_targets_of_0_and_1(job_of, data, task, has_sigmoid):
    code = LINEAR + "loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2.0, 9.0]))"
    reference = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2.0, 9.0]))
    if has_sigmoid:
        code = SQUASHED + "loss = F.binary_cross_entropy"
        reference = F.binary_cross_entropy
    bundle = export(job_of(task | OWN, code, data=data))
    assert_trains_as(bundle, reference, X, Y)
    own = own_module(bundle)(torch.tensor(X)).detach()
    output = torch.tensor(run_graph(bundle, "infer", x=X)[0])
    probabilities = output if task["task"] == "regression" else output.sigmoid()
    np.testing.assert_allclose(probabilities, own if has_sigmoid else own.sigmoid(), atol=1e-6)


def test_what_cannot_be_a_binary_cross_entropy_is_refused(job_of, tmp_path):
    np.savez(tmp_path / "train.npz", x=X, y=5 * Y)
    model = {"task": "regression", "input": [3], "outputs": 3} | OWN
    with pytest.raises(UsageError, match="for targets from 0 to 1; the data has others"):
        export(job_of(model, LINEAR + "loss = nn.BCEWithLogitsLoss()", data={"train": "train.npz"}))
    with pytest.raises(UsageError, match="does not end in one plain sigmoid"):
        export(job_of(MODEL, SQUASHED.replace("Sigmoid", "Hardsigmoid")))


def test_a_fleet_learns_a_rare_label_and_scores_it_under_masks(job_of, data, tmp_path):
    keys = {"rounds": 5, "fleet": [{"board": "server", "count": 3}], "privacy": {"secure_aggregation": True}}
    job = job_of(MODEL, LINEAR, data=data | {"labels": NAMES, "holdout": 0.3}, **keys)
    status = emulate(job, tmp_path / "run", workers=1)
    tier = status.tiers["large"]
    assert (status.metric, status.classes, tier.promoted) == ("f1", NAMES, 5)
    assert min(tier.score.recall) > 0.8
    assert tier.score.accuracy > 0.9
    assert "By label: large" in (tmp_path / "run" / "report.html").read_text()
    both, neither = Predictor(tmp_path / "run").predict([[3, -3, 4], [-3, -3, -3]])
    assert (both.labels, neither.labels) == (("hot", "leaking"), ())
    assert both.probabilities == pytest.approx(
        dict(zip(NAMES, torch.tensor(both.output).sigmoid().tolist(), strict=True))
    )
