"""The ways to train narrow tiers, each against plain torch or by what reaches the devices."""

import runpy
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs
from torch import nn

from support.projects import TRAINED_ONLY, fleet
from support.virtual import Rig
from tierfed.card import MAIN
from tierfed.compression.quantization import FINAL_BITS, quantize
from tierfed.submodels import slices
from tierfed.training.batches import epoch
from tierfed_agent.storage.database import AgentStore
from tierfed_agent.storage.residual import Residual
from tierfed_agent.storage.state import AgentState
from tierfed_export import export

WIDTHS = {"large": 1.0, "medium": 0.5, "small": 0.25}
TIERS = fleet(*(f"board='pi4',tier='{tier}'" for tier in WIDTHS))
ONE_ROUND = ("rounds=1", "train.steps=8", "train.momentum=0", "compress.density=1", "compress.bits=32")


def with_bundle(project, bundle):
    other = object.__new__(type(project))
    vars(other).update(vars(project), exported=bundle, model=bundle.card.models[MAIN])
    return other


@pytest.fixture(scope="module")
def fjord(project):
    return with_bundle(project, export(project.bundle("method=fjord").job))


class Reference:
    """The starter model in plain torch, with any choice of its two layers' channels."""

    def __init__(self, project, weights):
        self.build = runpy.run_path(project.folder / "model.py")["build"]
        self.whole = self.build(1.0)
        nn.utils.vector_to_parameters(torch.tensor(weights), self.whole.parameters())

    def __call__(self, width, x, first=None, second=None):
        first = first or list(range(int(16 * width)))
        second = second or list(range(int(32 * width)))
        rows = {"0": first, "1": first, "4": second, "5": second, "9": slice(None)}
        parts = {name: tensor[rows[name[0]]] for name, tensor in self.whole.named_parameters()}
        parts["4.weight"] = parts["4.weight"][:, first]
        parts["9.weight"] = parts["9.weight"][:, second]
        return torch.func.functional_call(self.build(width), parts, torch.tensor(x))

    def train(self, task, data, loss):
        optimizer = torch.optim.SGD(self.whole.parameters(), lr=task.lr, weight_decay=task.decay)
        for rows in list(epoch(len(data), task.batch, np.random.default_rng(task.seed)))[: task.steps]:
            optimizer.zero_grad()
            loss(data.x[rows], torch.tensor(data.y[rows])).backward()
            optimizer.step()
        return nn.utils.parameters_to_vector(self.whole.parameters()).detach().numpy()


@pytest.mark.parametrize("distil", [True, False])
def test_ordered_dropout_agrees_with_torch(fjord, tmp_path, distil):
    rig = Rig(fjord, tmp_path, fleet("board='pi4'"), *ONE_ROUND, f"slicing.distil={str(distil).lower()}")
    rig.finish()
    task = rig.messages("task")[0]
    reference = Reference(fjord, fjord.exported.weights[MAIN])
    draws = np.random.default_rng([task.seed, 3])
    drawn = set()

    def loss(x, y):
        drawn.add(width := [1.0, 0.5, 0.25][draws.integers(3)])
        if not distil or width == 1:
            return nn.functional.cross_entropy(reference(width, x), y)
        teacher = reference(1.0, x)
        taught = nn.functional.cross_entropy(reference(width, x), teacher.detach().softmax(1))
        return nn.functional.cross_entropy(teacher, y) + taught

    np.testing.assert_allclose(rig.state.weights, reference.train(task, fjord.train, loss), atol=1e-5)
    assert len(drawn) == 3


@pytest.mark.parametrize("units", ["rolling", "random"])
def test_a_moving_slice_agrees_with_torch(fjord, tmp_path, units):
    settings = (f"slicing.units={units}", "slicing.stride=3", "slicing.ordered_dropout=false", "train.weight_decay=0")
    rig = Rig(fjord, tmp_path, fleet("board='pi4',tier='medium'"), *ONE_ROUND, "rounds=2", *settings)
    rig.run_until(lambda: rig.status.rounds == 1)
    reference = Reference(fjord, rig.state.weights)
    rig.finish()
    task = rig.messages("task")[1]
    first, second = (kept.tolist() for kept in task.submodel.units(fjord.model).values())
    assert first == [0, 1, 2, 3, 4, 13, 14, 15] if units == "rolling" else first != list(range(8))
    expected = reference.train(
        task, fjord.train, lambda x, y: nn.functional.cross_entropy(reference(0.5, x, first, second), y)
    )
    np.testing.assert_allclose(rig.state.weights, expected, atol=1e-5)
    assert [tier.version for tier in rig.status.tiers.values()] == [None, 2, 2]


