"""HeteRo-Select through the whole gateway and its agents, against the paper's formulas in numpy and torch."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.projects import fleet
from support.virtual import Rig, run
from tierfed import UsageError
from tierfed.submodels import slices
from tierfed_agent.tasks import curvature
from tierfed_agent.tasks.train import sgd

PUBLISHED = ("method=hetero-select", "round.selection=hetero-select", "compress.density=0.2", "compress.bits=32")
SMALL = (fleet("board='pi4',count=5"), "round.devices=3", "train.steps=4", "rounds=4", "round.evaluate_every=4")


def spy(rig):
    """Each lesson, with its device and its trained weights."""
    seen = []
    for name, device in rig.devices.items():

        def trainer(context, name=name):
            seen.append((name, context, trained := sgd(context)))
            return trained

        device.worker = replace(device.worker, trainer=trainer)
    return seen


def torch_loss(project, weights, x, y):
    model = runpy.run_path(project.folder / "model.py")["build"](1.0).double()
    shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
    parts = weights.split([shape.numel() for shape in shapes.values()])
    tensors = {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
    return torch.nn.functional.cross_entropy(
        torch.func.functional_call(model, tensors, torch.tensor(x).double()), torch.tensor(y)
    )


def test_whole_rounds_follow_the_paper(project, tmp_path):
    rig = Rig(project, tmp_path, *PUBLISHED, *SMALL, "compress.curvature=0")
    seen = spy(rig)
    weights = rig.state.weights.astype(float)
    momentum = 0
    residuals = {}
    for t, budget in enumerate([1, 0.28, 0.2, 0.12], 1):
        rig.run_until(lambda t=t: rig.status.rounds == t)
        scores = {name: rig.status.devices[name].score for name, _, _ in seen}
        total = 0
        for name, context, trained in seen:
            density = np.clip(budget * scores[name] / np.mean(list(scores.values())), 0.005, 1)
            assert (context.task.density, context.task.proximal) == pytest.approx((density, 0.1), 1e-3)
            assert context.task.lr == pytest.approx(0.05 * (1 - 0.5 * (t - 1) / 4) * (1 + scores[name]), 1e-3)
            owed = trained.weights - context.weights + residuals.get(name, 0)
            sent = owed * (np.abs(owed) >= np.sort(np.abs(owed))[-int(context.task.density * len(owed))])
            residuals[name] = (0.85 + 0.12 * (1 - budget)) * (owed - sent)
            total += scores[name] * sent / sum(scores.values())
        weights += (momentum := 0.5 * momentum + total)
        np.testing.assert_allclose(rig.state.weights, weights, atol=1e-6)
        assert len(seen) == 3
        seen.clear()
    rig.finish()
    assert (
        list({task.id: task.kind for task in rig.messages("task")}.values())[:32] == (["poll"] * 5 + ["train"] * 3) * 4
    )


def test_a_poll_gives_the_present_models_loss_and_a_silent_device_does_not_stop_the_round(project, tmp_path):
    rig = Rig(project, tmp_path, *PUBLISHED, *SMALL, "train.batch=1000", "score.poll=1")
    rig.copies = lambda packet, up: [packet] * (packet.device != "pi4-4" or packet.kind != "result")
    rig.run_until(lambda: rig.record.polled)
    rig.gateway.close()
    data = rig.devices["pi4-0"].worker.data(project.schema)
    expected = torch_loss(project, torch.tensor(rig.state.weights).double(), data.x, data.y)
    assert rig.status.devices["pi4-0"].loss == pytest.approx(float(expected), 1e-3)
    assert (rig.status.devices["pi4-4"].loss, rig.status.rounds_failed) == (None, 0)


def test_two_gradients_give_torchs_curvature_and_it_ranks_the_drawn_layers_alone(project, tmp_path):
    rig = Rig(project, tmp_path, *PUBLISHED, *SMALL, "rounds=2", "compress.curvature=2")
    seen = spy(rig)
    rig.finish()
    assert [len(context.task.curved_layers) for _, context, _ in seen[:3]] == [0] * 3
    _, context, trained = next(lesson for lesson in seen if lesson[1].task.curved)
    rng = np.random.default_rng(0)
    errors = []
    for row in range(0, 18, 2):
        rows = np.array([row, row + 1])
        probe = rng.choice(np.float32([-1, 1]), len(trained.weights))
        found = curvature.hessian_diagonal(context, trained.weights, rows, probe, rng)
        _, product = torch.autograd.functional.hvp(
            lambda weights, rows=rows: torch_loss(project, weights, context.data.x[rows], context.data.y[rows]),
            *(torch.tensor(array).double() for array in (trained.weights, probe)),
        )
        expected = probe * product.numpy() + 0.1
        errors.append(np.median(np.abs(found - expected) / np.abs(expected)))
    assert np.median(errors) < 0.02
    layers = slices.layer_of_each(project.model, context.tier)
    assert set(layers[curvature.rank_factors(context, trained.weights) != 1]) == set(context.task.curved_layers)


@pytest.mark.parametrize(
    "settings",
    [
        ("method=tiered-select", "round.selection=hetero-select"),
        ("method=fedcg", "round.selection=fedcg"),
        ("round.selection=hetero-select", "round.weighting=score", "server.mode=buffered", "rounds=30"),
    ],
)
def test_methods_learn_on_a_fleet_of_tiers_and_batteries(project, tmp_path, settings):
    status = run(project, tmp_path, "round.evaluate_every=10", *settings)
    assert (status.phase, status.refused, status.devices["esp32-2"].updates) == ("done", 0, 0)
    assert status.accuracy["large"] > 0.8
    assert sum(device.updates > 0 for device in status.devices.values()) == (4 if "method=fedcg" in settings else 6)


def test_a_restarted_gateway_remembers_past_updates(project, tmp_path):
    first = Rig(project, tmp_path, *PUBLISHED, *SMALL)
    first.run_until(lambda: first.status.rounds == 2)
    first.gateway.close()
    second = Rig(project, tmp_path, *PUBLISHED, *SMALL)
    assert {name.split("/")[0] for name in second.state.traces} == {"sketch", "sent", "direction"}
    assert all(np.array_equal(trace, second.state.traces[name]) for name, trace in first.state.traces.items())
    assert second.finish().rounds == 4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (("method=hetero-select", "server.mode=buffered"), "work on a whole cohort"),
        (("score.poll=8",), "nothing follows the score"),
        (("compress.codec=qsgd", "compress.bits=1"), "QSGD takes bits from 2 to 8"),
        (("compress.codec=qsgd", "compress.curvature=2"), "QSGD has no density"),
        (("compress.codec=qsgd", "score.density=true"), "QSGD has no density"),
        (("compress.download_bits=20",), "2 to 16, or 32"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(project, settings, cause):
    with pytest.raises(UsageError, match=cause):
        project.bundle(*settings)
