"""Starting from trained weights: finding them, ordering their units, and distilling into the narrow tiers."""

import copy
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tierfed.card import MAIN
from tierfed.errors import UsageError
from tierfed.heads.layout import HeadLayout
from tierfed.job import Job
from tierfed.job.loader import override
from tierfed.submodels.slices import prefix
from tierfed.util.onnx_session import Session
from tierfed_emulator import emulate
from tierfed_export import export, exporter
from tierfed_export.model.modes import Pass
from tierfed_export.pretrained import effort
from tierfed_export.pretrained.restoring import restore_order
from tierfed_export.pretrained.starting import start_tiers
from tierfed_export.pretrained.units import first_units, given_order, take_all
from tierfed_release import release

UNMODIFIED = runpy.run_path(Path(__file__).with_name("unmodified.py"))
X = torch.randn(900, 8, generator=torch.Generator().manual_seed(0))
Y = (X[:, :4] * X[:, 4:].abs()).argmax(1)
UNSEEN = X[600:]


class Started(Exception):
    """Ends an export once its tiers have their first weights, since the graphs take most of its time."""

    def __init__(self, start, groups, said):
        self.start = start
        self.groups = groups
        self.said = "\n".join(said)

    def tensors(self, tier):
        widest = dict(self.start.networks["large"].module.named_parameters())
        sliced = take_all(self.groups, widest, first_units(self.groups, tier, given_order(self.groups)))
        return sliced | self.start.own.get(tier, {})

    @torch.no_grad()
    def output(self, tier, x):
        return self.start.networks[tier].forward(self.tensors(tier), {"x": x}, Pass())


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(effort, "FEWEST_STEPS", 100)


def started(job):
    said = []

    def stop(code, job, networks, groups, model, report):
        raise Started(start_tiers(code, job, networks, groups, model, report), groups, said)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Started) as raised:
        patch.setattr(exporter, "start_tiers", stop)
        export(job, progress=said.append)
    return raised.value


def job_of(build, folder, data=(), keys=(), **model):
    model = {"build": build, "input": [8]} | model
    if "task" not in model:
        model.setdefault("classes", 4)
    tiers = {"large": 1.0, "small": 0.5}
    return Job(name="test", model=model, data=dict(data), tiers=tiers, folder=folder, **dict(keys))


def dense(width=1.0):
    units = int(32 * width)
    return nn.Sequential(
        nn.Linear(8, units), nn.BatchNorm1d(units), nn.ReLU(), nn.Linear(units, units), nn.ReLU(), nn.Linear(units, 4)
    )


def fitted(module, loss, steps=100):
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return module


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    module = dense()
    return fitted(module, lambda: functional.cross_entropy(module(X[:600]), Y[:600]))


@pytest.fixture
def folder(tmp_path):
    np.savez(tmp_path / "train.npz", x=X[:600], y=Y[:600])
    np.savez(tmp_path / "test.npz", x=UNSEEN, y=Y[600:])
    return tmp_path


def self_seeded():
    torch.manual_seed(7)
    return dense()


def with_other_initialisers():
    module = dense()
    nn.init.orthogonal_(module[0].weight)
    nn.init.eye_(module[3].weight)
    nn.init.kaiming_normal_(module[5].weight)
    module(X)
    return module


@pytest.mark.parametrize("build", [dense, self_seeded, dense(), with_other_initialisers()], ids=range(4))
def test_an_untrained_model_is_left_as_it_is(folder, build):
    job = job_of(build, folder, {"train": "train.npz"})
    start = started(job).start
    assert start.job == job and not start.order and not start.own
    assert start.networks["small"].scaler