def test_tiers_drawn_each_round_stay_within_a_devices_own(project, tmp_path):
    rig = Rig(project, tmp_path, TIERS, "method=heterofl", "rounds=30", "train.steps=1", "slicing.assignment=per-round")
    assert [device.tier for _, device in sorted(rig.finish().devices.items())] == list(WIDTHS)
    for index in range(3):
        drawn = Counter(task.tier for task in rig.messages("task", f"pi4-{index}") if task.kind == "train")
        assert set(drawn) == set(list(WIDTHS)[index:])
        assert min(drawn.values()) >= 5


FINISHING = (TIERS, "rounds=4", "train.steps=3", "slicing.finish=0.5", "round.quorum=3")


def test_finishing_trains_each_narrow_tier_alone_and_leaves_the_shared_model(project, tmp_path):
    plain = Rig(project, tmp_path / "a", *FINISHING, *TRAINED_ONLY, "slicing.finish=0")
    rig = Rig(project, tmp_path / "b", *FINISHING, *TRAINED_ONLY)
    plain.finish()
    status = rig.finish()
    assert (status.rounds, len(status.history), status.rounds_failed) == (4, 4, 0)
    assert np.array_equal(rig.state.weights, plain.state.weights)
    alone = [[task.tier for task in rig.messages("task", name) if task.alone] for name in rig.devices]
    assert alone == [["medium", "medium", "small", "small"]] * 2 + [["small", "small"]]
    for name in ("medium", "small"):
        shared = quantize(rig.state.weights, project.model, FINAL_BITS)[
            slices.prefix(project.model, project.model.tier(name))
        ]
        assert np.array_equal(plain.state.usable[name].weights, shared)
        assert not np.array_equal(rig.state.usable[name].weights, shared)


def test_a_restart_while_finishing_changes_nothing_and_more_rounds_start_it_afresh(project, tmp_path):
    whole = Rig(project, tmp_path / "a", *FINISHING)
    before = Rig(project, tmp_path / "b", *FINISHING)
    whole.finish()
    before.run_until(lambda: "medium" in before.state.finishing)
    before.gateway.close()
    after = Rig(project, tmp_path / "b", *FINISHING, devices=list(before.devices.values()))
    after.finish()
    for name in WIDTHS:
        np.testing.assert_allclose(after.state.usable[name].weights, whole.state.usable[name].weights, atol=1e-6)
    longer = Rig(project, tmp_path / "b", *FINISHING, "rounds=5")
    longer.run_until(lambda: longer.status.rounds == 5)
    assert not longer.state.finishing
    longer.finish()
    assert set(longer.state.finishing) == {"medium", "small"}


def test_a_residual_stays_with_the_model_that_it_is_owed_to(tmp_path):
    store = AgentStore(tmp_path)
    store.save(AgentState("run", Residual.of(np.array([3]), np.float32([1.5]), "small")))
    residual = store.load().residual
    store.close()
    assert [residual.owed_to(tier).values.tolist() for tier in ("small", "medium", "")] == [[1.5], [], []]


def test_frozen_weights_stay_as_they_were(project, tmp_path):
    first, *rest = project.model.tensors
    model = structs.replace(project.model, tensors=(structs.replace(first, role="frozen"), *rest))
    card = structs.replace(project.exported.card, models={MAIN: model})
    rig = Rig(with_bundle(project, replace(project.exported, card=card)), tmp_path, *FINISHING)
    rig.finish()
    changed = rig.state.weights != project.exported.weights[MAIN]
    assert changed[first.size :].any() and not changed[: first.size].any()
