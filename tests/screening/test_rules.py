"""The rules that tell faulty data from data that is only different, on arrays."""

import subprocess
import sys

import numpy as np
import pytest

from tierfed.data import Dataset
from tierfed.errors import ProtocolError
from tierfed.schema import Schema
from tierfed.screening.findings import Severity, examine_each, usual_of
from tierfed.screening.glitches import glitched
from tierfed.screening.guesses import Comparison, pack_guesses, unpack_guesses
from tierfed.screening.survey import Readings, Survey

SIGNAL = Schema(task="classification", input=(3, 32), outputs=3)
TABLE = Schema(task="classification", input=(3,), outputs=3, columns=("age", "sex", "income"))


def signals(seed, count=120):
    rng = np.random.default_rng(seed)
    return Dataset(rng.normal(size=(count, 3, 32)).astype(np.float32), rng.integers(2, size=count))


def table(seed, count=200):
    rng = np.random.default_rng(seed)
    income = rng.lognormal(8, 1.5, count) * (rng.random(count) < 0.3)
    x = np.stack([rng.normal(55, 9, count), rng.integers(2, size=count), income], axis=1)
    return Dataset(x.astype(np.float32), rng.integers(2, size=count))


def survey_of(data, schema):
    return Readings.of(data, schema, glitched(data, schema)).survey(schema)


def findings(fleet, schema):
    found = examine_each({str(name): survey_of(data, schema) for name, data in enumerate(fleet)}, None, schema)
    return {int(name): finding for name, finding in found.items() if finding}


@pytest.mark.parametrize("value", [65535, -999, 3e38, 200])
def test_only_the_samples_with_a_glitch_are_left_out(value):
    data = signals(0)
    data.x[[5, 80], 1, 7] = value
    data.x[9, 0] = np.nan
    assert np.flatnonzero(glitched(data, SIGNAL)).tolist() == [5, 80]


def test_a_code_for_no_reading_needs_only_a_small_leap():
    data = table(0)
    data.x[:, 0] *= 5
    data.x[:40, 0] = -999
    assert np.flatnonzero(glitched(data, TABLE)).tolist() == list(range(40))


def test_glitches_are_found_in_any_column_of_a_wide_table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 2000)).astype(np.float32)
    x[rng.random(x.shape) < 0.1] = np.nan
    x[:, 1000] *= rng.random(100) < 0.5
    x[[3, 40, 77], [0, 1000, 1999]] = 500
    data = Dataset(x, np.arange(100) % 2)
    assert np.flatnonzero(glitched(data, Schema(task="classification", input=(2000,), outputs=2))).tolist() == [
        3,
        40,
        77,
    ]


def test_a_target_can_be_a_glitch():
    data = Dataset(table(0).x, np.random.default_rng(0).normal(20, 3, (200, 1)).astype(np.float32))
    data.y[3] = 65535
    assert np.flatnonzero(glitched(data, Schema(task="regression", input=(3,), outputs=1))).tolist() == [3]


@pytest.mark.parametrize("seed", range(20))
def test_heavy_tails_and_sparse_columns_are_no_glitches(seed):
    assert not glitched(table(seed), TABLE).any()


@pytest.mark.parametrize("devices", [3, 6, 20])
@pytest.mark.parametrize(
    ("spoil", "severity", "cause"),
    [
        (lambda x: 1000 * x, Severity.WRONG, "channel 2 reads about 1,000 times the fleet's usual"),
        (lambda x: x / 1000, Severity.WRONG, "channel 2 reads about 1/1,000 of the fleet's usual"),
        (lambda x: 0 * x, Severity.WRONG, "channel 2 is stuck at 0"),
        (lambda x: 0 * x + 4095, Severity.WRONG, "channel 2 is stuck at 4095"),
        (lambda x: x + 273, Severity.WRONG, "channel 2 averages 273"),
        (lambda x: 5 * x, Severity.ODD, "channel 2 reads about"),
    ],
)
def test_one_faulty_channel_is_named_in_a_users_words(devices, spoil, severity, cause):
    fleet = [signals(seed) for seed in range(devices)]
    fleet[1].x[:, 2] = spoil(fleet[1].x[:, 2])
    [(device, finding)] = findings(fleet, SIGNAL).items()
    assert (device, finding.severity) == (1, severity) and finding.cause.startswith(cause)


@pytest.mark.parametrize("devices", [3, 6, 20])
def test_the_one_machine_with_a_loud_fault_class_is_not_named(devices):
    fleet = [signals(seed) for seed in range(devices)]
    fleet[0].y[:30] = 2
    fleet[0].x[:30] *= 40
    assert findings(fleet, SIGNAL) == {}


