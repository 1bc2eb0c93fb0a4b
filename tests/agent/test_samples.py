import subprocess
import sys

import numpy as np
import pytest

from tierfed import UsageError
from tierfed.schema import Schema
from tierfed_agent import SampleStore
from tierfed_agent.data.local import LocalData

SCHEMA = Schema(task="classification", input=(2,), outputs=2, labels=("off", "on"))


def test_the_store_keeps_the_newest(tmp_path):
    store = SampleStore(tmp_path, capacity=3)
    for index in range(5):
        store.record([index, 0], "on")
    data = SampleStore(tmp_path).read(SCHEMA)
    assert (data.x[:, 0].tolist(), data.y.tolist()) == ([2, 3, 4], [1, 1, 1])


def test_a_bad_sample_is_refused_once_the_job_is_known_and_spoils_nothing_before(tmp_path):
    store = SampleStore(tmp_path)
    for x, y in (([1, 2, 3], "on"), ([1, 2], "broken"), ([np.inf, 0], "off"), ([1, 2], "off")):
        store.record(x, y)
    assert LocalData(None, store)(SCHEMA).x.tolist() == [[1, 2]]
    for x, y, cause in (([1, 2, 3], "on", "shape"), ([1, 2], "broken", "broken"), (["a", "b"], "on", "numbers")):
        with pytest.raises(UsageError, match=cause):
            store.record(x, y)
    assert len(store) == 4


def test_new_rows_and_recorded_samples_count(tmp_path):
    store = SampleStore(tmp_path)
    data = LocalData(tmp_path / "data.npz", store)
    for rows in (2, 5):
        np.savez(tmp_path / "data.npz", x=np.zeros((rows, 2)), y=np.zeros(rows, int))
        assert len(data(SCHEMA)) == rows
    store.record([1, 1], "on")
    assert len(data(SCHEMA)) == 6


def test_a_killed_recorder_loses_no_sample_that_it_was_told_was_kept(tmp_path):
    script = (
        "import sys; from tierfed_agent import SampleStore; store = SampleStore(sys.argv[1])\n"
        "for i in range(5000): store.record([i, i], 'on'); print(i, flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as recorder:
        for _ in range(20):
            recorder.stdout.readline()
        recorder.kill()
    kept = SampleStore(tmp_path).read(SCHEMA).x
    assert len(kept) >= 20
    assert kept.tolist() == [[i, i] for i in range(len(kept))]
