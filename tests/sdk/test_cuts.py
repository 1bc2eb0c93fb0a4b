from math import ceil
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tierfed.submodels.extraction import Submodel

KEYS = st.integers(0, 2**32 - 1)


def units(rule, key, share, **groups):
    tier = SimpleNamespace(groups={name: ceil(size * share) for name, size in groups.items()})
    found = Submodel("t", rule, key).units(SimpleNamespace(groups=groups, tier=lambda _: tier))
    return {name: kept.tolist() for name, kept in found.items()}


def mix(number):
    number = (number ^ number >> 16) * 0x85EBCA6B % 2**32
    number = (number ^ number >> 13) * 0xC2B2AE35 % 2**32
    return number ^ number >> 16


@given(KEYS, st.integers(1, 70), st.floats(0.01, 1))
def test_a_rolling_window_is_fedrolexs(key, size, share):
    assert units("rolling", key, share, g=size)["g"] == sorted((i - key) % size for i in range(ceil(size * share)))


@given(KEYS, st.integers(1, 70), st.floats(0.01, 1))
def test_random_units_follow_the_protocol(key, size, share):
    for place, kept in enumerate(units("random", key, share, g=size, h=size).values()):
        ranked = sorted(range(size), key=lambda unit: mix(mix(key ^ place) ^ unit))
        assert kept == sorted(ranked[: ceil(size * share)])


def test_random_units_are_drawn_evenly():
    counts = np.bincount(np.ravel([units("random", key, 0.25, g=16)["g"] for key in range(2000)]))
    assert np.abs(counts - 500).max() < 70
