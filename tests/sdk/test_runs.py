import numpy as np
import pytest

from tierfed.card import Axis, Model, Tensor, Tier
from tierfed.submodels.extraction import Submodel
from tierfed.submodels.runs import Runs

A = Axis(group="a")
TENSORS = (
    Tensor(name="convolution", shape=(8, 8, 5), axes=(A, A, None)),
    Tensor(name="number", shape=(), axes=()),
    Tensor(name="gates", shape=(16, 24), axes=(Axis(group="b", outer=4), Axis(group="a", inner=3))),
    Tensor(name="joined", shape=(2, 15), axes=(None, (A, 3, Axis(group="b")))),
)
COSTS = dict.fromkeys(("parameters", "train_operations", "infer_operations", "activation_bytes", "activations"), 1)
TIERS = tuple(
    Tier(name=name, width=a / 8, groups={"a": a, "b": b}, norm_channels=0, graphs={}, **COSTS)
    for name, a, b in (("large", 8, 4), ("medium", 5, 4), ("small", 2, 1))
)
MODEL = Model(groups=TIERS[0].groups, tensors=TENSORS, layers=(), tiers=TIERS)


@pytest.mark.parametrize("rule", ["prefix", "rolling", "random"])
@pytest.mark.parametrize("name", ["large", "medium", "small"])
def test_a_slices_runs_are_its_coordinates(name, rule):
    submodel = Submodel(name, rule, key=3)
    coordinates = submodel.coordinates(MODEL)
    runs = Runs.of_slice(MODEL, submodel.units(MODEL))
    assert runs == Runs.of(coordinates) and np.array_equal(runs.coordinates(), coordinates)
    assert (len(runs.edges) == 2) == (name == "large")
    gates = Runs.of_slice(MODEL, submodel.units(MODEL), TENSORS[2:3])
    assert np.array_equal(runs.among(gates), (coordinates >= 321) & (coordinates < 705))
