import numpy as np
import pytest
import torch

from tierfed.job.tables.server import ServerTable
from tierfed.protocol.messages import Task
from tierfed_broker.aggregation.fedopt import ServerOptimizer
from tierfed_broker.rounds.weighting import reach

CHANGES = np.random.default_rng(0).normal(0, 0.1, (12, 5))
ALL = np.ones(5, bool)


def step_of(optimizer, change, active):
    step = change.copy()
    optimizer(step, active)
    return step


def ours(name, **settings):
    optimizer = ServerOptimizer(ServerTable(optimizer=name, lr=0.1, **settings), {})
    return sum(step_of(optimizer, change, ALL) for change in CHANGES)


def in_torch(kind, **settings):
    weights = torch.zeros(5, dtype=torch.float64)
    optimizer = kind([weights], lr=0.1, **settings)
    for change in CHANGES:
        weights.grad = -torch.from_numpy(change)
        optimizer.step()
    return weights.numpy()


@pytest.mark.parametrize(
    ("name", "settings", "kind", "theirs"),
    [
        ("sgd", {}, torch.optim.SGD, {}),
        ("fedavgm", {}, torch.optim.SGD, {"momentum": 0.9}),
        ("fedadagrad", {}, torch.optim.Adagrad, {"eps": 1e-3}),
        ("fedadam", {"beta1": 0}, torch.optim.RMSprop, {"alpha": 0.99, "eps": 1e-3}),
    ],
)
def test_an_optimizer_agrees_with_torchs(name, settings, kind, theirs):
    np.testing.assert_allclose(ours(name, **settings), in_torch(kind, **theirs), atol=1e-5)


@pytest.mark.parametrize(("name", "variance"), [("fedadam", 0.04 * 0.99 + 0.01), ("fedyogi", 0.04 + 0.01)])
def test_two_adaptive_steps_by_hand(name, variance):
    optimizer = ServerOptimizer(ServerTable(optimizer=name), {})
    held = ALL[:1]
    assert step_of(optimizer, np.array([2.0]), held) == pytest.approx(0.01 * 0.2 / 0.201)
    assert step_of(optimizer, np.array([-1.0]), held) == pytest.approx(0.01 * 0.08 / (variance**0.5 + 0.001))


@pytest.mark.parametrize("name", ["fedavgm", "fedadagrad", "fedadam", "fedyogi"])
def test_rounds_in_which_nobody_held_a_coordinate_leave_no_trace_on_it(name):
    gappy, steady = (ServerOptimizer(ServerTable(optimizer=name), {}) for _ in range(2))
    for change in CHANGES:
        assert step_of(gappy, change, ALL)[2:] == pytest.approx(step_of(steady, change, ALL)[2:])
        step_of(gappy, change, np.arange(5) < 2)


@pytest.mark.parametrize(("momentum", "proximal"), [(0, 0), (0.9, 0), (0, 2.0)])
def test_fednovas_reach_is_how_far_torch_goes_on_a_constant_gradient(momentum, proximal):
    weight = torch.zeros(1, dtype=torch.float64)
    optimizer = torch.optim.SGD([weight], 0.05, momentum, weight_decay=proximal)
    for _ in range(7):
        weight.grad = -torch.ones_like(weight)
        optimizer.step()
    fields = dict.fromkeys(("id", "kind", "model", "tier", "weights"), "") | {"lr": 0.05, "batch": 1}
    fields |= dict.fromkeys(("version", "size", "seconds", "seed", "reserve"), 0)
    assert reach(Task(**fields, momentum=momentum, proximal=proximal), 7) == pytest.approx(weight.item())
