from contextlib import closing

import numpy as np
import pytest

from tierfed.data import as_dataset, encode_text, infer_schema, read_data
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed_agent.data.sample_store import SampleStore

NEXT = Schema(task="next-token", input=(3,), outputs=10)
MASKED = Schema(task="masked-token", input=(3,), outputs=10)
SENSOR = Schema(task="autoencoder", input=(2,), outputs=1)
TEXT = {"task": "next-token", "input": [3]}
AUTOENCODER = {"task": "autoencoder", "input": [2]}


@pytest.mark.parametrize(
    ("schema", "stored", "x", "y"),
    [
        (NEXT, range(9), [[0, 1, 2], [3, 4, 5]], [[1, 2, 3], [4, 5, 6]]),
        (NEXT, [[5, 6, 7, 9]], [[5, 6, 7]], [[6, 7, 9]]),
        (NEXT, range(3), [], []),
        (NEXT, [], [], []),
        (MASKED, range(7), [[0, 1, 2], [3, 4, 5]], [[0, 1, 2], [3, 4, 5]]),
    ],
)
def test_tokens_become_windows(tmp_path, schema, stored, x, y):
    np.savez(tmp_path / "a.npz", x=list(stored))
    data = read_data(tmp_path / "a.npz", schema)
    assert (data.x.tolist(), data.y.tolist(), data.x.dtype, data.y.dtype) == (x, y, np.float32, np.int64)


@pytest.mark.parametrize(
    ("schema", "x", "message"),
    [
        (NEXT, [[1, 2, 3]], r"windows of 4, whose last is only a target"),
        (NEXT, [1, 10], r"x\[1\] is 10, but tokens are whole numbers from 0 to 9;"),
        (NEXT, [0.5], "is 0.5"),
        (NEXT, [-1], "is -1"),
        (NEXT, [np.nan], "is nan"),
        (NEXT, ["word"], "must hold real numbers"),
        (MASKED, [[1, 9, 1]], r"x\[0, 1\] is 9.* 9 is the mask"),
    ],
)
def test_bad_tokens(schema, x, message):
    with pytest.raises(UsageError, match=message):
        as_dataset(x, None, schema, "x")


def test_a_folder_of_texts_reads_alike_however_they_were_saved(tmp_path, job_of):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/ann.txt").write_bytes("b\u00e9\na".encode())
    (tmp_path / "texts/bob.TXT").write_bytes("\ufeffbe\u0301\r\na".encode())
    (tmp_path / "test.txt").write_text("az\U0001f600b", encoding="utf-8")
    schema = infer_schema(job_of(TEXT, data={"train": "texts", "test": "test.txt"}))
    assert (schema.characters, schema.outputs) == ("\nab\u00e9", 5)
    data = read_data(tmp_path / "texts", schema)
    assert (data.x.tolist(), data.y.tolist(), list(data.owners)) == ([[2, 3, 0]] * 2, [[3, 0, 1]] * 2, ["ann", "bob"])
    assert read_data(tmp_path / "test.txt", schema).y.tolist() == [[4, 4, 2]]


def test_stated_characters_keep_their_order_and_leave_room_for_the_mask(job_of):
    schema = infer_schema(job_of(TEXT | {"task": "masked-token"}, data={"characters": "ba "}))
    assert (encode_text("a b?", schema).tolist(), schema.mask_token) == ([1, 2, 0, 3], 4)


@pytest.mark.parametrize(
    ("model", "data", "contents", "message"),
    [
        (TEXT, {}, b"", "add vocabulary"),
        (TEXT, {"train": "a.txt"}, b"", "a.txt has no text"),
        (TEXT, {"train": "a.txt"}, b"caf\xe9 au lait", "not UTF-8"),
        (TEXT, {"train": "a.txt"}, "text".encode("utf-16-le"), "zero bytes"),
        (TEXT | {"vocabulary": 4}, {"train": "a.txt"}, b"abcd", "4 characters need 5 tokens"),
        (TEXT | {"vocabulary": 4}, {"train": "a.csv"}, b"a,b\n1,2", "give an .npz, a .txt"),
        (TEXT, {"characters": "aba"}, b"", "'a' is named twice"),
        (TEXT | {"vocabulary": 4}, {"flip": True}, b"", "data.flip is for classification"),
        (TEXT | {"vocabulary": 4, "mask_rate": 0.2}, {}, b"", "model.mask_rate is for masked-token"),
        (AUTOENCODER | {"classes": 2}, {}, b"", "model.classes is for classification"),
        (AUTOENCODER, {"train": "a.txt"}, b"text", "1 input columns"),
        (AUTOENCODER, {"crop": 1}, b"", "need a second axis"),
        (AUTOENCODER | {"input": [1, 4]}, {"crop": 4}, b"", "out of view"),
        (AUTOENCODER, {"test": "a.csv"}, b"a,b,label\n1,2,ok\n1,2,ok\n3,4,bad", r'normal = \["ok"\]'),
    ],
)
def test_mistakes(tmp_path, job_of, model, data, contents, message):
    for name in ("a.txt", "a.csv"):
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(UsageError, match=message):
        infer_schema(job_of(model, data=data))


@pytest.mark.parametrize(
    ("header", "keys"), [("label", {"normal": ["0", "ok"]}), ("state", {"label": "state", "normal": ["OK", "false"]})]
)
def test_only_an_autoencoders_test_file_needs_labels(tmp_path, job_of, header, keys):
    (tmp_path / "train.csv").write_text("x,y\n1,10\n3,30\n")
    (tmp_path / "test.csv").write_text(f"y,{header},x\n5,ok,6\n5,leak,6\n5,,6\n5,0.0,6\n")
    schema = infer_schema(job_of(AUTOENCODER, data={"train": "train.csv", "test": "test.csv"} | keys))
    assert (schema.columns, schema.mean, schema.std) == (("x", "y"), (2, 20), (1, 10))
    assert read_data(tmp_path / "train.csv", schema).y.tolist() == [0, 0]
    test = read_data(tmp_path / "test.csv", schema)
    assert (test.x.tolist(), test.y.tolist()) == ([[6, 5]] * 4, [0, 1, 0, 0])


def test_an_autoencoder_scales_arrays_too(tmp_path, job_of):
    np.savez(tmp_path / "a.npz", x=[[1, 10], [3, 30]])
    assert infer_schema(job_of(AUTOENCODER, data={"train": "a.npz"})).std == (1, 10)


def test_recording_without_a_label(tmp_path):
    with closing(SampleStore(tmp_path)) as store:
        store.record([1, 2])
        store.record([3, 4], "leak")
        store.record([1, 2, 3, 4])
        assert store.read(SENSOR).y.tolist() == [0, 1]
        assert store.read(NEXT).y.tolist() == [[2, 3, 4]]
