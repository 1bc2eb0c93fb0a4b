import json
from dataclasses import replace

import numpy as np
import pytest

from tierfed import Bundle, UsageError, load_job
from tierfed.card import MAIN, Axis, Model, Tensor
from tierfed.submodels import slices


def test_a_slice_follows_heads_and_flattened_positions():
    heads = Tensor(name="q", shape=(6,), axes=(Axis(group="g", outer=2),))
    flat = Tensor(name="w", shape=(2, 6), axes=(None, Axis(group="g", inner=2)))
    model = Model(groups={"g": 3}, tensors=(heads, flat), layers=(), tiers=())
    assert slices.coordinates(model, {"g": np.array([1])}).tolist() == [1, 4, 8, 9, 14, 15]


def test_a_bundle_reads_back_whole(project):
    loaded = Bundle.load(project.folder / "bundle")
    assert loaded.job.model_dump() == project.exported.job.model_dump()
    assert (loaded.card, loaded.graphs) == (project.exported.card, project.exported.graphs)
    assert np.array_equal(loaded.weights[MAIN], project.exported.weights[MAIN])
    assert loaded.source["model.py"] == (project.folder / "model.py").read_bytes()


def test_a_damaged_or_newer_bundle_is_named(project, tmp_path):
    project.exported.save(tmp_path / "b")
    next((tmp_path / "b").glob("graphs/*/small.train.onnx")).write_bytes(b"x")
    with pytest.raises(UsageError, match=r"damaged .*small\.train\.onnx"):
        Bundle.load(tmp_path / "b")
    (tmp_path / "b/bundle.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UsageError, match=r"format 99.*upgrade"):
        Bundle.load(tmp_path / "b")


@pytest.mark.parametrize("place", ["notes.txt", "source/notes.txt"])
def test_saving_never_destroys_a_users_file(project, tmp_path, place):
    project.exported.save(tmp_path / "b")
    project.exported.save(tmp_path / "b")
    (tmp_path / "b" / place).write_text("mine")
    with pytest.raises(UsageError, match="other than a bundle"):
        project.exported.save(tmp_path / "b")
    assert (tmp_path / "b" / place).read_text() == "mine"


MASKED = "privacy.secure_aggregation=true"


@pytest.mark.parametrize(
    ("written", "later"),
    [
        (["compress={density=0.05}"], [MASKED]),
        (["compress={}"], [MASKED]),
        (["compress={density=1.0}", MASKED], ["privacy.secure_aggregation=false"]),
        (["compress={}", MASKED], ["privacy.secure_aggregation=false"]),
        (["compress={bits=4}"], ["privacy.epsilon=8"]),
        (["compress={}", "method=heterofl"], ["train.steps=3", "privacy.epsilon=8"]),
    ],
)
def test_settings_on_a_stored_bundle_give_the_job_that_its_file_would(project, tmp_path, written, later):
    replace(project.exported, job=load_job(project.job_file, written)).save(tmp_path / "first")
    Bundle.load(tmp_path / "first").with_settings(later).save(tmp_path / "second")
    loaded = Bundle.load(tmp_path / "second")
    assert loaded.job.model_dump() == load_job(project.job_file, written + later).model_dump()
    assert loaded.without_settings().job == Bundle.load(tmp_path / "first").job
    assert loaded.settings == tuple(later) and loaded.is_in(tmp_path / "second")


def test_a_later_setting_replaces_an_earlier_one_and_another_job_drops_them_all(project):
    bundle = project.exported.with_settings(["train.lr=1", "round.devices=4", "rounds=2"])
    bundle = bundle.with_settings(["train.lr = 2", "round={quorum=1}"])
    assert bundle.settings == ("rounds=2", "train.lr = 2", "round={quorum=1}")
    other = replace(bundle, job=project.bundle("rounds=9").job)
    assert (other.settings, other.with_settings(["train.lr=3"]).job.rounds) == ((), 9)
