"""Samples that are recorded with no label: keeping, counting and labelling them, and asking which to label first."""

import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from scipy.special import softmax

from support.projects import fleet
from support.virtual import Rig
from tierfed import UsageError
from tierfed.boards import BOARDS
from tierfed.data import Dataset
from tierfed.schema import Schema
from tierfed_agent import Device, Predictor, SampleStore
from tierfed_agent.data.local import LocalData
from tierfed_agent.inference.uncertainty import least_sure, sureness
from tierfed_broker import read_status
from tierfed_broker.web.devices import rows_of
from tierfed_emulator.clients.agent import EmulatedDevice
from tierfed_emulator.fleet import build_fleet

SCHEMA = Schema(task="classification", input=(2,), outputs=2, labels=("off", "on"))
GRADED = replace(SCHEMA, columns=("heat", "grade"), categories={"grade": ("L", "M")})


def held(data):
    return data.x[:, 0].tolist(), data.y.tolist(), data.count_unlabelled()


def test_a_label_from_another_process_reaches_the_next_task(tmp_path):
    store = SampleStore(tmp_path)
    local = LocalData(None, store)
    ids = [store.record([index, 0]) for index in range(3)]
    assert held(local(SCHEMA)) == ([], [], 3)
    other = SampleStore(tmp_path)
    for id, label, expected in (
        (ids[2], "on", ([2], [1], 2)),
        (ids[0], "on", ([0, 2], [1, 1], 1)),
        (ids[2], "off", ([0, 2], [1, 0], 1)),
        (ids[0], None, ([2], [0], 2)),
    ):
        other.label(id, label)
        assert held(local(SCHEMA)) == expected


def test_a_span_of_time_is_labelled_whole_or_not_at_all(tmp_path):
    store = SampleStore(tmp_path)
    store.expect(SCHEMA)
    for second in range(5):
        store.record([second, 0], "off" if second == 2 else None, time=1000 + second)
    start = datetime.now(UTC)
    store.record([9, 0])
    with pytest.raises(UsageError, match="did you mean 'off'"):
        store.label_span(0, 2000, "of")
    assert store.label_span(datetime.fromtimestamp(1001, UTC), 1003, "on") == 3
    assert store.label_span(start, datetime.now(UTC), "off") == 1
    assert store.label_span(0, 1, "off") == 0
    assert held(store.read(SCHEMA)) == ([1, 2, 3, 9], [1, 1, 1, 0], 2)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda store: store.label(7, "on"), "there is no sample 7"),
        (lambda store: store.label("1", "on"), "no sample's id"),
        (lambda store: store.label(1, {"on"}), "y must be a word"),
        (lambda store: store.label_span(2, 1, "on"), "before its start"),
        (lambda store: store.record([1, 2], time="noon"), "a time must be"),
        (lambda store: store.record([1, 2, 3]), "shape"),
        (lambda store: store.record([[1], [2, 3]]), "array of numbers"),
    ],
)
def test_a_mistake_changes_nothing(tmp_path, mistake, cause):
    store = SampleStore(tmp_path)
    store.expect(SCHEMA)
    store.record([1, 2])
    with pytest.raises(UsageError, match=cause):
        mistake(store)
    assert (len(store), store.revision()) == (1, 1)


def test_a_missing_value_is_no_label(tmp_path):
    store = SampleStore(tmp_path)
    store.expect(SCHEMA)
    for y in (np.nan, "", "NA"):
        store.record([1, 2], y)
    assert [len(samples) for samples, _ in store.unlabelled(SCHEMA)] == [3]


def test_neither_kind_of_sample_pushes_the_other_out(tmp_path):
    store = SampleStore(tmp_path, capacity=2)
    waiting = store.record([0, 0])
    for index in (1, 2, 3):
        store.record([index, 0], "off")
    store.label(waiting, "on")
    for index in range(10, 20):
        store.record([index, 0])
    data = store.read(SCHEMA)
    assert held(data) == ([0, 3], [1, 0], 2)
    assert data.unlabelled.x[:, 0].tolist() == [18, 19]


def test_words_and_classes_keep_their_meaning_when_a_job_numbers_them_anew(tmp_path):
    store = SampleStore(tmp_path)
    store.record([1.5, "M"], "on")
    store.expect(GRADED)
    store.record(np.array(["2.5", "H"]), 1)
    store.record(np.array([3.5, 0]), 0)
    data = store.read(GRADED)
    assert (data.x.tolist(), data.y.tolist()) == ([[1.5, 1], [2.5, 2], [3.5, 0]], [1, 1, 0])
    grown = replace(GRADED, outputs=3, labels=("broken", "off", "on"), categories={"grade": ("H", "L", "M")})
    store.expect(grown)
    data = store.read(grown)
    assert (data.x.tolist(), data.y.tolist()) == ([[1.5, 2], [2.5, 0], [3.5, 1]], [2, 2, 1])


