import numpy as np
import pytest

from tierfed.card import Axis, Model, Tensor, Tier
from tierfed.submodels import slices
from tierfed.submodels.extraction import Submodel

A = Axis(group="a")
TENSORS = (
    Tensor(name="convolution", shape=(8, 3, 5), axes=(A, None, None)),
    Tensor(name="number", shape=(), axes=()),
    Tensor(name="gates", shape=(16, 24), axes=(Axis(group="b", outer=4), Axis(group="a", inner=3))),
    Tensor(name="joined", shape=(2, 15), axes=(None, (A, 3, Axis(group="b")))),
)


def tier(name, a, b):
    costs = dict.fromkeys(("train_operations", "infer_operations", "activation_bytes", "activations"), 1)
    parameters = 15 * a + 1 + 12 * a * b + 2 * (a + 3 + b)
    return Tier(
        name=name, width=a / 8, groups={"a": a, "b": b}, parameters=parameters, norm_channels=0, graphs={}, **costs
    )


TIERS = (tier("large", 8, 4), tier("medium", 5, 2), tier("small", 2, 1))
MODEL = Model(groups=TIERS[0].groups, tensors=TENSORS, layers=(), tiers=TIERS)


@pytest.mark.parametrize("rule", ["prefix", "rolling", "random"])
@pytest.mark.parametrize("name", ["large", "medium", "small"])
def test_a_placement_moves_the_weights_at_a_submodels_coordinates(name, rule):
    submodel = Submodel(name, rule, key=3)
    coordinates = submodel.coordinates(MODEL)
    placement = submodel.placement(MODEL)
    whole = np.arange(TIERS[0].parameters)
    np.testing.assert_array_equal(placement.take(whole), coordinates)
    positions = np.arange(1, placement.length, 3)
    np.testing.assert_array_equal(placement.locate(positions), coordinates[positions])

    values = np.arange(placement.length) + 1000
    expected = whole.copy()
    expected[coordinates] = 2 * values + 7
    placement.put(whole, values)
    placement.add(whole, values)
    placement.add(whole, 7)
    np.testing.assert_array_equal(whole, expected)


def test_a_tier_lies_within_a_wider_one_as_it_does_in_the_whole_model():
    _, medium, small = TIERS
    taken = slices.placement(MODEL, small, medium).take(slices.prefix(MODEL, medium))
    np.testing.assert_array_equal(taken, slices.prefix(MODEL, small))
