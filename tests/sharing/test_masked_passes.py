"""The census, sums and gradients under secure aggregation."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from support.projects import fleet
from support.virtual import Rig
from tierfed.boards import BOARDS
from tierfed.data import Dataset
from tierfed.errors import ProtocolError
from tierfed.heads.census import Census
from tierfed.heads.features import FeatureSums
from tierfed.heads.fit import FitSums
from tierfed.heads.layout import HeadLayout
from tierfed.privacy import words
from tierfed.privacy.bands import Band, bands_of
from tierfed.privacy.contributors import contributors, would_expose
from tierfed.privacy.pass_sums import PassLayout, PassSums
from tierfed.protocol.messages import PASS_KINDS, Hello, Note, Task
from tierfed.submodels import slices
from tierfed.training.norm_statistics import NormStatistics
from tierfed_agent.client.consent import Consent
from tierfed_agent.storage.protection import Protection
from tierfed_broker.coordinator import machine
from tierfed_broker.stages.passes.gradient import UNIT
from tierfed_emulator.fleet import build_fleet

SECURE = "privacy.secure_aggregation=true"
EXACT = ("compress={density=1,bits=32,download_bits=32}", "round.masked_rows=false", "limits.clip=0")
LOCAL_STEPS = ("train.lr=0.1", "train.schedule=constant", "slicing.finish=0")
TASK = Task(
    id="1.1", kind="sum", model="main", version=0, tier="large", weights="0" * 16, size=1, seconds=1, seed=0,
    batch=1, reserve=0, samples=64,
)  # fmt: skip
THREE = Band(level=2, below=-1, holders=(0, 1, 2))


def skewed(project, folder, large, small, *settings, samples=None, **options):
    """Device `n` has only class `n % 4`, and 30 samples unless `samples` says otherwise."""
    entries = [f"board='pi4',tier='large',count={large}", f"board='pi5',tier='small',count={small}"]
    keys = (fleet(*entries[: 1 + bool(small)]), f"round.devices={large + small}", *EXACT, *LOCAL_STEPS, *settings)
    devices = build_fleet(project.bundle(*keys).job, project.train, BOARDS)
    for number, device in enumerate(devices):
        rows = np.flatnonzero(project.train.y == number % 4)[30 * (number // 4) :][: (samples or {}).get(number, 30)]
        share = Dataset(project.train.x[rows], project.train.y[rows])
        devices[number] = type(device)(device.id, device.hardware, 0.0, share, 0)
    return Rig(project, folder, *keys, devices=devices, **options)


@pytest.fixture
def rounds(monkeypatch):
    """Every round that closes, in order, with the mean changes that it had before they were merged."""
    closed = []
    commit = machine.commit

    def keep_and_commit(round, registry):
        round.partials = round.aggregator.partials()
        closed.append(round)
        return commit(round, registry)

    monkeypatch.setattr(machine, "commit", keep_and_commit)
    return closed


def first(rounds, name):
    return next(round for round in rounds if type(round.stage).__name__ == name)


def gradient_of(round):
    mean, divisors = round.partials[""]
    return mean * divisors / UNIT


def test_masked_sums_equal_the_plain_ones_at_every_stage(project, tmp_path, rounds):
    skewed(project, tmp_path / "plain", 4, 3, "rounds=1").finish()
    plain = rounds.copy()
    rounds.clear()
    rig = skewed(project, tmp_path / "masked", 4, 3, "rounds=1", SECURE)
    assert (rig.finish().rounds_failed, rig.status.refused) == (0, 0)

    def both(name):
        return first(rounds, name), first(plain, name)

    np.testing.assert_allclose(*(round.sums.census().vector() for round in both("Count")), atol=1e-5)
    np.testing.assert_allclose(*(round.sums.norms[0, "large"][0].moments for round in both("HoldNorms")), atol=1e-5)
    for tier in project.model.tiers:
        sums = (round.sums.features(tier.name).vector() for round in both("Probe"))
        np.testing.assert_allclose(*sums, rtol=1e-3, atol=1e-3)
    masked, wanted = map(gradient_of, both("GradientRound"))
    for place in slices.tensor_places(project.model, project.model.tiers[0]).values():
        assert np.linalg.norm((masked - wanted)[place]) <= 1e-3 * np.linalg.norm(wanted[place])
    np.testing.assert_allclose(*(round.sums.fit().rows for round in both("JudgeHead")), rtol=0.05, atol=1)

    passes = [task for task in rig.messages("task") if task.kind in PASS_KINDS]
    assert {task.kind for task in passes} == set(PASS_KINDS)
    assert all((task.masked, task.feedback, task.density) == (1, 0, 1) for task in passes)
    assert not any(round.sums.uploads for round in rounds if round.stage.task_kind in PASS_KINDS)


def test_masked_sums_equal_those_of_the_pooled_samples_in_numpy(toy, tmp_path, rounds):
    rig = skewed(toy, tmp_path, 4, 0, "rounds=1", SECURE)
    rig.run_until(lambda: rig.status.rounds)
    x = np.concatenate([device.data.x.reshape(-1, 32) for device in rig.devices.values()]).astype(np.float64)
    y = np.concatenate([device.data.y for device in rig.devices.values()])
    places = list(slices.tensor_places(toy.model, toy.model.tiers[0]).values())
    w1, b1, w2, b2 = (toy.exported.weights["main"][place].astype(np.float64) for place in places[:4])
    hidden = np.tanh(x @ w1.reshape(32, 32).T + b1)
    features = np.tanh(hidden @ w2.reshape(16, 32).T + b2)
    means = np.stack([features[y == label].mean(axis=0) for label in range(4)])

    assert rig.record.census.counts == (30, 30, 30, 30) and rig.record.skew == pytest.approx(1)
    sums = first(rounds, "Probe").sums.features("large")
    np.testing.assert_allclose(sums.means, means, atol=1e-5)
    np.testing.assert_allclose(sums.scatter, (features - means[y]).T @ (features - means[y]), atol=1e-4)

    head = rig.state.fitted["round/large"].reshape(4, 17)
    error = features @ head[:, :-1].T + head[:, -1] - np.eye(4)[y]
    wanted = -(2 * error @ head[:, :-1] * (1 - features**2)).T @ hidden
    outer_rows = gradient_of(first(rounds, "GradientRound"))[places[2]].reshape(16, 32)[8:]  # No nested tier has these.
    np.testing.assert_allclose(outer_rows, wanted[8:], atol=1e-3 * np.abs(wanted).max())
    assert rig.status.history[0].loss == pytest.approx(np.square(error).sum() / len(y), rel=1e-3)


def test_a_masked_fleet_with_one_class_on_each_device_learns_and_names_no_device(toy, tmp_path):
    rig = skewed(toy, tmp_path, 4, 4, "rounds=8", SECURE)
    status = rig.finish()
    assert rig.record.gradient_rounds and min(status.accuracy.values()) > 0.85
    assert status.history[-1].loss < 0.7 * status.history[0].loss
    assert not any(device.classes or device.too_few for device in rig.record.devices.values())
    gradients = {task.id for task in rig.messages("task") if task.kind == "gradient"}
    assert {(result.loss, result.steps) for result in rig.messages("result") if result.task in gradients} == {(None, 1)}


def test_a_tier_with_two_holders_stays_and_the_narrower_one_learns(toy, tmp_path, rounds):
    rig = skewed(toy, tmp_path, 2, 2, "rounds=8", SECURE)
    status = rig.finish()
    probe = first(rounds, "Probe").sums
    assert probe.features("large") is None and probe.features("small").counts.tolist() == [30] * 4
    moved = np.flatnonzero(rig.state.weights != toy.exported.weights["main"])
    assert len(moved) and np.isin(moved, slices.prefix(toy.model, toy.model.tier("small"))).all()
    assert status.rounds_failed == 0 and status.accuracy["small"] > 0.8


def test_two_tiers_sums_never_differ_by_one_devices_classes(toy, tmp_path, rounds):
    rig = skewed(toy, tmp_path, 3, 1, "rounds=8", SECURE)
    status = rig.finish()
    probe = first(rounds, "Probe").sums
    assert probe.features("large").counts.tolist() == probe.features("small").counts.tolist() == [30, 30, 30, 0]
    assert status.history[0].devices == ["pi4-0", "pi4-1", "pi4-2"]
    assert all(tier.score.confusion[3][3] > 30 for tier in rig.record.tiers.values())  # The last heads have its class.


def test_a_quorum_of_all_devices_still_gets_its_gradient_round(toy, tmp_path):
    status = skewed(toy, tmp_path, 3, 1, "rounds=1", "round.quorum=4", SECURE).finish()
    assert (status.phase, len(status.history[0].devices)) == ("done", 4)


@pytest.mark.parametrize(
    ("levels", "sizes"),
    [([2, 2, 2, 1, 0, 0], [6, 3, 3]), ([1, 1, 1, 0, 0, 0], [6, 3]), ([1, 1, 1, 0, 0], [3, 3]), ([1, 1, 0], [3])],
)
def test_devices_that_are_too_few_between_two_bands_send_zeros(levels, sizes):
    bands = bands_of(levels)
    assert [len(contributors(bands)[band]) for band in bands] == sizes
    assert not would_expose(bands, range(len(levels)))


def test_a_dropout_that_would_expose_two_devices_aborts_the_sums(toy, tmp_path, rounds):
    def copies(packet, up):
        is_probe = rig.status.phase == "training" and not rig.status.rounds_failed
        is_vector = up and packet.kind == "note" and Note.decode(packet.payload).step == 3
        return [] if is_probe and is_vector and packet.device == "pi5-0" else [packet]

    rig = skewed(toy, tmp_path, 4, 3, "rounds=1", SECURE)
    rig.copies = copies
    rig.run_until(lambda: rig.status.rounds_failed)
    probe = first(rounds, "Probe")
    assert "fewer than three devices" in probe.assignments["pi4-0"].failure
    assert not any(assignment.result for assignment in probe.assignments.values())
    assert rig.finish().rounds == 1


def test_a_device_with_nothing_to_sum_sends_zeros(toy, tmp_path, rounds):
    rig = skewed(toy, tmp_path, 3, 0, "rounds=2", SECURE, samples={2: 4})
    status = rig.finish()
    assert rig.record.gradient_rounds and status.rounds_failed == 0 and not rig.messages("decline")
    assert [len(entry.devices) for entry in status.history] == [3, 3]
    assert first(rounds, "Probe").sums.features("large").counts.tolist() == [30, 30, 0, 0]


def test_a_fit_over_fewer_than_five_samples_is_left_out(project):
    layout = PassLayout(project.model, THREE, structs.replace(TASK, fit=True), 4)
    vectors = [layout.vector(PassSums(fit=FitSums.of(np.ones((count, 4)), np.zeros(count, int)))) for count in (4, 5)]
    assert [vector.any() for vector in vectors] == [False, True]


@pytest.mark.parametrize(("features", "classes", "megabytes"), [(1280, 4, 0.5), (1280, 1000, 3.7)])
def test_a_masked_vector_stays_bounded(project, monkeypatch, features, classes, megabytes):
    monkeypatch.setattr(HeadLayout, "of", lambda *_: HeadLayout(slice(0), slice(0), classes, features))
    layout = words.Layout(project.model, THREE, structs.replace(TASK, features=True, fit=True), classes)
    assert 4 * layout.length < 1e6 * megabytes


def honest_sums(model):
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], 10)
    large = model.tiers[0]
    return PassSums(
        Census.of_device(np.bincount(labels, minlength=4)),
        {"large": NormStatistics(20, np.ones((2, large.norm_channels)))},
        {"large": FeatureSums.of(rng.normal(size=(20, HeadLayout.of(model, large).folded)), labels, 4)},
        FitSums.of(rng.normal(size=(20, 4)), labels),
        0.5,
    )


@pytest.mark.parametrize(
    ("asked", "place", "value"),
    [
        *(
            (asked, 0, count)
            for asked in ({"kind": "count"}, {"moments": True}, {"features": True}, {"fit": True}, {"kind": "gradient"})
            for count in (-1, 7.5, 1e12, np.nan, np.inf)
        ),
        ({"kind": "count"}, -2, 1e6),
        ({"moments": True}, -1, -50),
        ({"features": True}, 0, 4),
        ({"features": True}, 0, 0),
        ({"features": True}, -1, -50),
        ({"features": True}, -2, 1e9),
        ({"fit": True}, 1, 11),
        ({"fit": True}, 2, -1),
    ],
    ids=str,
)
def test_a_sum_that_no_samples_could_give_is_refused(project, asked, place, value):
    layout = PassLayout(project.model, THREE, structs.replace(TASK, **asked), 4)
    vector = layout.vector(honest_sums(project.model))
    np.testing.assert_allclose(layout.vector(layout.read(vector)), vector, atol=1e-9)
    vector[place] = value
    with pytest.raises(ProtocolError, match="not possible"):
        layout.read(vector)


@pytest.mark.parametrize("part", ["census", "features"])
def test_a_refused_sum_leaves_no_mark_on_the_state(toy, tmp_path, monkeypatch, part):
    def negated(layout, sums):
        census = sums.census.scaled(-1) if sums.census and part == "census" else sums.census
        features = {tier: each.scaled(-1) for tier, each in sums.features.items()}
        return honest(layout, replace(sums, census=census, features=features))

    honest = PassLayout.vector
    monkeypatch.setattr(PassLayout, "vector", negated)
    rig = skewed(toy, tmp_path, 4, 0, "rounds=1", SECURE)
    rig.run_until(lambda: rig.status.rounds_failed)
    assert (rig.record.census is None) == (part == "census") and not rig.state.fitted
    np.testing.assert_array_equal(rig.state.weights, toy.exported.weights["main"])
    monkeypatch.undo()
    assert rig.finish().phase == "done"


@pytest.mark.parametrize("kind", PASS_KINDS)
def test_a_device_that_demands_protection_declines_a_pass_without_it(kind):
    hello = Hello(run="run", card="0" * 16, size=1, chunk=1024, every=30)
    task = structs.replace(TASK, kind=kind)
    masked = structs.replace(task, masked=1.0)
    assert "with no mask" in Consent().objection_to_task(Protection(masked=True), hello, task)
    assert Consent().objection_to_task(Protection(masked=True), hello, masked) is None
    assert "with no noise" in Consent().objection_to_task(Protection(noisy=True), hello, masked)


def test_differential_privacy_has_no_passes(toy, tmp_path):
    rig = skewed(toy, tmp_path, 4, 0, "rounds=1", SECURE, "privacy.epsilon=100")
    assert rig.finish().rounds == 1
    assert {task.kind for task in rig.messages("task")}.isdisjoint(PASS_KINDS)


@pytest.mark.parametrize(("protocol", "older"), [(1, 1), (2, 1), (2, 2), (2, 4)])
def test_a_fleet_with_older_clients_goes_on_with_local_steps(toy, tmp_path, protocol, older):
    rig = skewed(toy, tmp_path, 4, 0, "rounds=2", SECURE)
    names = list(rig.devices)[:older]
    for name in names:
        rig.devices[name]._reporter.protocol = protocol
    status = rig.finish()
    assert (status.phase, status.rounds_failed, rig.record.gradient_rounds) == ("done", 0, False)
    assert [len(entry.devices) for entry in status.history] == [4, 4]
    assert {task.kind for name in names for task in rig.messages("task", name)}.isdisjoint(PASS_KINDS)
