"""One logit for two classes, against torch's binary cross-entropy and against the same model with two logits."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from support.graphs import assert_trains_as, own_module, run_graph
from tierfed.card import MAIN
from tierfed.heads.features import FeatureSums
from tierfed.heads.layout import HeadLayout
from tierfed_broker.aggregation.solved_heads import least_squares_head
from tierfed_emulator import emulate
from tierfed_export import export
from tierfed_release import release

X = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
Y = (X[:, 0] + X[:, 1] > 0.3).astype(np.int64)
MODEL = {"input": [3], "classes": 2}
CODE = """
class build(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 6), nn.Sigmoid(), nn.Linear(6, {logits}))

    def forward(self, x):
        return super().forward(x){ending}

"""


def code(ending="", logits=1):
    return CODE.format(ending=ending, logits=logits)


@pytest.mark.parametrize(
    ("ending", "loss"),
    [
        (".squeeze(1).sigmoid()", ""),
        (".sigmoid()", "loss = nn.BCELoss()"),
        ("", "def loss(z, y): return (F.softplus(z.squeeze(1)) - y * z.squeeze(1)).mean()"),
        ("", "loss = F.cross_entropy"),
    ],
)
def test_it_trains_by_binary_cross_entropy_whatever_the_label_mask(job_of, ending, loss):
    bundle = export(job_of(MODEL | ({"loss": "model.py:loss"} if loss else {}), code(ending) + loss))

    def probability(output):
        return output.flatten() if "sigmoid" in ending else output.flatten().sigmoid()

    def reference(output, y):
        return F.binary_cross_entropy(probability(output), y.float())

    assert_trains_as(bundle, reference, X, Y, label_mask=np.float32([1, 0]))
    logits = torch.tensor(run_graph(bundle, "infer", x=X)[0])
    own = probability(own_module(bundle)(torch.tensor(X))).detach()
    np.testing.assert_allclose(logits.softmax(1)[:, 1], own, atol=1e-6)
    assert not any(tensor.label_axis is not None for tensor in bundle.card.models[MAIN].tensors)


def test_a_solved_head_gives_the_gradient_that_two_logits_would(job_of):
    gradients = []
    for logits in (1, 2):
        bundle = export(job_of(MODEL, code(logits=logits)))
        model = bundle.card.models[MAIN]
        layout = HeadLayout.of(model, model.tiers[0])
        _, features = run_graph(bundle, "sums", x=X)
        weights = layout.with_head(bundle.weights[MAIN], least_squares_head(FeatureSums.of(features, Y, 2)))
        gradients.append(run_graph(bundle, "gradient", weights, x=X, y=Y)[1][: layout.weight.start])
    np.testing.assert_allclose(*gradients, rtol=1e-3, atol=1e-3)


def test_devices_with_one_class_each_learn_it_and_the_state_dict_fits_the_users_class(job_of, tmp_path):
    np.savez(tmp_path / "train.npz", x=X, y=Y)
    data = {"train": "train.npz", "split": "labels:1"}
    job = job_of(MODEL, code(".sigmoid().squeeze()"), data=data, rounds=3, fleet=[{"board": "server", "count": 2}])
    assert emulate(job, tmp_path / "run", workers=1).tiers["large"].head == "solved"
    release(tmp_path / "run", tmp_path / "release", formats=["torch"])
    namespace = {}
    exec((tmp_path / "model.py").read_text(), namespace)
    module = namespace["build"]()
    module.load_state_dict(torch.load(tmp_path / "release" / "large.pt"))
    assert np.mean((module(torch.tensor(X)) > 0.5).numpy() == Y) > 0.93
