"""What keeps a gateway light: pieces on disk, files that are not folded whole, and rounds that are let go."""

import gc
import sqlite3
import weakref
from contextlib import closing

import numpy as np
import onnx
import pytest

from support.hand import Hand
from support.projects import fleet
from support.virtual import Rig
from tierfed.compression import codec
from tierfed.errors import RunError, UsageError
from tierfed.protocol import upload
from tierfed.util.joined import Joined
from tierfed.util.onnx_session import Session
from tierfed_broker.coordinator import machine
from tierfed_broker.models import folding
from tierfed_broker.models.onnx_writer import standalone
from tierfed_broker.rounds.screening.suspects import Suspects
from tierfed_broker.state.database import GatewayStore, read_state
from tierfed_broker.state.gateway_state import TierModel, first_state

LENGTH = 200_000


def normal(seed):
    return np.random.default_rng(seed).standard_normal(LENGTH, np.float32)


def stored_bytes(folder):
    with closing(sqlite3.connect(folder / "gateway.db")) as database:
        return database.execute("SELECT SUM(LENGTH(contents)) FROM pieces").fetchone()[0]


def assert_saved(state, folder):
    saved = read_state(folder).arrays()
    assert {name: array.tobytes() for name, array in saved.items()} == {
        name: array.tobytes() for name, array in state.arrays().items()
    }


@pytest.fixture
def state(project):
    bundle = project.exported
    return first_state(bundle.job, bundle.card, {"main": normal(0)}, "r")


@pytest.fixture
def store(tmp_path):
    with closing(GatewayStore(tmp_path)) as store:
        yield store


def test_a_quantized_model_is_stored_once_in_half_its_bytes(state, store, tmp_path):
    model = TierModel(np.rint(normal(1) * 32) / 32 + 0, None)
    state.usable["large"] = model
    state.served["large"] = model
    store.save(state)
    assert_saved(state, tmp_path)
    assert stored_bytes(tmp_path) == pytest.approx(6 * LENGTH, abs=100)


@pytest.mark.parametrize("value", [-0.0, np.nan, np.inf, 1e-45, 2.0**15, 3e38])
def test_a_value_that_no_short_integer_gives_is_stored_exactly(state, store, tmp_path, value):
    state.weights = np.rint(normal(1)) + 0
    state.weights[100] = value
    store.save(state)
    assert_saved(state, tmp_path)


def test_each_save_has_what_changed_and_drops_what_is_gone(state, store, tmp_path):
    first = state.weights
    state.moments["momentum"] = normal(1)
    store.save(state)
    with pytest.raises(ValueError, match="read-only"):
        state.weights[0] = 1
    for weights in (normal(2), first):  # A rollback brings back an array whose pieces have been deleted.
        state.weights = weights
        state.moments["momentum"][-1] += 1
        store.save(state)
        assert_saved(state, tmp_path)
        assert stored_bytes(tmp_path) == pytest.approx(8 * LENGTH, abs=100)


def test_a_save_after_one_that_failed_is_whole(state, store, tmp_path):
    def full_disk():
        raise sqlite3.OperationalError("database or disk is full")
        yield

    store.save(state)
    state.weights = normal(1)
    with pytest.raises(RunError):
        store.save(state, emulation=full_disk())
    np.testing.assert_array_equal(read_state(tmp_path).weights, normal(0))
    store.save(state)
    assert_saved(state, tmp_path)


@pytest.mark.parametrize("damage", ["DELETE FROM pieces", "UPDATE pieces SET contents = zeroblob(LENGTH(contents))"])
def test_a_missing_or_changed_piece_is_found(state, store, tmp_path, damage):
    store.save(state)
    with closing(sqlite3.connect(tmp_path / "gateway.db")) as database, database:
        database.execute(f"{damage} WHERE rowid = 2")
    with pytest.raises(UsageError, match="a piece of an array does not match its checksum"):
        read_state(tmp_path)


@pytest.mark.parametrize("most_folded", [0, 100, 10**6])
def test_a_model_file_answers_as_its_graph_does_however_much_is_folded(project, tmp_path, monkeypatch, most_folded):
    monkeypatch.setattr(folding, "MOST_FOLDED", most_folded)
    rig = Rig(project, tmp_path, fleet("board='pi4',count=2"), "rounds=1", "slicing.finish=0")
    rig.finish()
    x = project.test.x[:8]
    for tier in rig.bundle.card.models["main"].tiers:
        contents = standalone(rig.bundle, rig.state, tier.name)
        onnx.checker.check_model(onnx.load_from_string(contents), full_check=True)
        session = Session(contents)
        expected = Session(rig.bundle.graph(tier, "infer")).run(rig.state.usable[tier.name].inputs() | {"x": x})
        assert session.inputs == ("x",)
        np.testing.assert_allclose(session.run({"x": x}), expected, atol=1e-4)


def test_a_closed_round_is_freed_without_the_garbage_collector(project, tmp_path, monkeypatch):
    closed = []
    commit = machine.commit

    def note_and_commit(round, registry):
        assert not any(earlier() for earlier in closed)
        closed.extend([weakref.ref(round), weakref.ref(round.aggregator)])
        return commit(round, registry)

    monkeypatch.setattr(machine, "commit", note_and_commit)
    rig = Rig(project, tmp_path, fleet("board='pi4',count=2"), "rounds=2")
    gc.disable()
    try:
        rig.finish()
    finally:
        gc.enable()
    assert len(closed) > 6


@pytest.mark.parametrize("check", ["clipping", "screening"])
def test_updates_that_wait_for_a_check_are_decoded_only_one_at_a_time(project, monkeypatch, check):
    devices = "abcdefghijk"
    hand = Hand(project, devices=devices)
    length = len(hand.first)
    changes = np.random.default_rng(0).normal(scale=0.01, size=(len(devices), length)).astype(np.float32)
    blobs = [codec.encode(change, density=0.25, bits=4) for change in changes]
    expected = np.mean([codec.decode(blob, length).dense() for blob in blobs], axis=0)
    decoded = []
    decode = codec.decode

    def decode_alone(blob, length):
        assert not any(earlier() for earlier in decoded)
        change = decode(blob, length)
        decoded.append(weakref.ref(change))
        return change

    monkeypatch.setattr(codec, "decode", decode_alone)
    monkeypatch.setattr(Suspects, "must_wait", lambda *_: check == "screening")
    for device, blob in zip(devices, blobs, strict=True):
        hand.upload(device, upload.pack({"update": blob}))
    assert len(decoded) > len(devices)
    np.testing.assert_allclose(hand.state.weights - hand.first, expected, atol=1e-6)


def test_joined_pieces_are_sliced_as_their_bytes_would_be():
    pieces = [b"abc", b"", np.arange(6, dtype="<f4").reshape(2, 3).data, b"z"]
    whole = b"".join(pieces)
    joined = Joined(pieces)
    assert len(joined) == len(whole)
    assert all(joined[start:stop] == whole[start:stop] for start in range(31) for stop in range(start, 31))