@pytest.mark.parametrize("way", ["checkpoint", "loaded by build", "module"])
def test_trained_weights_are_found_however_they_come(tmp_path, trained, way):
    def build():
        module = dense()
        module.load_state_dict(trained.state_dict())
        return module

    torch.save(trained.state_dict(), tmp_path / "start.pt")
    keys = {"checkpoint": {"build": dense, "checkpoint": "start.pt"}, "loaded by build": {"build": build}}
    result = started(job_of(folder=tmp_path, **keys.get(way, {"build": trained})))
    job = result.start.job
    assert (job.model.pretrained, job.model.scaler, job.train.lr) == (True, False, 0.05)
    assert result.start.order and not result.start.networks["small"].scaler and not result.start.own
    torch.testing.assert_close(result.output("large", X), copy.deepcopy(trained)(X))


@pytest.mark.parametrize(("units", "steps"), [(8, 200), (128, 15)])
def test_a_small_or_briefly_trained_module_with_no_norms_is_found_too(tmp_path, units, steps):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, units), nn.ReLU(), nn.Linear(units, 4))
    fitted(module, lambda: functional.cross_entropy(module(X), Y), steps)
    assert started(job_of(module, tmp_path)).start.job.model.pretrained


def test_a_job_can_deny_that_its_weights_are_trained(tmp_path, trained):
    job = job_of(trained, tmp_path)
    assert not started(override(job, ["model.pretrained=false"])).start.order


@pytest.mark.parametrize("name", ["Mobile", "Vit", "ConvLstm", "Shuffled"])
def test_any_structure_computes_the_same_in_its_new_order_and_gets_its_own_back(tmp_path, name):
    torch.manual_seed(0)
    module = UNMODIFIED[name]().eval()
    with torch.no_grad():
        for tensor in module.parameters():
            tensor.mul_(2 * torch.rand_like(tensor))
    result = started(job_of(module, tmp_path, input=[2, 6, 6], classes=3, pretrained=True))
    assert any(list(units) != sorted(units) for units in result.start.order.values())

    original = copy.deepcopy(module)
    module.load_state_dict(result.tensors("large"), strict=False)
    x = torch.randn(8, 2, 6, 6)
    torch.testing.assert_close(module(x), original(x), atol=1e-4, rtol=1e-4)
    restore_order(module, result.groups, result.start.order)
    torch.testing.assert_close(module.state_dict(), original.state_dict(), atol=0, rtol=0)


