import re

import numpy as np
import pytest

from tierfed import Job, UsageError
from tierfed.data import infer_schema, read_data

REGRESSION = {"task": "regression", "classes": None}


@pytest.fixture
def infer(tmp_path):
    def infer(files, model=None, **data):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        model = {"build": "model.py:build", "input": 2, "classes": 2} | (model or {})
        return infer_schema(Job(name="a", model=model, data={"train": "a.csv"} | data, folder=tmp_path))

    return infer


def test_every_device_numbers_alike_and_test_data_stays_out_of_the_scaling(infer, tmp_path):
    files = {
        "wards/p.csv": ",b,device,a,Class\n0,1,p,10,Walk\n",
        "wards/q.csv": "a,class,b\n?,walk,3\n30,walk,NA\n,sit,\n",
        "test.csv": "a,b,class\n999,999,lie\n",
    }
    schema = infer(files, {"classes": 3}, train="wards", test="test.csv")
    assert (schema.label, schema.columns, schema.labels) == (("Class",), ("b", "a"), ("lie", "sit", "walk"))
    assert (schema.mean, schema.std) == ((2, 20), (1, 10))
    assert read_data(tmp_path / "wards" / "p.csv", schema).y.tolist() == [2]


@pytest.mark.parametrize(
    ("written", "labels"),
    [("0 1.0", None), ("1", None), ("True False", None), ("1 -1.0", ("-1", "1")), ("10 9", ("9", "10"))],
)
def test_numbers_become_names_unless_they_count_from_zero(infer, written, labels):
    assert infer({"a.csv": "a,b,y\n" + "".join(f"1,2,{y}\n" for y in written.split())}).labels == labels


def test_constant_and_empty_columns_are_not_scaled(infer):
    schema = infer({"a.csv": "a,b,y\n" + "0.1,?,0\n" * 7})
    assert (schema.mean, schema.std) == ((0.1, 0), (1, 1))


def test_scaling_survives_an_offset_and_ignores_row_order(infer):
    values = np.random.default_rng(0).normal([1e6, 0], [2, 1e-3], (300, 2)).astype(np.float32).astype(float)
    rows = [f"{a},{b},0\n" for a, b in values.tolist()]
    whole = infer({"a.csv": "a,b,y\n" + "".join(rows)})
    parts = {"s/p.csv": "a,b,y\n" + "".join(rows[:99:-1]), "s/q.csv": "a,b,y\n" + "".join(rows[:100])}
    in_parts = infer(parts, train="s")
    assert (in_parts.mean, in_parts.std) == (whole.mean, whole.std)
    assert np.abs((whole.mean - values.mean(0)) / values.std(0)).max() < 1e-5
    assert whole.std == pytest.approx(values.std(0), rel=1e-5)


def test_what_the_job_states_wins(infer):
    stated = {"columns": ("b", "a"), "labels": ("up", "down"), "mean": (5,), "std": (2,)}
    schema = infer({"a.csv": "a,b,note,y\n1,2,hello,up\n"}, **stated)
    assert {key: getattr(schema, key) for key in stated} == stated


def test_npz_input_is_unscaled_but_its_targets_are_scaled(infer, tmp_path):
    np.savez(tmp_path / "a.npz", x=[[1, 2], [5, 9]], y=[10, 30])
    schema = infer({}, REGRESSION, train="a.npz")
    assert (schema.mean, schema.std, schema.columns) == ((0,), (1,), None)
    assert (schema.target_mean, schema.target_std) == ((20,), (10,))


def test_a_csv_of_channels_is_scaled_by_channel(infer):
    assert infer({"a.csv": "a0,a1,b0,b1,y\n1,3,10,30,0\n"}, {"input": [2, 2]}).mean == (2, 20)


def test_columns_of_words_become_categories_from_all_training_files(infer):
    files = {"s/p.csv": "a,b,y\nYes,,0\nno,?,1\n", "s/q.csv": "a,b,y\nyes,M,0\nYes,L,0\nYes,None,\n"}
    schema = infer(files | {"t.csv": "a,b,y\nmaybe,H,0\n"}, train="s", test="t.csv")
    assert schema.categories == {"a": ("no", "Yes"), "b": ("L", "M", "None")}


def test_numbers_are_categories_if_the_job_says_so(infer):
    assert infer({"a.csv": "a,b,y\n10,1,0\n9,2,1\n"}, categories={"A": []}).categories == {"a": ("9", "10")}


@pytest.mark.parametrize(
    ("name", "cells"),
    [("Timestamp", "1 2 3"), ("time_ms", "0 20 40"), ("t", "0.1 0.2 0.3"), ("when", "8:00:01 8:00:02 8:00:03")],
)
def test_a_column_of_times_is_no_input(infer, name, cells):
    assert infer({"a.csv": f"{name},a,b,y\n" + "".join(f"{at},1,2,0\n" for at in cells.split())}).columns == ("a", "b")


@pytest.mark.parametrize("text", ["0,1,2\n1.5,2.0,1.0\n", ",0,1,2\n0,1,2,1\n"])
def test_pandas_numbers_the_columns_that_have_no_names(infer, text):
    assert infer({"a.csv": text}, label="2").columns == ("0", "1")
    with pytest.raises(UsageError, match='add label = "<column>"'):
        infer({"a.csv": text})


