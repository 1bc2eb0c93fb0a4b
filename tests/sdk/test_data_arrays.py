import re
import tracemalloc
import zipfile

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_array_equal

from tierfed import UsageError
from tierfed.data import Dataset, as_dataset, limits, read_data
from tierfed.schema import Schema

SCHEMA = Schema(task="classification", input=(2, 3), outputs=2, labels=("sit", "walk"))
REGRESSION = Schema(task="regression", input=(2, 3), outputs=1)
X = np.arange(12.0).reshape(2, 2, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "set.npz"


@pytest.mark.parametrize("x", [X, X.astype(np.uint8), X.astype(">f2"), np.asfortranarray(X), X[:, None]])
def test_any_numeric_layout_becomes_float32(path, x):
    np.savez_compressed(path, x=x, y=[1, 0], device=[7, 3])
    data = read_data(path, SCHEMA)
    assert_array_equal(data.x, X.astype(np.float32), strict=True)
    assert data.x.flags.c_contiguous
    assert data.owners.tolist() == [7, 3]


@pytest.mark.parametrize("kind", ["u1", ">i2"])
def test_many_small_integers_become_float32_only_a_batch_at_a_time(path, kind):
    x = np.random.default_rng(0).integers(-300, 300, (1024, 64, 64)).astype(kind)
    np.savez(path, x=x, y=np.arange(1024) % 2)
    tracemalloc.start()
    data = read_data(path, replace(SCHEMA, input=(1, 64, 64)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2 * x.nbytes
    assert_array_equal(data.take([9, 4]).x[:], x[[9, 4], None].astype(np.float32), strict=True)


@pytest.mark.parametrize("y", [[1.0, 0.0], [[1], [0]], [True, False], ["Walk", "sit"], [b"walk", b"sit"]])
def test_labels_in_any_form(path, y):
    np.savez(path, x=X, y=y)
    for data in (read_data(path, SCHEMA), as_dataset(X.tolist(), y, SCHEMA, "here")):
        assert_array_equal(data.y, np.array([1, 0], np.int64), strict=True)


def test_numbers_that_name_classes_are_never_positions():
    schema = replace(SCHEMA, labels=("1", "2"))
    assert as_dataset(X, [1, 2], schema, "here").y.tolist() == [0, 1]
    with pytest.raises(UsageError, match="unknown label '0'"):
        as_dataset(X, [1, 0], schema, "here")


@pytest.mark.parametrize("schema", [SCHEMA, REGRESSION])
def test_no_rows(path, schema):
    np.savez(path, x=[], y=[], device=[])
    for data in (read_data(path, schema), as_dataset([], [], schema, "here")):
        assert_array_equal(data.x, Dataset.empty(schema).x, strict=True)
        assert_array_equal(data.y, Dataset.empty(schema).y, strict=True)


@pytest.mark.parametrize(
    ("x", "y", "schema", "message"),
    [
        (X.swapaxes(1, 2), [0, 1], SCHEMA, "[2, 3, 2], but the job takes [N, 2, 3]; transpose"),
        (X[0], [0], SCHEMA, "add a first axis"),
        (X, [0], SCHEMA, "x has 2 samples, but y has shape [1]"),
        (X, np.eye(2), SCHEMA, "one-hot"),
        (X, [0, 2], SCHEMA, "y[1]: unknown label '2'"),
        (X, [0, 0.5], replace(SCHEMA, labels=None), 'task = "regression"'),
        (X, [[0, 2], [1, 0]], replace(SCHEMA, task="multi-label"), "y[0, 1] is 2; give 1 for each label"),
        (X, np.ones((2, 2, 3)), replace(REGRESSION, outputs=6, horizon=3), "the job predicts [N, 3, 2]"),
        (X, np.eye(2), REGRESSION, "the job predicts [N, 1]"),
        (X, ["a", "b"], REGRESSION, "y holds 'a'"),
        (np.where(X == 7, 1e39, X), [0, 1], SCHEMA, "x[1, 0, 1] is infinite or too large"),
        (X * 1j, [0, 1], SCHEMA, "real numbers"),
    ],
)
def test_files_and_arrays_get_the_same_checks(path, x, y, schema, message):
    np.savez(path, x=x, y=y)
    with pytest.raises(UsageError, match=r"set\.npz.*" + re.escape(message)):
        read_data(path, schema)
    with pytest.raises(UsageError, match="^here.*" + re.escape(message)):
        as_dataset(x, y, schema, "here")


@pytest.mark.parametrize(("y", "schema"), [([1, np.nan], SCHEMA), (["walk", ""], SCHEMA), ([1, np.nan], REGRESSION)])
def test_a_sample_with_no_label_is_kept_aside(path, y, schema):
    np.savez(path, x=X, y=y, device=["p", "q"])
    data = read_data(path, schema)
    assert (data.x.tolist(), data.y.ravel().tolist(), data.owners.tolist()) == (X[:1].tolist(), [1], ["p"])
    assert (data.unlabelled.x.tolist(), data.unlabelled.owners.tolist()) == (X[1:].tolist(), ["q"])


def test_samples_alone_are_all_unlabelled(path):
    np.savez(path, x=X)
    for data in (read_data(path, SCHEMA), as_dataset(X, None, REGRESSION, "here")):
        assert (len(data), data.count_unlabelled()) == (0, 2)


def test_a_number_may_be_a_category_except_in_a_datasets_own_array():
    categories = {"zone": ("1", "2", "3"), "grade": ("L", "H")}
    schema = replace(REGRESSION, input=(2,), columns=("zone", "grade"), categories=categories)
    x = as_dataset([[1, "H"], [3.0, 0], [9, "M"]], [0, 0, 0], schema, "here").x
    assert x.tolist() == as_dataset(x, [0, 0, 0], schema, "here").x.tolist() == [[0, 1], [2, 0], [3, 2]]


def test_arrays_from_an_application():
    buffer = X.astype(np.float32)
    assert not np.shares_memory(as_dataset(buffer, [0, 1], SCHEMA, "here").x, buffer)
    assert np.isnan(as_dataset([[[None] * 3] * 2], [0.5], REGRESSION, "here").x).all()
    with pytest.raises(UsageError, match="differ in shape"):
        as_dataset([[1], [1, 2]], [0, 1], SCHEMA, "here")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "labels": [0, 1]}, r"no array 'y' \(it has x, labels\)"),
        ({"x": X, "y": np.array([0, 1], object)}, "Python objects"),
        ({"x": X, "y": [0, 1], "device": [1, 2, 3]}, "device has shape"),
        ({"x": X, "y": [0, 1], "device": ["a", ""]}, r"device\[1\]: the owner is missing"),
    ],
)
def test_the_wrong_arrays(path, arrays, message):
    np.savez(path, **arrays)
    with pytest.raises(UsageError, match=message):
        read_data(path, SCHEMA)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_anywhere_is_refused_or_harmless(path, save):
    save(path, x=X, y=[0, 1])
    good = path.read_bytes()
    for at in range(len(good)):
        for damaged in (good[:at], good[:at] + bytes([good[at] ^ 0x41]) + good[at + 1 :]):
            path.write_bytes(damaged)
            try:
                data = read_data(path, SCHEMA)
            except UsageError:
                continue
            assert (data.x.tolist(), data.y.tolist()) == (X.tolist(), [0, 1])


