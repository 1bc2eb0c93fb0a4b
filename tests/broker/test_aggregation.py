import numpy as np
import pytest

from tierfed.card import Axis, Model, Tensor, Tier
from tierfed.compression import codec
from tierfed.submodels.extraction import Submodel
from tierfed_broker.aggregation import Update
from tierfed_broker.aggregation.heterofl import PartitionedAverage


def tier(name, units):
    costs = {"train_operations": 1, "infer_operations": 1, "activation_bytes": 1, "activations": 1}
    return Tier(name=name, width=units, groups={"g": units}, parameters=2 * units, norm_channels=0, graphs={}, **costs)


WIDE = tier("wide", 2)
NARROW = tier("narrow", 1)
HEAD = Tensor(name="w", shape=(2, 2), axes=(None, Axis(group="g")), label_axis=0)
MODEL = Model(groups={"g": 2}, tensors=(HEAD,), layers=(), tiers=(WIDE, NARROW))


def merged(*updates):
    average = PartitionedAverage(MODEL, np.float32([10, 20, 30, 40]))
    for held, values, weight, labels in updates:
        change = codec.decode(codec.encode(np.float32(values), 1 - 0.5 * (0 in values)), len(values))
        average.add(Update("d", Submodel(held.name), change, weight, None if labels is None else np.array(labels)))
    return average.merge().tolist()


def test_each_coordinate_is_averaged_over_its_holders():
    assert merged((WIDE, [1, 2, 3, 4], 1, None), (NARROW, [5, 7], 3, None)) == [14, 22, 36, 44]


def test_a_holder_that_sent_nothing_still_counts():
    assert merged((WIDE, [4, 0, 0, 0], 1, None), (WIDE, [0, 0, 0, 6], 1, None)) == [12, 20, 30, 43]


def test_a_row_belongs_only_to_the_devices_with_its_label():
    assert merged((WIDE, [2, 2, 9, 9], 1, [True, False]), (NARROW, [4, 4], 1, None)) == [13, 22, 34, 40]


def test_a_row_that_nobody_holds_is_not_active_however_the_weights_round():
    rng = np.random.default_rng(0)
    for _ in range(50):
        average = PartitionedAverage(MODEL, np.zeros(4, np.float32))
        for held in (WIDE, NARROW, WIDE, NARROW, NARROW):
            change = codec.decode(codec.encode(np.ones(held.parameters, np.float32)), held.parameters)
            average.add(Update("d", Submodel(held.name), change, 1000 * rng.random(), np.array([True, False])))
        ((mean, holders),) = average.partials().values()
        assert (holders > 0).tolist() == [True, True, False, False]
        np.testing.assert_allclose(mean, [1, 1, 0, 0], rtol=1e-6)


@pytest.mark.parametrize("shares", [None, {"wide": 1.0, "narrow": 3.0}])
def test_a_model_of_many_blocks_is_averaged_as_plain_arrays_would_be(shares):
    units = 100_003
    wide = tier("wide", units)
    narrow = tier("narrow", 40_001)
    tensor = Tensor(name="w", shape=(2, units), axes=(None, Axis(group="g")))
    model = Model(groups={"g": units}, tensors=(tensor,), layers=(), tiers=(wide, narrow))
    rng = np.random.default_rng(0)
    weights = rng.standard_normal(2 * units, np.float32)
    average = PartitionedAverage(model, weights, shares)
    sums = {name: np.zeros((2, 2 * units)) for name in ("wide", "narrow")}
    cohort = [(wide, "prefix", 1.0), (wide, "prefix", 0.05), (narrow, "prefix", 1.0), (narrow, "random", 0.05)]
    for weight, (held, rule, density) in enumerate(cohort, 1):
        submodel = Submodel(held.name, rule, key=7)
        change = codec.decode(codec.encode(rng.standard_normal(held.parameters, np.float32), density), held.parameters)
        average.add(Update("d", submodel, change, weight, None))
        sums[held.name][:, submodel.coordinates(model)] += weight * np.stack([change.dense(), np.ones(held.parameters)])
    changes, holders = sums["wide"] + sums["narrow"]
    expected = changes / holders
    if shares:
        of_wide, of_narrow = (changes / np.maximum(holders, 1) for changes, holders in sums.values())
        expected = np.where(sums["narrow"][1] > 0, (of_wide + 3 * of_narrow) / 4, of_wide)
    np.testing.assert_allclose(average.merge(), weights + expected, atol=1e-5)
