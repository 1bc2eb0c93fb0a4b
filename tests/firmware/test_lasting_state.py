"""What the C client keeps in flash through sleep and power cuts, and what that costs the flash."""

import ctypes
from copy import copy
from ctypes import CFUNCTYPE, c_bool, c_void_p

import numpy as np
import pytest
from torch import nn

from support import probe
from support.scripted_board import Dense, only
from support.sleeping_board import COMPRESSED, SECTOR, SleepingBoard, small_flash
from support.tables import Tabulated, head
from tierfed.digests import describe
from tierfed.errors import RunError
from tierfed.protocol.messages import Offer, Verdict
from tierfed.protocol.transfer import serve
from tierfed.submodels import layer_table
from tierfed_emulator.clients.nor_flash import Flash
from tierfed_flash.bridge.peer import Peer

MODEL = Dense((12,), 4)
X = np.random.default_rng(0).standard_normal((40, 12))
Y = np.arange(40) % 4
HELD = {"check": describe(MODEL.weights.tobytes()).digest}


def sleeper(flash=None, **keys):
    return SleepingBoard(X, Y, flash or small_flash(), **keys).join()


def always_on(flash=None):
    return SleepingBoard(X, Y, flash, duty=None).join()


def used(board, rounds, first_seed=0):
    """Return the uploads' digests from so many rounds whose updates are all used."""
    uploads = []
    for seed in range(first_seed, first_seed + rounds):
        result = board.train(MODEL, seed=seed, **HELD)
        board.send(Verdict(task=result.task, used=True))
        uploads.append(result.upload)
    return uploads


def test_a_sleeping_clients_updates_equal_an_always_on_ones():
    board = sleeper()
    uploads = []
    for seed in range(40):
        result = board.train(MODEL, seed=seed, **HELD)
        assert board.nap().task == result.task
        board.upload(result)
        board.nap()
        board.send(Verdict(task=result.task, used=True))
        assert board.nap().task is None
        uploads.append(result.upload)
    assert uploads == used(always_on(), 40)
    assert uploads[1:2] != used(always_on(), 1, first_seed=1)
    assert len(board.pulled) == 2, "the table and the weights are each pulled once"
    assert not board.flash.overwritten


def test_a_result_is_repeated_word_for_word_after_a_power_cut():
    board = sleeper()
    board.seconds_a_batch = 1
    task = board.task(MODEL, "train", epochs=100, **COMPRESSED)
    said = board.send(task)
    assert only(said, "result")[0].stopped
    report = board.wake()
    assert (report.run, report.task, report.busy, report.speed) == ("run", task.id, False, said[-1].speed)
    assert board.send(task) == only(said, "result")


@pytest.mark.parametrize("sleeps", [False, True])
@pytest.mark.parametrize("mishap", ["unused", "missed verdict", "diverged", "other tier"])
def test_the_residual_outlasts_whatever_does_not_use_it_up(sleeps, mishap):
    board = sleeper() if sleeps else always_on(small_flash())
    used(board, 1)
    if mishap == "diverged":
        assert only(board.send(board.task(MODEL, "train", lr=1e30)), "decline")
    elif mishap == "other tier":
        board.work(Dense((12,), 5), "evaluate", holdout=0.2)
    else:
        result = board.train(MODEL, seed=99)
    if sleeps:
        board.nap()
    if mishap == "unused":
        board.send(Verdict(task=result.task, used=False))
    assert used(board, 1, first_seed=1) == used(always_on(), 2)[1:]


def test_the_residual_outlasts_a_gradient_task_that_takes_its_place():
    model = Tabulated([nn.Linear(12, 5), nn.Tanh(), *head(5)], input=(12,))
    uploads = []
    for board in (always_on(), sleeper()):
        board.work(model, "train", **COMPRESSED)
        if board.flash:
            board.work(model, "gradient", lr=0.1)
        uploads.append(board.train(model).upload)
    assert uploads[0] == uploads[1]


def test_the_next_task_settles_a_verdict_that_never_came():
    board = sleeper()
    first = board.train(MODEL, seed=0)
    board.nap()
    assert board.train(MODEL, seed=1, used=first.task).upload == used(always_on(), 2)[1]


