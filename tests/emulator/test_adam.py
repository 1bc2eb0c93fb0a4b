"""Adam on devices: its arithmetic, its default rate, its memory, and clients that lack it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs

from support.projects import TRAINED_ONLY, fleet
from support.virtual import Rig
from tierfed.job.loader import override
from tierfed.protocol.messages import Report, Task
from tierfed.training.optimizers import optimizer_for
from tierfed.workload import make_plan, ram_bytes

ADAM = "train.optimizer=adam"


@pytest.mark.parametrize(
    ("reference", "betas", "decay", "clip"),
    [
        (torch.optim.Adam, (0.9, 0.999), 0.0, 0.0),
        (torch.optim.AdamW, (0.9, 0.999), 0.1, 1.0),
        (torch.optim.AdamW, (0.0, 0.999), 0.1, 0.0),
        (torch.optim.AdamW, (0.0, 0.0), 0.1, 1.0),
    ],
)
def test_the_steps_are_those_of_torch(reference, betas, decay, clip):
    rng = np.random.default_rng(0)
    start = rng.normal(size=50).astype(np.float32)
    required = dict.fromkeys(("version", "size", "seconds", "seed", "batch", "reserve"), 1)
    required |= dict.fromkeys(("id", "kind", "model", "tier", "weights"), "a")
    task = Task(**required, optimizer="adam", lr=0.01, momentum=betas[0], beta2=betas[1], decay=decay, clip=clip)
    ours = optimizer_for(task, start, np.arange(50) >= 45)
    weight = torch.tensor(start[:45], requires_grad=True)
    theirs = reference([weight], 0.01, betas, weight_decay=decay)
    for _ in range(30):
        gradient = np.pad(rng.normal(size=45) * 10.0 ** rng.integers(-6, 1, 45), (0, 5)).astype(np.float32)
        weight.grad = torch.tensor(gradient[:45])
        torch.nn.utils.clip_grad_norm_([weight], clip or np.inf)
        theirs.step()
        ours.step(gradient, ours.weigh(gradient))
    np.testing.assert_allclose(ours.weights[:45], weight.detach(), atol=3e-6)
    assert np.array_equal(ours.weights[45:], start[45:])


def test_the_default_rate_follows_the_optimizer(project):
    plain = override(project.exported.job, ["train={}"])
    adam = override(plain, [ADAM])
    assert (adam.train.lr, adam.train.schedule) == (0.01, "cosine")
    assert override(adam, ["train.optimizer=sgd"]).train == plain.train
    for setting in ("train.schedule=constant", "method=fedavg", "privacy.epsilon=8"):
        train = override(adam, [setting]).train
        assert (train.lr, train.momentum) == (0.003, 0.9)
    assert override(plain, ["train.lr=0.05", ADAM]).train.lr == 0.05


def test_an_agent_is_planned_a_further_vector(toy):
    large, small = toy.model.tiers
    report = Report(samples=100, memory=large.ram(16))
    assert make_plan(report, toy.model, toy.exported.job).batch == 16
    job = toy.bundle(ADAM).job
    assert make_plan(report, toy.model, job).tier == small
    report = structs.replace(report, memory=large.ram(16) + 4 * large.parameters)
    assert ram_bytes(make_plan(report, toy.model, job), report) == report.memory


@pytest.mark.parametrize(
    ("batch", "copies", "betas"), [(16, 2, (0.9, 0.999)), (8, 2, (0.9, 0.999)), (8, 1, (0, 0.999)), (4, 0, (0, 0))]
)
def test_a_board_gives_up_one_moment_after_the_other(toy, batch, copies, betas):
    report = Report(
        can="table", tier="large", samples=100, memory=toy.model.tiers[0].arena(batch, copies, accumulates=False)
    )
    plan = make_plan(report, toy.model, toy.bundle(ADAM).job)
    assert (plan.descent[:3], ram_bytes(plan, report)) == (("adam", *betas), report.memory)
    assert plan.lr == pytest.approx(0.1 * (plan.batch / 16) ** 0.5)


def test_a_fleet_learns_and_a_client_that_lacks_adam_sits_out(toy, tmp_path):
    boards = fleet("board='pi4',count=4,tier='small'", "board='pi5',tier='large'")
    rig = Rig(toy, tmp_path, boards, "train={optimizer='adam',batch=16}", "round.deadline=10", *TRAINED_ONLY)

    def as_released(packet, up):
        is_old = up and packet.device == "pi4-0"
        return [replace(packet, payload=packet.payload.replace(b'"adam":true,', b"")) if is_old else packet]

    rig.copies = as_released
    status = rig.finish()
    assert status.accuracy["large"] > 0.85
    assert (status.devices["pi4-0"].updates, status.clipped) == (0, 0)
    assert "has no Adam" in status.devices["pi4-0"].reason
    tasks = [task for task in rig.messages("task") if task.kind == "train"]
    assert {(task.optimizer, task.momentum, task.beta2) for task in tasks} == {("adam", 0.9, 0.999)}