def test_a_change_that_most_devices_share_is_no_fault():
    fleet = [signals(seed) for seed in range(6)]
    expected = usual_of([survey_of(signals(9), SIGNAL)])
    for data in fleet:
        data.x[:] *= 1000
    surveys = {str(name): survey_of(data, SIGNAL) for name, data in enumerate(fleet)}
    assert not any(examine_each(surveys, expected, SIGNAL).values())
    assert not any(examine_each({"0": surveys["0"], "1": surveys["1"]}, expected, SIGNAL).values())


def test_a_survey_has_the_moments_that_numpy_gives_and_survives_the_wire():
    schema = Schema(task="classification", input=(40,), outputs=20, mean=(2.0,), std=(4.0,))
    rng = np.random.default_rng(0)
    data = Dataset(rng.normal(np.arange(40), 3, (50, 40)).astype(np.float32), rng.integers(20, size=50))
    survey = Survey.unpack(survey_of(data, schema).pack(), schema)
    bands = [(data.x[:, np.arange(40) * 16 // 40 == band] - 2) / 4 for band in range(16)]
    np.testing.assert_allclose(survey.levels, [(band.mean(), band.std()) for band in bands], rtol=1e-4)
    assert survey.classes == tuple(np.bincount(data.y % 16, minlength=16))
    with pytest.raises(ProtocolError, match="wrong size"):
        Survey.unpack(survey.pack()[:-1], schema)


def answers(*guesses):
    labels = np.repeat(np.arange(len(guesses)), 10)
    return unpack_guesses(pack_guesses(labels, np.repeat(guesses, 10)), SIGNAL)


@pytest.mark.parametrize(
    ("own", "others", "cycle"),
    [
        ((1, 0, 2), (0, 1, 2), (0, 1)),
        ((0, 1, 2), (1, 0, 2), (0, 1)),  # The faulty device has taught the model.
        ((1, 2, 0), (0, 1, 2), (0, 1, 2)),
        ((1, 1, 2), (0, 1, 2), ()),  # The model is only poor on this device.
        ((0, 1, 2), (1, 1, 2), ()),
    ],
)
def test_labels_are_swapped_only_if_they_stand_for_each_other(own, others, cycle):
    comparison = Comparison({"own": answers(*own), "a": answers(*others), "b": answers(*others)}, 3)
    assert [comparison.swapped(device, comparison.leads(device)) for device in ("own", "a", "b")] == [cycle, (), ()]


@pytest.mark.parametrize(("accuracy", "is_found"), [(0, False), (0.3, True), (0.5, True)])
def test_over_some_rounds_a_poor_model_finds_a_swap_and_chance_accuses_nobody(accuracy, is_found):
    rng = np.random.default_rng(0)
    leads = dict.fromkeys(range(6), ())
    named = {}
    for round in range(200):
        labels = rng.integers(4, size=(6, 64))
        guesses = np.where(rng.random(labels.shape) < accuracy, labels, rng.integers(4, size=labels.shape))
        labels[0] ^= 1
        comparison = Comparison(dict(enumerate(np.stack([labels, guesses], axis=2))), 4)
        for device in leads:
            leads[device] = comparison.leads(device, leads[device])
            if comparison.swapped(device, leads[device]):
                named.setdefault(device, round)
    assert list(named) == ([0] if is_found else []) and named.get(0, 0) < 5


def test_a_device_on_which_the_model_cannot_tell_two_classes_apart_is_not_accused():
    rng = np.random.default_rng(0)
    leads = ()
    for _ in range(100):
        labels = rng.integers(6, size=(6, 64))
        guesses = np.where(rng.random(labels.shape) < 0.9, labels, rng.integers(6, size=labels.shape))
        guesses[0] = np.where(labels[0] < 2, rng.integers(2, size=64), guesses[0])
        comparison = Comparison(dict(enumerate(np.stack([labels, guesses], axis=2))), 6)
        leads = comparison.leads(0, leads)
        assert not comparison.swapped(0, leads)


@pytest.mark.data
@pytest.mark.parametrize(("name", "classes"), [("har", 6), ("bearings", 9), ("spoken_digits", 10)])
def test_real_people_machines_and_skewed_classes_are_never_kept_out(real_data, name, classes):
    from tierfed_emulator.splits import split

    with np.load(real_data / name / "train.npz") as file:
        data = Dataset(file["x"].astype(np.float32), file["y"].astype(np.int64), file["device"])
    schema = Schema(task="classification", input=data.x.shape[1:], outputs=classes)
    for rule, devices in (("device", len(set(data.owners))), ("labels:1", 12), ("labels:2", 6), ("dirichlet:0.1", 10)):
        fleet = [part for part in split(data, rule, devices, 0) if len(part) >= 16]
        assert findings(fleet, schema) == {}, rule


def test_the_rules_can_be_imported_before_the_data_readers():
    run = subprocess.run([sys.executable, "-c", "import tierfed.screening.glitches"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