def test_nothing_is_lost_between_what_is_sent_and_what_is_kept():
    """With no learning, later updates are only the first one's residual."""
    board = sleeper()
    whole = always_on()
    wanted = whole.update(MODEL, whole.train(MODEL, density=1, bits=32))
    sent = 0
    for lr in (0.1, 0, 0, 0):
        result = board.train(MODEL, lr=lr, density=0.25, bits=32)
        board.nap()
        sent += board.update(MODEL, result)
        board.send(Verdict(task=result.task, used=True))
    np.testing.assert_allclose(sent, wanted, atol=1e-6)


def test_another_run_or_another_identity_starts_afresh():
    board = sleeper()
    board.train(MODEL)
    board.name = "mcu-1"
    assert not board.wake().run
    board.name = "mcu-0"
    board.wake()
    board.greet("another")
    assert (board.nap().run, board.wake().task) == ("another", None)
    assert used(board, 1) == used(always_on(), 1)


def test_a_wake_up_with_nothing_to_do_touches_no_flash():
    board = sleeper()
    board.upload(board.train(MODEL))
    board.nap()
    before = (board.flash.erases, board.flash.written)
    for _ in range(20):
        board.greet("run")
        board.nap()
    assert (board.flash.erases, board.flash.written) == before


@pytest.mark.parametrize(("parameters", "sectors"), [(10_000, 20), (15_000, 30)])
def test_an_esp32_keeps_and_wears_what_the_manual_says(parameters, sectors):
    model = Dense((parameters // 100,), 100)
    x = np.random.default_rng(0).standard_normal((8, parameters // 100))
    board = SleepingBoard(x, np.arange(8), Flash.for_board("esp32", 0), arena=300_000).join()
    for seed in range(20):
        model.weights += 0.01
        result = board.train(model, seed=seed, check=describe(model.weights.tobytes()).digest)
        assert board.save() == "ok"
        board.nap()
        board.send(Verdict(task=result.task, used=True))
        board.nap()
    assert board.flash.erases / 20 == pytest.approx(sectors, abs=0.5)


def test_an_always_on_board_spares_its_flash_and_never_repeats_a_residual():
    board = always_on(small_flash())
    used(board, 100)
    assert board.flash.most_erases == 2
    board.wake()
    assert used(board, 1, first_seed=7) == used(always_on(), 1, first_seed=7)

    board = always_on(small_flash())
    for _ in range(10 * 60):
        used(board, 1)
        board.seconds += 60
    assert 10 <= board.flash.most_erases <= 12


@pytest.mark.parametrize(("sectors", "pulls", "has_residual"), [(6, 2, False), (7, 2, True), (8, 1, True)])
def test_a_small_region_keeps_what_is_needed_most(sectors, pulls, has_residual):
    board = sleeper(small_flash(sectors))
    result = board.train(MODEL, seed=0, **HELD)
    assert board.save() == "the region of flash is too small"
    board.nap()
    board.upload(result)
    board.pulled.clear()
    upload = board.train(MODEL, seed=1, used=result.task, **HELD).upload
    assert (len(board.pulled), upload == used(always_on(), 2)[1]) == (pulls, has_residual)


def test_a_region_with_no_room_for_a_note_is_refused():
    with pytest.raises(RunError, match="too small"):
        sleeper(small_flash(2))


class Watched(Flash):
    """A flash that keeps what it would hold if the power failed before, or half way through, each operation."""

    def described(self, library):
        state, slots = super().described(library)
        self.remains = []
        self._callbacks = [self._watching(state.erase, 2), self._watching(state.write, 3)]
        state.erase, state.write = (ctypes.cast(callback, c_void_p) for callback in self._callbacks)
        return state, slots

    def _watching(self, address, arguments):
        kind = CFUNCTYPE(c_bool, *[c_void_p] * arguments)
        rng = np.random.default_rng(0)

        def operate(*given):
            before = self.contents.copy()
            kind(address)(*given)
            changed = (before ^ self.contents) & rng.integers(256, size=len(before), dtype=np.uint8)
            self.remains += [before, before ^ changed]
            return True

        return kind(operate)


def test_a_power_cut_at_any_moment_of_a_wake_up_neither_loses_a_residual_nor_repeats_one():
    wanted = used(always_on(), 9)
    board = sleeper(Watched(18 * SECTOR, 0, SECTOR))
    used(board, 1)
    for seed in range(1, 7):
        board.nap()
        remains = board.flash.remains
        result = board.train(MODEL, seed=seed, **HELD)
        board.send(Verdict(task=result.task, used=True))
    board.nap()

    outcomes = []
    for contents in remains:
        restarted = copy(board)
        restarted.flash = Flash(18 * SECTOR, 0, SECTOR)
        restarted.flash.contents[:] = contents
        is_pending = restarted.wake().task == result.task
        if is_pending:
            restarted.upload(result)
            restarted.send(Verdict(task=result.task, used=True))
        seed = 7 if is_pending else 6
        assert used(restarted, 2, first_seed=seed) == wanted[seed : seed + 2]
        assert not restarted.flash.overwritten
        outcomes.append(is_pending)
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(False), outcomes.count(True)) > 20


@pytest.mark.parametrize(("sector", "sectors", "commits"), [(1024, 3, 60), (256, 13, 40), (32, 70, 20)])
def test_the_journal_is_old_or_new_after_a_power_cut_at_any_moment(sector, sectors, commits):
    (cuts,) = probe.probe("cut-journal", (sector, sectors, commits))
    assert int.from_bytes(cuts, "little") > 30 * commits


def test_the_journal_wears_all_sectors_alike():
    erases, failures = (np.frombuffer(array, "<u4") for array in probe.probe("wear-journal", (512, 20, 500, 99)))
    assert erases.min() > 30
    assert (np.ptp(erases), *failures) <= (1, 0)


def test_a_worn_out_sector_costs_the_state_but_never_brings_back_an_old_one():
    _, failures = probe.probe("wear-journal", (512, 20, 200, 15))
    assert 5 < int.from_bytes(failures, "little") < 50


def test_a_damaged_or_forged_state_is_survived():
    """The second of two wake-ups is replayed under the sanitizers, on an arena that holds anything."""
    board = sleeper(small_flash(18), arena=4000)
    used(board, 3)
    result = board.train(MODEL, **HELD)
    board.nap()
    state = board.flash.contents[: 18 * SECTOR].tobytes()
    board.boot()
    script = probe.recording(board.client)
    board.connect()
    board.upload(result)
    board.send(Verdict(task=result.task, used=False))
    upload = board.train(MODEL, **HELD).upload
    said = Peer().hear(probe.run("fuzz-state", (b"".join(script), X, Y, 4000, 600, state, SECTOR)).stderr)
    assert upload.encode() in next(packet.payload for packet in said if packet.kind == "result")


class Trickle:
    """A gateway whose link carries only a part of a model in each wake-up."""

    def __init__(self, board, number):
        self.board = board
        self.model = layer_table.model_blob(MODEL.table, 1, None, np.full(48, number))[:]
        self.sent = 0

    def offer(self, most):
        offer = Offer(catalog=describe(self.model).digest, size=len(self.model))
        for pull in only(self.board.send(offer), "pull"):
            chunk = next(iter(serve(self.model, pull, most)))
            self.sent += len(chunk.data)
            self.board.send(chunk)
        self.board.wait(10)
        return self.board.wake().models == offer.catalog


def test_a_model_that_sleep_cuts_short_arrives_in_the_end():
    board = sleeper()
    Trickle(board, 1).offer(100)
    gateway = Trickle(board, 2)
    assert [gateway.offer(100) for _ in range(4)] == [False, False, False, True]
    assert gateway.sent == len(gateway.model) + 3 * 4
    np.testing.assert_array_equal(board.client.predict(np.ones(12)), [24] * 4)
    assert board.flash.sector_erases[32:].max() == 2
    assert not board.flash.overwritten


def test_a_download_starts_again_after_a_power_cut():
    board = sleeper()
    gateway = Trickle(board, 2)
    gateway.offer(100)
    board.wait = lambda _: None
    gateway.offer(100)
    del board.wait
    assert gateway.offer(1000)
    assert not board.flash.overwritten


def test_a_result_that_waits_leaves_the_arena_to_predictions():
    wide = Dense((12,), 256)
    board = sleeper(Flash(32 * SECTOR, 20_000, SECTOR), arena=4000)
    board.offer(wide)
    result = board.train(MODEL, seed=0, **HELD)
    np.testing.assert_allclose(board.client.predict(X[0]), wide.outputs(X[:1])[0], atol=1e-5)
    board.upload(result)
    assert board.train(MODEL, seed=1, used=result.task, **HELD).upload == used(always_on(), 2)[1]
