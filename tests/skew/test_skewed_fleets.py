"""Fleets whose devices have different classes, under the default settings."""

from copy import copy
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from msgspec import structs

import tierfed
from support.projects import fleet
from support.toys import MODELS, Toy, samples
from support.virtual import Rig, run
from tierfed.heads.features import FeatureSums
from tierfed.job.loader import override, restore_job, written_keys
from tierfed.protocol import messages
from tierfed.protocol.events import Packet
from tierfed.submodels import slices
from tierfed_agent.tasks import plain
from tierfed_broker.cli.status_table import print_status
from tierfed_broker.models.evaluation import Evaluator
from tierfed_broker.orders import Switch
from tierfed_broker.state.database import read_state
from tierfed_emulator import emulate
from tierfed_export import export

HALVES = fleet("board='pi4',count=4,tier='large'", "board='pi4',count=4,tier='small'")
ONE_EACH = (HALVES, "data.split=labels:1", "rounds=6")
LOCAL = "train.gradient_rounds=false"


@pytest.fixture(scope="module")
def normed(tmp_path_factory):
    """Two batch norms, and a dense last layer."""
    return Toy(tmp_path_factory.mktemp("normed"), "model.build=model.py:conv", "model.scaler=false")


def with_owners(project, owners, rows=slice(None)):
    """The project, with its training samples dealt out by hand."""
    dealt = copy(project)
    dealt.train = replace(project.train, owners=owners.astype(str)).take(rows)
    return dealt


def torch_model(project, tier, weights):
    scope = {}
    exec(MODELS, scope)
    model = scope["conv"](tier.width, outputs=4)
    torch.nn.utils.vector_to_parameters(torch.tensor(weights), model.parameters())
    return model


def pooled_statistics(model, x):
    """Each norm's input, when all the samples are one batch."""
    seen = []
    for layer in model:
        if isinstance(layer, torch.nn.BatchNorm1d):
            layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].transpose(0, 1).flatten(1)))
    with torch.no_grad():
        model.train()(torch.tensor(x))
    return np.stack([torch.cat([v.mean(1) for v in seen]), torch.cat([v.var(1, correction=0) for v in seen])])


def probabilities(folder, tier, x):
    logits = onnxruntime.InferenceSession(folder / "models" / f"{tier}.onnx").run(None, {"x": x})[0]
    return torch.tensor(logits).softmax(1).numpy()


