"""Which samples the C client holds out."""

import json

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from support.probe import probe
from support.scripted_board import Dense, ScriptedBoard
from tierfed.compression import codec

TRAINED_ON, HELD_OUT, UNUSED = range(3)


def sides(*sets, share=0.1):
    found = probe("sides", *((x, x[0].size, np.array([share])) for x in sets))
    return [np.frombuffer(side, np.uint8) for side in found]


def windows(count, length, stride, channels=2):
    noise = np.random.default_rng(0).standard_normal((channels, count * stride + length))
    return sliding_window_view(noise, length, axis=1)[:, ::stride].swapaxes(0, 1)[:count].astype(np.float32)


def least_gap(side, numbers=None):
    """Return how near a sample that is held out comes to one that is trained on, in the order of recording."""
    numbers = np.arange(len(side)) if numbers is None else numbers
    return np.abs(numbers[side == HELD_OUT, None] - numbers[side == TRAINED_ON]).min()


@pytest.mark.parametrize(("stride", "margin"), [(40, 2), (16, 2), (8, 3), (4, 7)])
@pytest.mark.parametrize("time_first", [False, True])
def test_no_window_that_is_held_out_shares_a_reading_with_one_that_is_trained_on(stride, margin, time_first):
    x = windows(2000, 32, stride)
    (side,) = sides(x.swapaxes(1, 2) if time_first else x)
    assert least_gap(side) == margin + 1
    starts, ends = np.flatnonzero(np.diff(side == HELD_OUT, prepend=False, append=False)).reshape(-1, 2).T
    assert set((ends - starts)[1:-1]) == {max(8, 2 * margin)}


def test_samples_that_only_look_alike_get_the_least_margin():
    rng = np.random.default_rng(0)
    sets = [rng.random((3000, 64)) < density for density in (0, 0.02, 0.5)]
    for side in sides(*sets, np.tile(rng.random(64), (500, 1)), rng.random((500, 3))):
        assert least_gap(side) == 3


@pytest.mark.parametrize("share", [0.02, 0.1, 0.25, 0.4])
def test_about_the_share_that_is_asked_is_held_out(share):
    for side in sides(windows(4000, 8, 8), windows(4000, 32, 4), share=share):
        assert (side == HELD_OUT).mean() == pytest.approx(share, rel=0.15)
        assert (side == TRAINED_ON).mean() > 0.1


def test_a_sample_keeps_its_side_as_more_are_added_and_few_samples_have_both_sides():
    x = windows(200, 8, 8)
    growing = sides(*(x[:count] for count in range(3, 201)))
    for side in growing:
        assert {TRAINED_ON, HELD_OUT} <= set(side)
        np.testing.assert_array_equal(side == HELD_OUT, growing[-1][: len(side)] == HELD_OUT)
        if len(side) >= 8:
            np.testing.assert_array_equal(side, growing[-1][: len(side)])


@pytest.mark.parametrize(("capacity", "stride", "margin"), [(8, 16, 2), (70, 16, 2), (60, 4, 7)])
def test_a_ring_keeps_its_sides_and_margins_as_it_drops_old_samples(capacity, stride, margin):
    x = windows(3 * capacity, 32, stride)
    rings = [np.roll(np.arange(first, first + capacity), first) for first in range(2 * capacity)]
    found = sides(*(x[numbers] for numbers in rings))
    for numbers, side in zip(rings, found, strict=True):
        np.testing.assert_array_equal(side, found[0])
        assert least_gap(side, numbers) > margin


def test_a_task_trains_on_one_side_and_scores_the_other():
    """Each sample has an input and a class of its own."""
    x = np.eye(100, dtype=np.float32)[np.random.default_rng(0).permutation(100)]
    (side,) = sides(x)
    model = Dense((100,), 100)
    board = ScriptedBoard(x, np.arange(100), arena=500_000)
    result, sections = board.work(model, "train", holdout=0.1, lr=0.1, batch=100)
    moved = codec.decode(sections["update"], 10_000).dense().reshape(100, 100).any(axis=0)
    np.testing.assert_array_equal(moved[x.argmax(1)], side == TRAINED_ON)
    assert result.samples == moved.sum()
    counts = board.work(model, "evaluate", holdout=0.1, classes=True)[1]["classes"]
    scored = np.frombuffer(counts, "<u2", offset=2).reshape(100, -1)[:, :100].sum(axis=1)
    np.testing.assert_array_equal(scored, side == HELD_OUT)


@pytest.mark.parametrize("count", [1, 2])
def test_a_device_with_too_few_samples_to_share_trains_on_all(count):
    board = ScriptedBoard(windows(count, 8, 8), np.zeros(count))
    assert board.work(Dense((2, 8), 2), "train", holdout=0.1)[0].samples == count


def test_it_holds_nothing_out_if_the_limit_leaves_nothing_else_to_train_on():
    x = windows(4, 8, 8)
    x[:2] = 65535
    assert ScriptedBoard(x, np.zeros(4)).work(Dense((2, 8), 2), "train", holdout=0.1, limit=50)[0].samples == 2


def test_a_model_that_has_memorised_overlapping_noise_scores_by_chance():
    """The noise drifts, so that neighbouring windows look alike to a dense layer. A label lasts for four windows."""
    rng = np.random.default_rng(0)
    right = scored = 0
    for _ in range(8):
        noise = sliding_window_view(rng.standard_normal((200, 240 + 16)), 9, axis=1).mean(axis=2)
        x = 3 * sliding_window_view(noise, 8, axis=1)[:, :240].swapaxes(0, 1)
        y = rng.integers(0, 2, 60).repeat(4)
        model = Dense((200, 8), 2)
        board = ScriptedBoard(x, y)
        update = board.work(model, "train", holdout=0.25, lr=0.02, epochs=10)[1]["update"]
        model.weights += codec.decode(update, 3200).dense().reshape(2, -1)
        assert (model.outputs(x).argmax(1) == y).mean() > 0.65
        tally = json.loads(board.work(model, "evaluate", holdout=0.25)[1]["tally"])
        right += tally["correct"]
        scored += tally["count"]
    assert right / scored == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("count", "scores"), [(5, False), (39, False), (40, True), (100, True)])
def test_a_stated_overlap_is_kept_apart_although_the_values_do_not_show_it(count, scores):
    """Each sample has an input and a class of its own."""
    model = Dense((count,), count)
    board = ScriptedBoard(np.eye(count), np.arange(count), arena=500_000)
    update = board.work(model, "train", holdout=0.4, overlap=10, lr=0.1, batch=100)[1]["update"]
    trained = np.flatnonzero(codec.decode(update, count**2).dense().reshape(count, count).any(axis=0))
    counts = board.work(model, "evaluate", holdout=0.4, overlap=10, classes=True)[1]["classes"]
    scored = np.flatnonzero(np.frombuffer(counts, "<u2", offset=2).reshape(count, -1)[:, :count].any(axis=1))
    if scores:
        assert np.abs(trained[:, None] - scored).min() == 11
    else:
        assert (len(trained), len(scored)) == (count, 0)
