"""What the C client leaves out, and what it says of its samples and scores, against NumPy."""

import json
import struct

import numpy as np
import pytest
from scipy.special import logsumexp

from support.scripted_board import Dense, ScriptedBoard
from tierfed.compression import codec


def samples(count, shape, classes=3):
    rng = np.random.default_rng(1)
    return rng.standard_normal((count, *shape)).astype(np.float32), rng.integers(0, classes, count)


def held_rows(count):
    """At a share of a half, two samples are held out near the start, and then eight in every sixteen."""
    rows = np.arange(count)
    return rows[np.isin(rows, (2, 3)) | ((rows >= 14) & ((rows - 14) % 16 < 8))]


def check_inputs(section, model, x, used, beyond):
    """Check the header and the bands, and return the bytes that follow them."""
    scaled = model.scaled(x)
    peak_at = np.unravel_index(np.nanargmax(np.abs(scaled)), scaled.shape)
    assert struct.unpack_from("<IIfI", section) == (len(x), beyond, pytest.approx(scaled[peak_at]), peak_at[1])
    channels = x.shape[1]
    bands = min(channels, 16)
    for band, found in enumerate(np.frombuffer(section, "<f4", 2 * bands, 16).reshape(bands, 2)):
        values = scaled[used][:, np.arange(channels) * bands // channels == band]
        values = values[~np.isnan(values)]
        wanted = (values.mean(), values.std()) if values.size else (np.nan, np.nan)
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-5)
    return section[16 + 8 * bands :]


@pytest.mark.parametrize(("shape", "classes"), [((3, 20), 3), ((37,), 20), ((2, 4, 5), 2)])
@pytest.mark.parametrize("scales_each_channel", [False, True])
def test_the_survey_summarises_the_samples_that_are_used(shape, classes, scales_each_channel):
    scales = np.arange(1.0, 1 + (shape[0] if scales_each_channel else 1))
    model = Dense(shape, classes, mean=tuple(scales / 4), std=tuple(scales))
    x, y = samples(90, shape, classes)
    x[5, 1] = -65535
    x[40, -1] = 9999
    x[7:30:3, 1] = np.nan
    x[:, 0] = np.nan
    used = ~np.isin(np.arange(90), (5, 40))
    _, sections = ScriptedBoard(x, y).work(model, "train", survey=True, limit=50, holdout=0.1)
    counts = np.frombuffer(check_inputs(sections["inputs"], model, x, used, 2), "<u4")
    assert counts.tolist() == np.bincount(y[used] % 16, minlength=min(classes, 16)).tolist()


def test_a_large_offset_does_not_cancel_the_deviation_and_is_no_glitch_if_most_samples_have_it():
    model = Dense((2, 16), 3)
    x, y = samples(60, (2, 16))
    x[:, 1] += 10_000
    result, sections = ScriptedBoard(x, y).work(model, "poll", survey=True, limit=50)
    check_inputs(sections["inputs"], model, x, slice(None), 60)
    assert (result.samples, set(sections)) == (60, {"inputs"})


@pytest.mark.parametrize(("glitches", "rows"), [(10, 10), (11, 20)])
def test_at_most_half_of_the_samples_are_left_out(glitches, rows):
    x, y = samples(20, (6,))
    x[:glitches, 2] = 51
    assert ScriptedBoard(x, y).work(Dense((6,), 3), "poll", limit=50)[0].samples == rows


def test_a_sample_beyond_the_limit_is_neither_trained_on_nor_scored():
    model = Dense((6,), 3)
    x, y = samples(40, (6,))
    clean = ScriptedBoard(np.delete(x, [3, 9], 0), np.delete(y, [3, 9]))
    x[[3, 9], 4] = 65535, -np.inf
    faulty = ScriptedBoard(x, y)
    updates = [board.work(model, "train", limit=50, batch=40, lr=0.1)[1]["update"] for board in (clean, faulty)]
    wanted, found = (codec.decode(update, 18).dense() for update in updates)
    assert np.abs(wanted).max() > 0.01
    np.testing.assert_allclose(found, wanted, atol=1e-6)
    tally = json.loads(faulty.work(model, "evaluate", limit=50, holdout=0.5)[1]["tally"])
    assert tally["count"] == len(held_rows(40)) - 1


