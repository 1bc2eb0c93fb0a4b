"""The C client when tasks come out of order, and when the gateway switches to a job that does not suit it."""

import numpy as np
import pytest

from support.failing_flash import Flash
from support.scripted_board import Dense, ScriptedBoard, only
from tierfed.protocol.messages import Pull, precedes

X = np.random.default_rng(0).standard_normal((30, 6)).astype(np.float32)
Y = np.arange(30) % 3


@pytest.mark.parametrize("second", ["1.3", "1.9", "1.11", "1.100", "2.1", "0.50", "1", "1.10.1"])
@pytest.mark.parametrize("is_fetching", [False, True])
def test_only_a_newer_task_displaces_the_present_one(second, is_fetching):
    model = Dense((6,), 3)
    board = ScriptedBoard(X, Y)
    blobs = {"weights": "f" * 16} if is_fetching else {}
    results = only(board.send(board.task(model, "train", id="1.10", **blobs)), "result")
    said = board.send(board.task(model, "train", id=second))
    (report,) = only(board.greet("run"), "report")
    if precedes(second, "1.10"):
        assert (said, report.task, report.busy) == ([], "1.10", is_fetching)
        assert is_fetching or only(board.send(Pull(blob=results[0].upload, size=1024)), "chunk")
    else:
        assert only(said, "result")[0].task == report.task == second


def test_a_new_run_may_count_its_tasks_from_the_start():
    board = ScriptedBoard(X, Y)
    board.work(Dense((6,), 3), "train", id="7.7")
    board.greet("another")
    assert board.work(Dense((6,), 3), "train", id="1.1")[0].task == "1.1"


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (Dense((7,), 3), "do not have the model's shape"),
        (Dense((6,), 2, task="regression"), "do not have the model's shape"),
        (Dense((6,), 2), "not one of the job's classes"),
        (Dense((6,), 256), "does not fit"),
    ],
)
@pytest.mark.parametrize("has_storage", [False, True])
@pytest.mark.parametrize("run", ["run", "another"])
def test_it_keeps_its_model_through_a_job_that_does_not_suit_it(other, cause, has_storage, run):
    model = Dense((6,), 3)
    board = ScriptedBoard(X, Y, 7000, Flash() if has_storage else None)
    board.work(model, "train")
    board.offer(model)

    board.greet(run)
    for said in (board.send(board.task(other, "train")), board.offer(other)):
        assert cause in only(said, "decline")[0].reason
        np.testing.assert_allclose(board.client.predict(X[0]), model.outputs(X)[0], rtol=1e-5)

    assert only(board.greet("run"), "report")[0].problem is None
    assert board.work(model, "train")[0].samples == 30
    model.weights *= 2
    assert not only(board.offer(model), "decline")
    np.testing.assert_allclose(board.client.predict(X[0]), model.outputs(X)[0], rtol=1e-5)


@pytest.mark.parametrize("has_storage", [False, True])
def test_a_model_of_another_shape_is_refused_even_if_no_task_came_first(has_storage):
    model = Dense((6,), 3)
    board = ScriptedBoard(X, Y, storage=Flash() if has_storage else None)
    board.offer(model)
    assert "do not have the model's shape" in only(board.offer(Dense((7,), 3)), "decline")[0].reason
    np.testing.assert_allclose(board.client.predict(X[0]), model.outputs(X)[0], rtol=1e-5)
