"""Whole rounds, against the published formulas applied to the weights that each device trained."""

from dataclasses import replace

import numpy as np
import pytest

from support.projects import TRAINED_ONLY, fleet
from support.virtual import Rig
from tierfed.submodels import slices
from tierfed.training.batches import batches_per_epoch
from tierfed_agent.tasks.train import Trained, sgd

EXACT = ("compress.density=1.0", "compress.bits=32", "round.masked_rows=false", "slicing.finish=0")
UNEVEN = fleet("board='pi4',tier='large'", "board='pi4',tier='small',slowdown=50", "board='pi-zero2',tier='large'")


def spy(rig):
    """Each training task's id, mapped to the task, the weights sent, their change and the steps."""
    seen = {}

    def trainer(context):
        trained = sgd(context)
        seen[context.task.id] = context.task, context.weights, trained.weights - context.weights, trained.steps
        return trained

    for device in rig.devices.values():
        device.worker = replace(device.worker, trainer=trainer)
    return seen


def first_round(project, folder, *settings):
    """The change of the narrow tier's weights, and for each device its change to those, samples, steps and work."""
    elastic = (
        "round.pace=0.5",
        "train.min_work=0.05",
        "train.max_work=2",
        "train.momentum=0",
        "data.split=dirichlet:1",
    )
    rig = Rig(project, folder, UNEVEN, "rounds=1", *EXACT, *elastic, *TRAINED_ONLY, *settings)
    seen = spy(rig)
    narrow = slices.prefix(project.model, project.model.tier("small"))
    status = rig.finish()
    rows = []
    for name in rig.devices:
        task, _, change, steps = seen[rig.messages("task", name)[0].id]
        samples = status.devices[name].report.samples
        rows.append(
            (change if task.tier == "small" else change[narrow], samples, steps, steps / batches_per_epoch(samples, 32))
        )
    assert len({row[2] for row in rows}) == 3
    return (rig.state.weights - project.exported.weights["main"])[narrow], *map(np.array, zip(*rows, strict=True))


def test_weighting_by_work(project, tmp_path):
    moved, changes, samples, _, work = first_round(project, tmp_path, "round.weighting=work")
    np.testing.assert_allclose(moved, np.average(changes, 0, samples * work), atol=1e-6)


def test_fednova(project, tmp_path):
    moved, changes, samples, steps, _ = first_round(project, tmp_path, "round.weighting=fednova")
    expected = np.average(steps, 0, samples) * np.average(changes / steps[:, None], 0, samples)
    np.testing.assert_allclose(moved, expected, atol=1e-6)


def test_tier_shares(project, tmp_path):
    moved, changes, samples, *_ = first_round(project, tmp_path, "round.shares={large=1,medium=1,small=3}")
    expected = (np.average(changes[::2], 0, samples[::2]) + 3 * changes[1]) / 4
    np.testing.assert_allclose(moved, expected, atol=1e-6)


@pytest.mark.parametrize("mode", ["buffered", "per-arrival"])
def test_asynchronous_merges_discount_stale_updates(project, tmp_path, mode):
    speeds = fleet(*(f"board='pi4',tier='large',slowdown={slowdown}" for slowdown in (10, 13, 17, 45)))
    rig = Rig(project, tmp_path, speeds, "rounds=12", f"server.mode={mode}", "round.weighting=equal", *EXACT)
    seen = spy(rig)
    ages = set()
    for done in range(12):
        before = rig.state.weights
        rig.run_until(lambda done=done: rig.status.rounds > done)
        merged = [seen[rig.record.devices[name].last_used] for name in rig.status.history[-1].devices]
        ages |= {done - task.version for task, *_ in merged}
        steps = [
            (1 + done - task.version) ** -0.5 * (change if mode == "buffered" else 0.6 * (sent + change - before))
            for task, sent, change, _ in merged
        ]
        assert len(steps) == (2 if mode == "buffered" else 1)
        np.testing.assert_allclose(rig.state.weights, before + np.mean(steps, 0), atol=1e-6)
    assert max(ages) >= 3
    assert rig.finish().phase == "done"


def test_a_task_that_grows_too_stale_is_called_off(project, tmp_path):
    speeds = fleet("board='pi4',tier='small'", "board='pi4',tier='small',slowdown=1000")
    status = Rig(project, tmp_path, speeds, "rounds=8", "server.mode=per-arrival", "server.max_staleness=2").finish()
    assert [(device.updates, device.refused) for device in status.devices.values()] == [(8, 0), (0, 0)]


def test_fedprox_pulls_each_step_toward_the_weights_sent(project, tmp_path):
    def change(steps, mu):
        plain = ("train.momentum=0", "train.weight_decay=0", "train.clip=0", "train.lr=0.1", "rounds=1", *EXACT)
        rig = Rig(project, tmp_path / f"{steps}-{mu}", fleet("board='pi4'"), *plain, f"train.steps={steps}", mu)
        rig.finish()
        return rig.state.weights - project.exported.weights["main"]

    expected = change(2, "train.proximal=0") - 0.1 * 3 * change(1, "train.proximal=0")
    np.testing.assert_allclose(change(2, "train.proximal=3"), expected, atol=1e-6)


@pytest.mark.parametrize("optimizer", ["fedavgm", "fedadagrad", "fedadam", "fedyogi"])
def test_an_optimizer_stays_finite_with_idle_blocks_and_an_infinite_update(project, tmp_path, optimizer):
    narrow = fleet("board='pi4',tier='medium'", "board='pi4',tier='small',count=2")
    settings = ("rounds=50", "train.steps=2", "slicing.finish=0", "round.evaluate_every=50")
    rig = Rig(project, tmp_path, narrow, f"server.optimizer={optimizer}", *settings)
    device = rig.devices["pi4-1"]
    good = device.worker
    rig.run_until(lambda: rig.status.rounds == 3)
    device.worker = replace(good, trainer=lambda context: Trained(context.weights + np.inf, 1, 0.0))
    rig.run_until(lambda: rig.status.rounds == 4)
    device.worker = good
    status = rig.finish()
    medium = slices.prefix(project.model, project.model.tier("medium"))
    assert (status.rounds, status.devices["pi4-1"].updates) == (50, 49)
    assert np.isfinite(rig.state.weights).all()
    assert np.array_equal(np.delete(rig.state.weights, medium), np.delete(project.exported.weights["main"], medium))
    assert status.accuracy["medium"] > 0.5