def test_a_regression_surveys_its_targets_and_tallies_their_variation():
    model = Dense((20,), 2, task="regression", target_mean=(10.0, -3.0), target_std=(2.0, 0.5))
    x, _ = samples(50, (20,))
    y = 8 + 3 * x[:, :2]
    board = ScriptedBoard(x, y)
    _, sections = board.work(model, "evaluate", survey=True, classes=True, holdout=0.5)
    assert set(sections) == {"tally", "inputs"}
    targets = (y - [10, -3]) / [2, 0.5]
    level = np.frombuffer(check_inputs(sections["inputs"], model, x, slice(None), 0), "<f4")
    np.testing.assert_allclose(level, [targets.mean(), targets.std()], rtol=1e-5)
    held = held_rows(50)
    tally = json.loads(sections["tally"])
    assert tally["variation"] == pytest.approx(((y[held] - [10, -3]) ** 2).sum(), rel=1e-4)
    assert tally["error"] == pytest.approx((((model.outputs(x) - targets)[held] * [2, 0.5]) ** 2).sum(), rel=1e-4)
    assert set(board.work(model, "train", survey=True)[1]) == {"update", "inputs"}
    assert "variation" not in json.loads(board.work(model, "evaluate", quiet=True, holdout=0.5)[1]["tally"])


@pytest.mark.parametrize(("count", "sections"), [(15, {"update", "guesses"}), (100, {"update", "guesses", "inputs"})])
def test_guesses_are_the_labels_and_answers_of_the_first_samples_that_it_trains_on(count, sections):
    """Each sample has a class of its own, so its label names it."""
    model = Dense((6,), 256)
    x, _ = samples(count, (6,))
    _, found = ScriptedBoard(x, 255 - np.arange(count)).work(model, "train", survey=True, epochs=2)
    labels, guesses = np.frombuffer(found["guesses"], np.uint8).reshape(-1, 2).T
    assert set(found) == sections
    assert len(labels) == len(set(labels)) == min(count, 64)
    assert guesses.tolist() == model.outputs(x[255 - labels]).argmax(1).tolist()


def class_counts(logits, labels, bins):
    classes = logits.shape[1]
    rows = np.zeros((classes, classes + 2 * bins), int)
    for row, label in zip(logits, labels, strict=True):
        rows[label, row.argmax()] += 1
        for own in range(classes):
            odds = row[own] - logsumexp(np.delete(row, own))
            place = min(bins - 1, int((odds / (1 + abs(odds)) + 1) * bins / 2))
            rows[own, classes + place + (0 if own == label else bins)] += 1
    return rows


@pytest.mark.parametrize(
    ("classes", "size", "arena", "bins"),
    [(2, 3, 9000, 32), (5, 1e9, 9000, 32), (9, 300, 9000, 32), (100, 3, 50_000, 32), (100, 3, 36_000, 16)],
)
def test_scores_are_counted_by_class(classes, size, arena, bins):
    model = Dense((6,), classes)
    model.weights *= size
    x, y = samples(120, (6,), classes)
    board = ScriptedBoard(x, y, arena)
    held = held_rows(120)
    wanted = class_counts(model.outputs(x[held]), y[held], bins)
    for _ in range(2):
        _, sections = board.work(model, "evaluate", classes=True, holdout=0.5)
        assert sections["classes"] == bytes([int(np.log2(bins)), 2]) + wanted.astype("<u2").tobytes()
        assert json.loads(sections["tally"])["correct"] == wanted.trace()


@pytest.mark.parametrize(("classes", "count", "arena"), [(101, 20, 200_000), (100, 20, 20_000), (2, 131_200, 9000)])
def test_counts_that_do_not_fit_are_left_out_and_the_tally_still_goes(classes, count, arena):
    board = ScriptedBoard(*samples(count, (6,), 2), arena)
    _, sections = board.work(Dense((6,), classes), "evaluate", classes=True, holdout=0.5)
    assert set(sections) == {"tally"}
    assert json.loads(sections["tally"])["count"] == len(held_rows(count))


def test_a_quiet_task_gives_no_loss_and_nothing_about_the_samples():
    model = Dense((6,), 3)
    board = ScriptedBoard(*samples(40, (6,)))
    asked = {"survey": True, "classes": True, "holdout": 0.1}
    assert board.work(model, "train", **asked)[0].loss > 0
    for kind, wanted in (("train", {"update"}), ("poll", set()), ("evaluate", {"tally"})):
        result, sections = board.work(model, kind, quiet=True, **asked)
        assert (result.loss, set(sections)) == (None, wanted)