def test_a_huge_archive_is_refused_before_it_is_unpacked(path, monkeypatch):
    np.savez_compressed(path, x=np.zeros((10_000, 2, 3), np.uint8), y=np.zeros(10_000, np.uint8))
    monkeypatch.setattr(limits, "MAX_BYTES", 100_000)
    monkeypatch.setattr(np, "empty", None)
    with pytest.raises(UsageError, match="the limit is"):
        read_data(path, SCHEMA)


def test_a_header_that_claims_more_than_is_there(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("x.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 2, 3)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(UsageError, match="damaged"):
        read_data(path, SCHEMA)


def test_a_folder_gives_each_file_to_its_own_device(tmp_path):
    for name, rows in (("b", 1), ("a", 2), ("c", 0)):
        np.savez(tmp_path / name, x=X[:rows], y=[0] * rows)
    for name in ("README.md", "._a.npz", "~$b.csv", "a.xlsx"):
        (tmp_path / name).write_text("not data")
    assert read_data(tmp_path, SCHEMA).owners.tolist() == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ([], "a.csv", "cannot read"),
        (["a.xlsx"], "a.xlsx", "save it as CSV"),
        (["a.json"], "a.json", "not a data file"),
        (["README.md"], "", "holds no .csv or .npz"),
        (["a.csv", "a.npz"], "", "for the same device"),
        (["a.csv", "b.xlsx"], "", "b.xlsx is a workbook"),
    ],
)
def test_the_wrong_files(tmp_path, files, name, message):
    for file in files:
        (tmp_path / file).touch()
    with pytest.raises(UsageError, match=message):
        read_data(tmp_path / name, SCHEMA)


def test_a_huge_csv_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(limits.MAX_CSV_BYTES + 1)
    with pytest.raises(UsageError, match="the limit is 512 MiB"):
        read_data(tmp_path / "a.csv", SCHEMA)


def test_take_and_join():
    data = Dataset(X.astype(np.float32), np.array([0, 1]), np.array(["p", "q"]))
    assert Dataset.join([Dataset.empty(SCHEMA), data, data.take([])]) is data
    assert Dataset.join([data.take([1]), data]).owners.tolist() == ["q", "p", "q"]
    assert Dataset.join([data, Dataset(data.x, data.y)]).owners is None