@pytest.fixture(scope="module")
def one_class_each(normed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-each")
    rig = Rig(normed, folder, *ONE_EACH)
    rig.finish()
    return rig, folder


def test_one_class_on_each_device_learns_nearly_as_well_as_an_even_split(normed, one_class_each, tmp_path):
    status = one_class_each[0].status
    even = run(normed, tmp_path / "even", HALVES, "rounds=6")
    released = run(normed, tmp_path / "local", *ONE_EACH, LOCAL, "train.refit=false")
    assert (status.gradient_rounds, status.skew) == (True, 1)
    assert not even.gradient_rounds and even.skew < 0.02
    for name, tier in status.tiers.items():
        assert tier.head == "solved" and tier.promoted == 6
        assert tier.score.accuracy > even.accuracy[name] - 0.08
        assert tier.score.accuracy > released.accuracy[name] + 0.3
    assert all(device.error is None for device in status.devices.values())
    assert status.history[-1].loss < status.history[0].loss


def test_gradients_are_sparse_and_quantized_and_wide_devices_train_the_narrow_tier_too(one_class_each):
    rig, _ = one_class_each
    tasks = [task for task in rig.messages("task") if task.kind == "gradient"]
    assert {(task.tier, task.nested) for task in tasks} == {("large", "small"), ("small", "")}
    assert {(task.density, task.bits) for task in tasks} == {(0.25, 4)}
    assert rig.status.traffic.updates < rig.status.traffic.updates_float32 / 12


def test_probabilities_are_calibrated(one_class_each):
    x, y = samples(4000, 9)
    for tier in ("large", "small"):
        found = probabilities(one_class_each[1], tier, x)
        assert abs(found.max(1).mean() - np.mean(found.argmax(1) == y)) < 0.06


@pytest.mark.parametrize("settings", [(), (LOCAL,)], ids=["gradient rounds", "local steps"])
def test_norm_statistics_are_those_of_the_pooled_data(normed, tmp_path, settings):
    run(normed, tmp_path, *ONE_EACH, "rounds=3", *settings)
    state = read_state(tmp_path)
    for tier in normed.model.tiers:
        usable = state.usable[tier.name]
        expected = pooled_statistics(torch_model(normed, tier, usable.weights), normed.train.x)
        np.testing.assert_allclose(usable.norm, expected, rtol=2e-3, atol=1e-4)


def test_the_devices_gradients_add_up_to_that_of_the_pooled_data(normed, tmp_path):
    few = with_owners(normed, normed.train.y, slice(160))
    exact = ("compress={density=1.0,bits=32}", "limits={clip=0,screen=false}", "data.split=device")
    rig = Rig(few, tmp_path, fleet("board='pi4',count=4,tier='large'"), *exact)
    rig.run_until(lambda: rig.record.probed)
    weights = rig.state.weights.copy()
    fitted = dict(rig.state.fitted)
    rig.run_until(lambda: rig.record.rounds)

    expected = np.zeros_like(weights)
    for tier in normed.model.tiers:
        places = slices.prefix(normed.model, tier)
        model = torch_model(normed, tier, weights[places]).eval()
        means, variances = torch.tensor(fitted[f"norm/{tier.name}"]).view(2, -1)
        norms = [layer for layer in model if isinstance(layer, torch.nn.BatchNorm1d)]
        sizes = [norm.num_features for norm in norms]
        for norm, mean, variance in zip(norms, means.split(sizes), variances.split(sizes), strict=True):
            norm.running_mean = mean
            norm.running_var = variance
        head = torch.tensor(fitted[f"round/{tier.name}"]).view(4, -1)
        outputs = model[:-1](torch.tensor(few.train.x)) @ head[:, :-1].T + head[:, -1]
        (outputs - torch.eye(4)[few.train.y]).square().sum().backward()
        gradient = torch.cat([tensor.grad.flatten() for tensor in model[:-1].parameters()]).numpy()
        expected[places[: len(gradient)]] -= gradient
    found = rig.state.moments["muon.momentum"]
    np.testing.assert_allclose(found / np.linalg.norm(found), expected / np.linalg.norm(expected), atol=2e-4)


def narrow_class(project):
    """Class 3 lies only on the two narrow devices."""
    turn = np.arange(len(project.train))
    return with_owners(project, np.where(project.train.y == 3, 2 + turn % 2, turn % 2))


def test_the_widest_tier_learns_a_class_that_only_narrow_devices_have(normed, tmp_path):
    pinned = fleet("board='pi4',count=2,tier='large'", "board='pi4',count=2,tier='small'")
    status = Rig(narrow_class(normed), tmp_path, pinned, "data.split=device").finish()
    assert status.tiers["large"].score.recall[3] > 0.8
    assert not status.tiers["large"].missing_classes
    assert [device.tier for device in status.devices.values()] == ["large", "large", "small", "small"]


def test_the_status_names_a_class_whose_devices_cannot_run_a_tier(normed, tmp_path, capsys):
    memory = normed.model.tiers[1].ram(2)
    rig = Rig(narrow_class(normed), tmp_path, fleet("board='pi4',count=4"), "data.split=device")

    def with_little_memory(packet, up):
        if packet.kind != "report" or packet.device in ("pi4-0", "pi4-1"):
            return [packet]
        return [Packet.of(packet.device, structs.replace(messages.Report.decode(packet.payload), memory=memory + 2000))]

    rig.copies = with_little_memory
    status = rig.finish()
    assert status.tiers["large"].missing_classes == ("3",)
    assert status.tiers["small"].missing_classes == ()
    print_status(status, tmp_path)
    assert "large has not learnt class 3" in capsys.readouterr().out


@pytest.mark.parametrize("machines", [range(8), [0, 5]], ids=["spread", "on two"])
def test_rare_faults_are_caught(tmp_path, machines):
    def made(count, seed):
        rng = np.random.default_rng(seed)
        y = (np.arange(count) % 50 == 0).astype(int)
        device = np.where(y, np.resize(list(machines), count // 50).repeat(50), np.arange(count) % 8)
        return {"x": rng.normal(size=(count, 6)) + 1.1 * y[:, None], "y": y, "device": device}

    np.savez(tmp_path / "train.npz", **made(3000, 0))
    np.savez(tmp_path / "test.npz", **made(10000, 1))
    (tmp_path / "job.toml").write_text(
        """
        name = "rare"
        rounds = 8
        model = { build = "tierfed_export.zoo:mlp", input = [6], classes = 2, args = { hidden = [8] } }
        tiers = { only = 1.0 }
        data = { train = "train.npz", test = "test.npz" }
        fleet = [{ board = "pi4", count = 8 }]
        """
    )
    status = emulate(tmp_path / "job.toml", tmp_path / "run", workers=1, report=False)
    assert min(status.tiers["only"].score.recall) > 0.7  # The best possible is 0.91 for both.
    assert status.tiers["only"].score.balanced_accuracy > 0.82


def test_no_sum_is_over_fewer_than_five_samples(normed, tmp_path, monkeypatch):
    owners = normed.train.y.copy()
    owners[np.flatnonzero(owners == 1)[:2]] = 0
    owners[np.flatnonzero(owners == 2)[:2]] = 4
    drafts = []
    finish = plain.finish
    monkeypatch.setattr(plain, "finish", lambda *given: drafts.append(given[2]) or finish(*given))
    for number, settings in enumerate([(), (LOCAL,)]):
        five = (fleet("board='pi4',count=5"), "data.split=device", *settings)
        status = Rig(with_owners(normed, owners), tmp_path / str(number), *five).finish()
        assert status.phase == "done"
        assert status.devices["pi4-4"].error is None
    counts = [count for draft in drafts for sums in draft.features.values() for count in sums.counts if count]
    assert min(counts) >= 5
    sections = [section for draft in drafts for section in draft.outcome.sections.items()]
    assert min(int.from_bytes(contents[:4], "little") for name, contents in sections if name.startswith("norm/")) >= 5


@pytest.mark.parametrize("lie", ["means", "scatter", "gradient"])
def test_one_device_cannot_set_the_head_or_the_step(normed, one_class_each, tmp_path, monkeypatch, lie):
    rig = Rig(normed, tmp_path, *ONE_EACH)
    finish = plain.finish

    def lying(context, procedure, draft):
        if np.array_equal(context.data.x[0], first_sample):
            for tier, sums in draft.features.items():
                wrong = {"means": (1e6 + sums.means, sums.scatter), "scatter": (sums.means, 1e12 * sums.scatter)}
                draft.features[tier] = FeatureSums(sums.counts, *wrong.get(lie, (sums.means, sums.scatter)))
            if lie == "gradient" and draft.change is not None:
                draft.change = -1e5 * draft.change
        return finish(context, procedure, draft)

    first_sample = rig.devices["pi4-0"].worker.data(normed.schema).x[0]
    monkeypatch.setattr(plain, "finish", lying)
    status = rig.finish()
    assert status.accuracy["large"] > one_class_each[0].status.accuracy["large"] - 0.15
    assert (status.devices["pi4-0"].quarantine is not None) == (lie == "gradient")


def test_a_trained_head_that_is_better_stays(normed, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tierfed_broker.stages.passes.heads._solved",
        lambda context, sums: np.eye(4, sums.means.shape[1] + 1, dtype="f4"),
    )
    status = run(normed, tmp_path / "a", HALVES)
    assert {tier.head for tier in status.tiers.values()} == {"trained"}
    assert status.accuracy == pytest.approx(run(normed, tmp_path / "b", HALVES, "train.refit=false").accuracy, abs=0.03)


@pytest.mark.parametrize("older", [{"pi4-0"}, {f"pi4-{number}" for number in range(8)}], ids=["one", "all"])
def test_devices_that_speak_the_released_protocol_go_on_training(normed, tmp_path, older):
    rig = Rig(normed, tmp_path, *ONE_EACH, "rounds=3")

    def as_released(packet, up):
        if packet.kind != "report" or packet.device not in older:
            return [packet]
        return [Packet.of(packet.device, structs.replace(messages.Report.decode(packet.payload), protocol=1))]

    rig.copies = as_released
    status = rig.finish()
    assert status.phase == "done" and not status.gradient_rounds
    assert status.seconds < 60  # Nothing waits for them to do what they cannot.
    for name in older:
        assert status.devices[name].updates == 3
        assert {task.kind for task in rig.messages("task", name)} <= {"train", "measure", "evaluate"}
    assert (status.tiers["large"].head == "solved") == (len(older) == 1)


@pytest.mark.parametrize("settings", [("method=heterofl",), ("method=fedavg",), ("privacy.epsilon=8",)], ids=str)
def test_presets_and_differential_privacy_ask_for_no_sums(toy, tmp_path, settings):
    rig = Rig(toy, tmp_path, *ONE_EACH, "rounds=2", *settings)
    assert rig.finish().phase == "done"
    assert {task.kind for task in rig.messages("task")} <= {"train", "evaluate"}


def test_a_job_that_is_switched_to_differential_privacy_leaves_gradient_rounds_for_good(toy, tmp_path):
    rig = Rig(toy, tmp_path, *ONE_EACH)
    rig.run_until(lambda: rig.record.gradient_rounds)
    rig.sent.clear()
    rig.order(Switch(settings=("privacy.epsilon=8",)))
    assert rig.finish().rounds == 6
    assert {task.kind for task in rig.messages("task")} <= {"train", "evaluate"}


def test_a_round_goes_on_without_a_device_that_left_between_its_halves(toy, tmp_path):
    rig = Rig(toy, tmp_path, *ONE_EACH, "rounds=3")
    rig.run_until(lambda: rig.record.probed)
    rig.copies = lambda packet, up: [] if packet.device == "pi4-1" else [packet]
    status = rig.finish()
    assert status.phase == "done"
    assert [len(entry.devices) for entry in status.history] == [7, 7, 7]
    assert status.accuracy["large"] > 0.8


def test_a_gateway_that_restarts_between_the_halves_ends_with_the_same_model(normed, one_class_each, tmp_path):
    first = Rig(normed, tmp_path, *ONE_EACH)
    first.run_until(lambda: first.record.rounds == 2 and first.record.probed)
    first.gateway.close()
    second = Rig(normed, tmp_path, *ONE_EACH)
    second.finish()
    np.testing.assert_allclose(second.state.weights, one_class_each[0].state.weights, atol=1e-3)


def test_a_target_is_met_by_a_solved_head_and_that_model_is_kept(normed, tmp_path):
    for number, settings in enumerate([ONE_EACH, (HALVES, "train.lr=1e-4", "model.scaler=false")]):
        status = run(normed, tmp_path / str(number), *settings, "rounds=20", "target=0.6")
        large = status.tiers["large"]
        assert status.reached == status.rounds == large.promoted < 5
        assert large.head == "solved" and large.score.accuracy >= 0.6


def test_no_sums_are_asked_for_while_even_a_head_solved_on_the_test_data_misses_the_target(toy, tmp_path):
    mislabelled = copy(toy)
    mislabelled.test = replace(toy.test, y=np.random.default_rng(0).permutation(toy.test.y))
    for project, is_promising in ((mislabelled, False), (toy, True)):
        rig = Rig(project, tmp_path / str(is_promising), HALVES, "train.lr=1e-4", "rounds=3", "target=0.8")
        rig.run_until(lambda rig=rig: rig.record.rounds == 3 or rig.record.reached)
        assert any(task.features for task in rig.messages("task")) == is_promising


def test_the_gateway_sums_the_features_that_torch_finds_in_the_test_data(normed, one_class_each):
    rig = one_class_each[0]
    tier = rig.bundle.card.models["main"].tiers[0]
    usable = rig.state.usable[tier.name]
    model = torch_model(normed, tier, usable.weights).eval()
    norms = [layer for layer in model if isinstance(layer, torch.nn.BatchNorm1d)]
    by_layer = torch.tensor(usable.norm).split([layer.num_features for layer in norms], dim=1)
    for layer, (mean, variance) in zip(norms, by_layer, strict=True):
        layer.running_mean = mean
        layer.running_var = variance
    with torch.no_grad():
        features = model[:-1](torch.tensor(normed.test.x)).numpy()
    sums = Evaluator(rig.bundle, normed.test).feature_sums(tier, usable)
    for label, mean in enumerate(sums.means):
        np.testing.assert_allclose(mean, features[normed.test.y == label].mean(axis=0), rtol=1e-3, atol=1e-3)


def test_a_model_whose_last_layer_is_not_dense_gets_exact_norms_and_keeps_to_local_steps(normed, tmp_path):
    (tmp_path / "model.py").write_text(
        "from torch import nn\n"
        "def build(width):\n"
        "    ending = nn.Conv1d(4, 4, 3), nn.AdaptiveMaxPool1d(1), nn.Flatten()\n"
        "    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), *ending)\n"
    )
    job = tierfed.load_job(normed.job_file, [f"model.build='{tmp_path}/model.py:build'", "tiers={large=1.0}"])
    bundle = export(job)
    model = bundle.card.models["main"]
    assert model.head is None and "gradient" not in model.tiers[0].graphs
    own = with_owners(normed, normed.train.y)
    own.exported = bundle
    rig = Rig(own, tmp_path / "run", fleet("board='pi4',count=4"), "data.split=device")
    assert not rig.finish().gradient_rounds
    assert {task.kind for task in rig.messages("task")} == {"train", "measure", "sum", "evaluate"}


@pytest.mark.parametrize(
    ("settings", "rate", "schedule"),
    [
        ((), 0.2, "cosine"),
        (("model.task=regression",), 0.05, "cosine"),
        (("train.lr=0.2",), 0.2, "constant"),
        (("train.schedule=cosine",), 0.05, "cosine"),
        (("method=heterofl",), 0.05, "constant"),
    ],
)
def test_the_default_rate_follows_the_task_and_survives_a_bundle(tmp_path, settings, rate, schedule):
    task = 'task = "regression"' if settings == ("model.task=regression",) else "classes = 2"
    (tmp_path / "job.toml").write_text(f'name = "n"\nmodel = {{ build = "m.py:f", input = [3], {task} }}')
    job = tierfed.load_job(tmp_path / "job.toml", settings)
    stored = restore_job(job.model_dump(mode="json"), written_keys(job))
    for each in (job, stored, override(stored, ["rounds=7"])):
        assert (each.train.lr, each.train.schedule) == (rate, schedule)


def test_a_job_that_was_stored_with_the_constant_rate_keeps_it(tmp_path):
    (tmp_path / "job.toml").write_text('name = "n"\nmodel = { build = "m.py:f", input = [3], classes = 2 }')
    dump = tierfed.load_job(tmp_path / "job.toml").model_dump(mode="json")
    dump["train"] |= {"lr": 0.05, "schedule": "constant"}
    train = override(restore_job(dump, ()), ["rounds=7"]).train
    assert (train.lr, train.schedule) == (0.05, "constant")