@pytest.mark.parametrize(("labels", "coming"), [(("off", "on", "stuck"), "stuck"), (None, 2)])
def test_samples_of_a_class_that_is_coming_wait_for_it(tmp_path, labels, coming):
    before = replace(SCHEMA, labels=labels and labels[:2])
    store = SampleStore(tmp_path)
    local = LocalData(None, store)
    local(before)
    with pytest.raises(UsageError, match="allow_class"):
        store.record([1, 0], coming)
    store.allow_class(coming)
    store.record([1, 0], coming)
    store.record([2, 0], 0)
    assert held(local(before)) == ([2], [0], 1)
    assert held(local(replace(SCHEMA, outputs=3, labels=labels))) == ([1, 2], [2, 0], 0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_file_opens_whole(tmp_path, version):
    shutil.copy(Path(__file__).parent / f"stores/{version}/samples.db", tmp_path)
    store = SampleStore(tmp_path)
    assert held(store.read(SCHEMA)) == ([1, 2, 3], [1, 0, 0], 1)
    with pytest.raises(UsageError, match="shape"):
        store.record([1, 2, 3])
    assert store.label_span(15, 25, "on") == version - 1  # Format 1 has no times.
    store.label(1, "on")
    assert store.record([4, 0], "on") == 5
    assert held(SampleStore(tmp_path).read(SCHEMA)) == ([0, 1, 2, 3, 4], [1, 1, 0, 0, 1], 0)
    with closing(sqlite3.connect(tmp_path / "samples.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    """A finished run in which one device has no labels at all."""
    folder = tmp_path_factory.mktemp("trained")
    settings = (fleet("board='pi4',count=3"), "round.deadline=10")
    devices = build_fleet(toy.bundle(*settings).job, toy.train, BOARDS)
    none = Dataset.empty(toy.schema)
    waiting = Dataset(none.x, none.y, unlabelled=devices[2].data)
    devices[2] = EmulatedDevice(devices[2].id, devices[2].hardware, 0, waiting, 0)
    Rig(toy, folder, *settings, devices=devices).finish()
    return folder


def test_a_device_with_no_labels_is_idle_and_counted(trained):
    status = read_status(trained)
    idle = status.devices["pi4-2"]
    assert (status.phase, idle.unlabelled, idle.error, idle.report.problem) == ("done", 240, None, None)
    assert idle.reason == "none of its samples has a label yet"
    assert [row.unlabelled for row in rows_of(status)] == [0, 0, 240]


def test_the_least_sure_come_from_the_store_and_the_data_file(toy, trained, tmp_path):
    x = toy.test.x[:40]
    np.savez(tmp_path / "data.npz", x=x[:30], y=np.where(np.arange(30) < 10, toy.test.y[:30], np.nan))
    device = Device("mqtt://127.0.0.1:1", "a", tmp_path, tmp_path / "data.npz")
    with pytest.raises(UsageError, match="no model yet"):
        device.least_sure()
    shutil.copytree(trained / "models", tmp_path / "models")
    store = SampleStore(tmp_path)
    local = LocalData(tmp_path / "data.npz", store)
    local(toy.schema)
    ids = [device.record(sample, time=5) for sample in x[30:]]

    predictor = Predictor(tmp_path)
    probabilities = softmax([prediction.output for prediction in predictor.predict(x[10:])], axis=1)
    order = 10 + np.argsort(probabilities.max(axis=1))
    unsure = device.least_sure(25)
    assert np.array_equal([found.x for found in unsure], x[order[:25]])
    assert [found.sureness for found in unsure] == pytest.approx(np.sort(probabilities.max(axis=1))[:25], abs=1e-5)
    assert [found.prediction.label for found in unsure] == probabilities.argmax(axis=1)[order[:25] - 10].tolist()
    assert [(found.id in ids, found.time) for found in unsure] == [
        (row >= 30, 5 if row >= 30 else None) for row in order[:25]
    ]
    assert (len(local(toy.schema)), local(toy.schema).count_unlabelled()) == (10, 30)

    for found in unsure[:20]:
        device.label(found.id, found.prediction.label)
    assert (len(local(toy.schema)), local(toy.schema).count_unlabelled()) == (30, 10)
    rest = predictor.least_sure(store, 100)
    assert np.array_equal([found.x for found in rest], x[order[20:]])
    assert [found.id for found in rest[:5]] == [found.id for found in unsure[20:]]


def test_sureness_goes_by_the_task(tmp_path):
    logits = np.array([[-9, np.log(3)], [4, -4]], np.float32)
    assert sureness(logits, replace(SCHEMA, task="multi-label")) == pytest.approx([0.75, 0.982], abs=1e-3)
    with pytest.raises(UsageError, match="task is regression"):
        least_sure(SampleStore(tmp_path), 1, None, replace(SCHEMA, task="regression"), None)