class Gated(nn.Module):
    """A residual stream with a depthwise branch and a gate."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(2, 8, 1), nn.BatchNorm1d(8), nn.ReLU())
        self.expand = nn.Sequential(nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 3, padding=1, groups=8), nn.BatchNorm1d(8))
        self.gate = nn.Conv1d(2, 8, 1)
        self.project = nn.Conv1d(8, 8, 1)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        stream = self.stem(x)
        stream = stream + self.project(self.expand(stream).relu() * self.gate(x).sigmoid())
        return self.head(stream.mean(2))


@pytest.mark.parametrize("freeze", [[], ["stem", "expand"]])
def test_units_that_a_norm_or_a_gate_silences_come_last_although_their_weights_are_large(tmp_path, freeze):
    torch.manual_seed(0)
    module = Gated()
    with torch.no_grad():
        silent = [0, 1, 4, 6]
        module.stem[0].weight[silent] *= 10
        module.stem[1].weight[silent] = 0
        module.project.weight[silent] = 0
        module.project.bias[silent] = 0
        module.expand[1].weight[:4] *= 10
        module.expand[2].bias[:2] = -50
        module.gate.bias[2:4] = -50
    job = job_of(module, tmp_path, input=[2, 4], freeze=freeze, pretrained=True)
    x = X.view(-1, 2, 4)
    torch.testing.assert_close(started(job).output("small", x), module.train(not freeze)(x), atol=1e-5, rtol=1e-4)


def test_many_dead_units_do_not_pass_for_a_nested_order(tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 4))
    with torch.no_grad():
        module[0].bias[torch.rand(512) < 0.75] = -50
    fitted(module, lambda: functional.cross_entropy(module(X[:600]), Y[:600]))
    small = started(job_of(module, tmp_path, pretrained=True)).output("small", UNSEEN)
    torch.testing.assert_close(small, module(UNSEEN), atol=1e-4, rtol=1e-4)


def test_a_model_that_was_trained_as_nested_tiers_keeps_its_order_and_its_scaler(tmp_path):
    def build(width):
        units = int(32 * width)
        return nn.Sequential(nn.Linear(8, units), nn.Tanh(), nn.Linear(units, 4))

    def loss():
        hidden = module[0](X[:600])
        narrow = functional.linear((2 * hidden[:, :16]).tanh(), module[2].weight[:, :16], module[2].bias)
        return 4 * functional.cross_entropy(narrow, Y[:600]) + functional.mse_loss(module(X[:600]), narrow)

    torch.manual_seed(0)
    module = build(1)
    torch.save(fitted(module, loss).state_dict(), tmp_path / "start.pt")
    start = started(job_of(build, tmp_path, checkpoint="start.pt")).start
    assert not start.order and start.job.model.scaler and start.networks["small"].scaler


def test_features_under_a_fresh_head_recover_with_statistics_of_their_own(folder, trained):
    def build():
        module = copy.deepcopy(trained)
        module[5] = nn.Linear(32, 4)
        return module

    result = started(job_of(build, folder, {"train": "train.npz"}, freeze=["[0-3]"]))
    own = result.start.own["small"]
    assert "of its features" in result.said and not own.keys() & {"5.weight", "5.bias"}
    narrow = dense(0.5).eval()
    narrow.load_state_dict(result.tensors("small"), strict=False)
    torch.testing.assert_close(own["1.running_mean"], narrow[0](X[:600]).mean(0), atol=0.05, rtol=0)
    wanted = copy.deepcopy(trained).eval()[:5](UNSEEN)[:, list(result.start.order["3.weight:0"][:16])]
    assert functional.mse_loss(narrow[:5](UNSEEN), wanted) < 0.2 * wanted.var(0).mean()


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 16)
        self.memory = nn.GRU(16, 16, batch_first=True)
        self.head = nn.Linear(16, 6)

    def forward(self, x):
        return self.head(self.memory(self.table(x))[0])


@pytest.mark.parametrize("task", ["regression", "autoencoder", "multi-label", "masked-token"])
def test_every_task_recovers_from_samples_with_no_labels(tmp_path, task):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8))
    x = X
    keys = {} if task == "autoencoder" else {"outputs": 8}
    if task == "masked-token":
        module = Words()
        x = torch.randint(5, (900, 3)).float()
        x[600:, 1] = 5
        keys = {"input": [3], "vocabulary": 6}
    np.savez(tmp_path / "other.npz", x=x[:600])
    result = started(job_of(module, tmp_path, {"distil": "other.npz"}, task=task, pretrained=True, **keys))
    sliced = Started(replace(result.start, own={}), result.groups, [])

    def error(tiers):
        found = tiers.output("small", x[600:])
        wanted = tiers.output("large", x[600:])
        if task == "masked-token":  # Only the probabilities of a hidden token count.
            return functional.mse_loss(found[:, 1].softmax(1), wanted[:, 1].softmax(1))
        return functional.mse_loss(found, wanted)

    assert error(result) < 0.5 * error(sliced)


def test_distillation_repeats_whatever_the_labels_and_the_test_data(folder, trained):
    first = started(job_of(trained, folder, {"train": "train.npz"})).start
    np.savez(folder / "train.npz", x=X[:600], y=Y[:600].flip(0))
    second = started(job_of(trained, folder, {"train": "train.npz", "test": "test.npz"})).start
    assert first.own["small"] and first.order == second.order
    torch.testing.assert_close(first.own, second.own, atol=0, rtol=0)


def test_a_tier_that_distillation_cannot_help_stays_a_slice(folder, trained, monkeypatch):
    monkeypatch.setattr("tierfed_export.pretrained.distillation.RATE", 0.0)
    result = started(job_of(trained, folder, {"train": "train.npz"}))
    assert not result.start.own["small"] and "stays a slice" in result.said


@pytest.mark.parametrize(
    ("data", "keys"),
    [
        ({"test": "test.npz"}, {}),
        ({"train": "train.npz", "distil": False}, {}),
        ({"train": "train.npz"}, {"privacy": {"epsilon": 3}}),
        ({"train": "train.npz"}, {"slicing": {"units": "rolling"}}),
    ],
)
def test_some_jobs_are_not_distilled(folder, trained, data, keys):
    assert not started(job_of(trained, folder, data, keys, freeze=["1"])).start.own


@pytest.mark.parametrize(
    ("distil", "keys", "message"),
    [
        ("./test.npz", {}, "names the test data"),
        ("nowhere", {}, "data.distil: there is no"),
        (".", {"privacy": {"epsilon": 3}}, "no noise covers"),
    ],
)
def test_samples_that_must_not_be_used_are_refused(folder, trained, distil, keys, message):
    with pytest.raises(UsageError, match=message):
        export(
            job_of(trained, folder, {"train": "train.npz", "test": "test.npz", "distil": distil}, keys, freeze=["1"])
        )


def test_a_fleet_starts_from_recovered_tiers_and_releases_the_users_own_order(folder, trained, monkeypatch):
    monkeypatch.undo()  # It takes all its steps.
    data = {"train": "train.npz", "test": "test.npz"}
    fleet = [{"board": "server", "tier": "large"}, {"board": "server", "tier": "small"}]
    job = job_of(trained, folder, data, {"rounds": 2, "fleet": fleet, "round": {"devices": 2}}, freeze=["0"])
    bundle = export(job)
    model = bundle.card.models[MAIN]
    with pytest.raises(UsageError, match="no noise covers"):
        bundle.with_settings(["privacy.epsilon=3"])

    def answers(tier):
        inputs = {"weights": bundle.weights[MAIN][prefix(model, tier)], "x": UNSEEN.numpy()}
        (norm,) = Session(bundle.graph(tier, "norm")).run(inputs)
        return Session(bundle.graph(tier, "infer")).run(inputs | {"norm": norm})[0]

    wide, narrow = map(answers, model.tiers)
    np.testing.assert_allclose(wide, copy.deepcopy(trained)(UNSEEN).detach(), atol=1e-4)
    assert (narrow.argmax(1) == wide.argmax(1)).mean() > 0.85

    status = emulate(job, folder / "run", bundle=bundle, workers=1, report=False)
    accuracy = (wide.argmax(1) == Y[600:].numpy()).mean()
    assert status.tiers["large"].first_score.accuracy == pytest.approx(accuracy, abs=0.02)
    assert min(status.tiers["small"].first_score.accuracy, *status.accuracy.values()) > accuracy - 0.05
    assert not release(folder / "run", folder / "out", formats=["torch"]).skipped
    released = dense().eval()
    released.load_state_dict(torch.load(folder / "out/large.pt", weights_only=True))
    assert released[0].weight.equal(trained[0].weight)
    assert (released(UNSEEN).argmax(1) == Y[600:]).float().mean() == pytest.approx(status.accuracy["large"])


@pytest.mark.parametrize(("freeze", "folded"), [(["0"], 300), ([], 256)])
def test_frozen_features_are_not_folded(tmp_path, freeze, folded):
    module = nn.Sequential(nn.Linear(8, 300), nn.Mish(), nn.Linear(300, 4))
    job = Job(name="test", model={"build": module, "input": [8], "classes": 4, "freeze": freeze}, folder=tmp_path)
    model = export(job).card.models[MAIN]
    assert model.no_table and HeadLayout.of(model, model.tiers[0]).folded == folded