def test_a_duration_is_an_input(infer):
    assert infer({"a.csv": "reaction time,b,y\n3,1,0\n1,1,0\n4,1,0\n2,1,0\n"}).columns == ("reaction time", "b")


def test_export_says_how_many_samples_have_no_label(infer, caplog):
    assert infer({"a.csv": "a,b,y\n1,2,up\n1,2,\n1,2,no\n"}).labels == ("no", "up")
    assert caplog.messages == ["Of 3 samples, 1 has no label, and will not be trained on."]


def test_an_axis_called_y_is_not_the_label(infer):
    assert infer({"a.csv": "x,y,z,label\n1,2,3,0\n"}, {"input": 3}).columns == ("x", "y", "z")
    with pytest.raises(UsageError, match="There are x, y, z, heat"):
        infer({"a.csv": "x,y,z,heat\n1,2,3,0\n"}, {"input": 3} | REGRESSION)


def test_a_workstation_without_data_gets_one_warning(infer, caplog):
    infer({}, train=None)
    assert not caplog.records
    assert infer({}, test="b.csv", label="ill").columns is None
    [warning] = caplog.messages
    assert re.search(r"a\.csv or .*b\.csv.*add columns", warning)


def test_test_data_stands_in_for_absent_training_data(infer):
    assert infer({"b.csv": "a,b,y\n1,2,0\n3,2,1\n"}, test="b.csv").mean == (2, 2)


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ("a,b,y\n1,2,up\n", {}, "list every class"),
        ("a,b,y\n1,2,up\n1,2,up\n1,2,no\n1,2,no\n1,2,op\n", {}, "the rarest is 'op'"),
        ("a,b,y\n1,2,.1\n1,2,.2\n1,2,.3\n", {}, 'task = "regression"'),
        ("a,b,y\n1,2,up\n1,high,up\n1,2,no\n", {}, "line 3, column 'b': 'high' is not a number"),
        ("a,b,y\n1,20%,up\n1,30%,no\n", {}, "'20%' is not a number; write a plain number"),
        ("time,a,y\n1,2,up\n2,3,no\n", {}, "'time' holds times, so it is an input only if columns names it"),
        ("a,y\n1,up\n", {}, "if each row is one reading, add window = 2"),
        ("a,b,y\n1,2,up\n", {"categories": {"c": ["x"]}}, "names 'c', which is no input column"),
        ("", {"window": 3}, "needs input = [<columns>, 3] or [3, <columns>]"),
        ("a,b,y\n1,2,\n3,4,\n", {}, "none of the 2 samples to train on has a label"),
        ("#DIV/0!,2,up\n3,4,no\n", {"header": ["a", "b", "y"]}, "line 1, column 'a': '#DIV/0!' is not a number"),
        ("a,b,y\n,2,up\n", {"categories": {"a": []}}, "shows no word of 'a'"),
        ("", {"stride": 3}, "add window"),
        ("a,b,y\n1,2,left\n", {"labels": ["up", "down"]}, "unknown label 'left'"),
        ("id,a,b,y\n", {}, "3 input columns (id, a, b), but input = [2] takes 2"),
        ("a,A,y\n", {}, "both called"),
        ("a,b,disease\n", {"label": "desease"}, "is it 'disease'?"),
        ("", {"mean": [1, 2, 3], "std": 1}, "data.mean lists 3, but input = [2] needs 1 or 2"),
        ("", {"labels": ["a"]}, "data.labels lists 1, but classes = 2 needs 2"),
        ("", {"labels": ["a", "a"]}, "named twice"),
        ("", {"columns": ["a"]}, "data.columns lists 1"),
        ("", {"columns": ["a", "b"], "label": "B"}, "named twice"),
        ("", {"target_mean": 0, "target_std": 1}, "for a regression"),
    ],
)
def test_data_that_does_not_fit_the_model(infer, text, data, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        infer({"a.csv": text}, **data)


@pytest.mark.data
def test_four_hospitals_read_as_they_are(infer, real_data):
    schema = infer({}, {"input": 13}, train=real_data / "heart", label="disease")
    data = read_data(real_data / "heart", schema)
    assert np.unique(data.owners, return_counts=True)[1].tolist() == [294, 303, 200, 123]
    assert (schema.labels, set(data.y)) == (None, {0, 1})
    assert np.isnan(data.x).any()
    sound = data.x[data.owners != "switzerland"].astype(float)  # It gives every patient a cholesterol of 0.
    assert schema.mean == pytest.approx(np.nanmean(sound, axis=0), rel=1e-5)
    assert schema.std == pytest.approx(np.nanstd(sound, axis=0), rel=1e-5)


@pytest.mark.data
def test_activity_recordings_match_numpy(infer, real_data):
    path = real_data / "har" / "train.npz"
    data = read_data(path, infer({}, {"input": [6, 128], "classes": 6}, train=path))
    with np.load(path) as stored:
        assert all(map(np.array_equal, (data.x, data.y, data.owners), map(stored.get, ("x", "y", "device"))))
