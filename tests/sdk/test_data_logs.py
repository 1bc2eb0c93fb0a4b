import pickle
import re
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from numpy.testing import assert_allclose, assert_array_equal

from tierfed import Job, UsageError, load_job
from tierfed.data import infer_schema, limits, read_data
from tierfed.data.csv.cells import CellParser
from tierfed.data.following import Follower
from tierfed_agent.data.holdout import split_rows
from tierfed_emulator.splits import split

FORECAST = {"task": "regression", "classes": None}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    def log(files, model=None, **data):
        """Write one log, or a folder of them, and return its path and its schema."""
        folder = tmp_path_factory.mktemp("log")
        for name, text in ({"log.csv": files} if isinstance(files, str) else files).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        path = folder / "log.csv" if isinstance(files, str) else folder
        model = {"build": "model.py:build", "input": [2, 4], "classes": 2} | (model or {})
        data = {"train": path, "window": 4} | data
        return path, infer_schema(Job(name="a", model=model, data=data, folder=folder))

    return log


@pytest.fixture(scope="module")
def read(log):
    return lambda *arguments, **data: read_data(*log(*arguments, **data))


def rows(numbers, label=0, time=None):
    """Write a row for each number. Its readings are the number and its negative."""
    stamps = [""] * len(numbers) if time is None else [f"{time(number)}," for number in numbers]
    return "".join(f"{stamp}{number},{-number},{label}\n" for stamp, number in zip(stamps, numbers, strict=True))


def starts(data):
    return data.x[:, 0, 0].tolist()


def test_the_layout_of_a_window_follows_the_input(log):
    text = "a,b,label\n" + rows(range(9))
    path, schema = log(text)
    assert read_data(path, schema).x[1].tolist() == [[4, 5, 6, 7], [-4, -5, -6, -7]]
    assert schema.mean == (3.5, -3.5)
    path, schema = log(text, {"input": [4, 2]})
    assert read_data(path, schema).x[1].tolist() == [[4, -4], [5, -5], [6, -6], [7, -7]]
    assert schema.mean == (3.5, -3.5)
    path, schema = log(text, {"input": [4]}, columns=["b"])
    assert read_data(path, schema).x[:].tolist() == [[0, -1, -2, -3], [-4, -5, -6, -7]]
    assert schema.mean == (-3.5,)


@given(
    st.lists(st.tuples(st.sampled_from("pq"), st.sampled_from(["0", "1", "2", ""]), st.integers(1, 7)), max_size=12),
    st.integers(1, 6),
)
def test_windows_agree_with_a_plain_loop(read, runs, stride):
    table = [(owner, label) for owner, label, length in runs for _ in range(length)]
    text = "device,a,b,label\n" + "".join(f"{owner},{n},{-n},{label}\n" for n, (owner, label) in enumerate(table))
    expected = []
    for owner in "pq":
        own = [n for n, row in enumerate(table) if row[0] == owner]
        for start in range(0, len(own) - 3, stride):
            window = own[start : start + 4]
            votes = Counter(table[n][1] for n in window)
            label = max(votes, key=lambda label: (votes[label], label == table[window[-1]][1]))
            expected.append((owner, window, label))
    if table and not expected:
        with pytest.raises(UsageError, match="no 4 readings in a row"):
            read(text, {"classes": 3}, stride=stride)
        return
    data = read(text, {"classes": 3}, stride=stride, labels=["0", "1", "2"])
    found = list(zip(data.owners[:], data.x[:, 0].tolist(), map(str, data.y), strict=True))
    if data.unlabelled:
        found += [
            (owner, x[0].tolist(), "") for owner, x in zip(data.unlabelled.owners, data.unlabelled.x, strict=True)
        ]
    assert sorted(found) == expected


TIMES = {
    "seconds": lambda n: n / 50,
    "nanoseconds": lambda n: 1741075200_000_000_000 + 20_000_000 * n,
    "iso": lambda n: np.datetime64("2025-03-04T23:59:59.900") + 20 * n,
    "utc": lambda n: f"{np.datetime64('2025-03-04T23:59:59.900') + 20 * n}Z",
    "summer time": lambda n: f"2025-03-30 01:{57 + n}:00+01:00" if n < 3 else f"2025-03-30 03:{n - 3:02}:00+02:00",
    "midnight": lambda n: f"{(22 + n) % 24}:00:00",
    "twelve hours": lambda n: f"3/4/2025 {(9 + n) % 12 + 1}:00 {'AM' if n < 2 else 'PM'}",
    "day first": lambda n: f"{1 + n:02}/03/2025",
    "month first": lambda n: f"03/{1 + n:02}/2025",
    "dotted": lambda n: f"{1 + n}.03.2025 08:00",
    "MATLAB": lambda n: f"04-Mar-2025 08:00:{n:02}",
    "pandas": lambda n: f"0 days 00:00:00.{20_000 * n:06}",
    "ctime": lambda n: f"Tue Mar  4 08:00:{n:02} 2025",
    "unpadded": lambda n: f"2024/3/1 8:0:{n}",
    "months": lambda n: f"1949-{n + 1:02}",
    "minutes": lambda n: f"00:{n:02}.5",
}


@pytest.mark.parametrize("form", TIMES)
def test_no_window_spans_a_gap_in_any_form_of_time(read, form):
    data = read("time,a,b,label\n" + rows([0, 1, 2, 3, 4, 6, 7, 8, 9, 10], time=TIMES[form]), stride=1)
    assert starts(data) == [0, 1, 6, 7]
    assert [(remark.kind, remark.number) for remark in data.remarks] == [("gaps", 1)]


@pytest.mark.parametrize("time", [None, "Date", "Time"])
def test_a_date_and_its_time_of_day_may_have_a_column_each(read, time):
    hours = [*range(21, 26), *range(50, 54), *range(57, 61)]
    text = "Date,Time,a,b,label\n" + rows(hours, time=lambda n: f"{13 + n // 24}/03/2004,{n % 24:02}.00.00")
    assert starts(read(text, stride=1, time=time)) == [21, 22, 50, 57]


def test_the_job_names_the_column_of_owners(read):
    data = read("unit,a,b,label\n" + rows(range(9), time=lambda n: n % 2), owner="Unit")
    assert (data.x[:, 0].tolist(), data.owners.tolist()) == ([[0, 2, 4, 6], [1, 3, 5, 7]], ["0", "1"])


def test_scaling_is_that_of_all_the_readings(log):
    _, schema = log("a,b,label\n" + rows(range(30_000)), {"input": [2, 64]}, window=64, stride=1)
    assert (schema.mean[0], schema.std[0]) == pytest.approx((15_000, 30_000 / 12**0.5), rel=0.01)
    values = np.random.default_rng(0).normal(size=(5, 80, 2)) * np.array([1, 1, 1, 1, 100])[:, None, None]
    files = {
        f"{name}/1.csv": "a,b\n" + "".join(f"{a},{b}\n" for a, b in own)
        for name, own in zip("vwxyz", values, strict=True)
    }
    _, schema = log(files, {"classes": 5}, label_from="folder")
    assert schema.std == pytest.approx(values.std(axis=(0, 1)), rel=1e-4)


def test_a_line_with_other_names_is_no_row_and_a_repeated_header_is_a_restart(read):
    lines = [f"a:{n},b:{-n},label:0\n" for n in range(12)]
    lines[5] = "b:-5,a:5,label:0\n"
    assert starts(read("".join(lines))) == [0, 6]
    assert starts(read("a,b,label\n" + rows(range(6)) + "a,b,label\n" + rows(range(6, 12)))) == [0, 6]


@pytest.mark.parametrize("rule", ["iid", "labels:2"])
def test_a_log_is_dealt_out_evenly_and_no_two_devices_share_a_reading(read, rule):
    text = "a,b,label\n" + "".join(rows([n], n // 2000) for n in range(6000))
    parts = split(read(text, {"input": [2, 32], "classes": 3}, window=32, stride=4), rule, 3, 0, keep_runs=True)
    readings = [set(part.x[:, 0].ravel().tolist()) for part in parts]
    assert 5800 < len(set.union(*readings)) == sum(map(len, readings))
    assert all(len(set(part.y)) == (3 if rule == "iid" else 2) and 350 < len(part) < 520 for part in parts)


def test_jitter_and_coarse_times_are_no_gaps_and_a_restart_is_one(read):
    jittered = np.cumsum(np.random.default_rng(0).uniform(10, 30, 400))
    assert len(read("t,a,b,label\n" + rows(range(400), time=jittered.__getitem__))) == 100
    assert len(read("t,a,b,label\n" + rows(range(400), time=lambda n: n // 50))) == 100
    assert starts(read("t,a,b,label\n" + rows(range(14), time=lambda n: n % 7))) == [0, 7]


def test_no_window_spans_two_files_and_a_folder_is_an_owner(read):
    texts = ["a,b,label\n" + rows(range(first, first + 6)) for first in (0, 6, 12)]
    data = read(dict(zip(("p/mon.csv", "p/tue.txt", "q/mon.dat"), texts, strict=True)) | {"p/notes.txt": "It rained."})
    assert (starts(data), data.owners.tolist()) == ([0, 6, 12], ["p", "p", "q"])


@pytest.mark.parametrize(("name", "unit"), [("time", 1), ("time", 1000), ("t_us", 1e6), ("Time (min)", 1 / 60)])
def test_a_rate_resamples_each_stretch_along_straight_lines(read, name, unit):
    times = np.cumsum(np.random.default_rng(0).uniform(0.02, 0.03, 60))
    times[30:] += 5
    values = np.sin(9 * times)
    text = "".join(
        f"{at * unit},{value},0,{n // 45}\n" for n, (at, value) in enumerate(zip(times, values, strict=True))
    )
    data = read(f"{name},a,b,label\n{text}", rate=50)
    grids = [np.arange(part[0], part[-1], 0.02) for part in np.split(times, 2)]
    grid = np.concatenate([grid[: len(grid) // 4 * 4] for grid in grids])
    assert_allclose(data.x[:, 0].ravel(), np.interp(grid, times, values), atol=1e-3)
    assert_array_equal(data.y, grid[2::4] > times[44:46].mean())


def test_a_lower_rate_does_not_turn_a_fast_wave_into_a_slow_one(read):
    times = np.arange(2000) / 1000
    text = "".join(f"{at},{at},{np.sin(2 * np.pi * 101 * at)},0\n" for at in times)
    slow, fast = read("time,a,b,label\n" + text, rate=100).x[:].transpose(1, 0, 2).reshape(2, -1)
    assert_allclose(slow, np.arange(200) / 100, atol=1e-6)
    assert np.abs(fast).max() < 0.15


def test_the_targets_of_a_window(read):
    text = "time,a,b\n" + "".join(f"{n},{n},{-n}\n" for n in [*range(8), *range(20, 26)])
    forecast = read(text, FORECAST | {"outputs": [2, 2]}, label=["b", "a"], stride=2)
    assert starts(forecast) == [0, 2, 20]
    assert forecast.y.reshape(3, 2, 2)[1].tolist() == [[-6, 6], [-7, 7]]
    assert read(text, FORECAST | {"input": [1, 4]}, label="b").y.tolist() == [[-3], [-7], [-23]]
    several = "a,b,p,q\n" + "".join(f"0,0,{p},{q}\n" for p, q in zip("01100001", "10000111", strict=True))
    assert read(several, {"task": "multi-label"}, label=["p", "q"]).y.tolist() == [[1, 0], [0, 1]]
    anomalous = "a,b,label\n" + rows(range(6)) + rows([6], "leak") + rows([7])
    assert read(anomalous, {"task": "autoencoder", "classes": None}).y.tolist() == [0, 1]


def test_a_name_gives_the_class(read):
    text = "a,b\n" + "".join(f"{n},{-n}\n" for n in range(5))
    by_file = read({"wave.1.csv": text, "shake.csv": text}, {"input": [2]}, window=None, label_from="file")
    assert (by_file.y.tolist(), by_file.owners) == ([0] * 5 + [1] * 5, None)
    files = {"p/up/1.csv": text, "p/unlabelled/2.csv": text, "q/down/1.csv": text}
    by_folder = read(files, window=None, label_from="folder")
    assert (by_folder.x.shape, by_folder.y.tolist(), by_folder.owners.tolist()) == ((2, 2, 4), [1, 0], ["p", "q"])
    assert by_folder.count_unlabelled() == 1


def test_a_job_file_names_the_encoding_and_takes_classes_from_file_names(tmp_path):
    (tmp_path / "rooms").mkdir()
    for name, degrees in (("dry", 21), ("wet", 19)):
        (tmp_path / f"rooms/{name}.txt").write_text(f"\u00b0C\n{degrees}\n", "cp1252")
    (tmp_path / "job.toml").write_text('name = "a"\nmodel = { build = "model.py:build", input = [1], classes = 2 }')
    job = load_job(tmp_path / "job.toml", ["data.train=rooms", "data.label_from=file", "data.encoding=cp1252"])
    schema = infer_schema(job)
    data = read_data(tmp_path / "rooms", schema)
    assert (schema.columns, schema.labels) == (("\u00b0C",), ("dry", "wet"))
    assert (data.x.tolist(), data.y.tolist()) == ([[21], [19]], [0, 1])
    with pytest.raises(UsageError, match="knows no encoding 'ansi-1'"):
        load_job(tmp_path / "job.toml", ["data.encoding=ansi-1"])


def test_a_serial_loggers_broken_lines_are_skipped_and_no_window_spans_them(read, caplog):
    text = "ets Jun 8 2016\na,b,label\n" + rows(range(6), "up") + "6,-\0\0\nrst:0x1 (POWERON),boot:0x13,ok\na,b,label\n"
    data = read(text + rows(range(10, 17), "down") + "17,-17,do")
    assert starts(data) == [0, 10]
    assert [remark.number for remark in data.remarks] == [2, 1]
    assert "log.csv, line 9" in caplog.messages[0]


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ("a,b,label\n" + rows(range(8)), {"rate": 5}, 'add time = "<column>"'),
        ("a,b,label\n" + rows(range(8)), {"time": "when"}, "no column 'when'"),
        ("a,b,label\n" + rows(range(8)), {"owner": "unit"}, "no column 'unit'"),
        ("a,b,label\n1,2,0\nlabel,b,a\n0,2,1\n", {}, "line 3: the columns change their order"),
        ("a,b,label\n" + rows(range(3)), {}, "no 4 readings in a row"),
        ("a,b,label\n" + rows(range(8)) + "1,x,0\n", {}, "line 10, column 'b': 'x' is not a number"),
        ("a,b,label\n" + "1,2,0\n1,2\n" * 40, {}, "line 3: the header has 3 columns"),
        ("t,a,b,label\n" + rows(range(8), time=lambda n: -n), {}, "oldest first"),
        ("t,a,b,label\n" + rows(range(8), time=lambda n: n), {"rate": 10}, "end its name with _s, _ms"),
        ("t_s,a,b,label\n" + rows(range(8), time=lambda n: n), {"rate": 1e12}, "which is the limit"),
        ("t,a,b,label\n8:00,1,2,0\n8:01,1,2,0\nsoon,1,2,0\n", {}, "line 4, column 't': 'soon' is not a date"),
    ],
)
def test_a_mistake_names_its_place_and_its_cause(read, text, data, message):
    with pytest.raises(UsageError, match=r"log\.csv.*" + re.escape(message)):
        read(text, **data)


def test_a_huge_log_is_refused_unread(log):
    path, schema = log("a,b,label\n" + rows(range(4)))
    with path.open("ab") as file:
        file.truncate(limits.MAX_LOG_BYTES + 1)
    with pytest.raises(UsageError, match="the limit is 2,048 MiB"):
        read_data(path, schema)


def test_windows_stay_views_when_they_are_split_and_sent(log):
    path, schema = log("a,b,label\n" + rows(range(20_000)), {"input": [2, 200]}, window=200, stride=1)
    tracemalloc.start()
    data = read_data(path, schema)
    parts = split(data, "iid", 3, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.shares_memory(data.x[0], data.x[1])
    assert max(peak, len(pickle.dumps(parts[0]))) < data.x.nbytes / 10
    assert sorted(start for part in parts for start in starts(part)) == list(range(19_801))


@pytest.mark.parametrize(("stride", "horizon"), [(1, 1), (3, 6), (8, 2)])
def test_the_holdout_shares_no_reading_or_target_with_training(read, stride, horizon):
    # Readings that stay the same at first hide the overlap, so it must come from the job.
    text = "a,b\n" + "0,0\n" * 300 + "".join(f"{n},{-n}\n" for n in range(1, 3000))
    data = read(text, FORECAST | {"input": [2, 8], "outputs": [horizon, 1]}, label="a", window=8, stride=stride)
    trained, held = (
        {start * stride + row for start in side for row in range(8 + horizon)} for side in split_rows(data, 0.2, "p")
    )
    assert len(held) > 300
    assert trained.isdisjoint(held)


def test_unlabelled_windows_go_to_their_owners(read):
    data = read({"p.csv": "a,b,label\n" + rows(range(8)), "q.csv": "a,b\n" + "1,2\n" * 12})
    assert [(len(part), part.count_unlabelled()) for part in split(data, None, 2, seed=0)] == [(2, 0), (0, 3)]


@pytest.mark.parametrize("encoding", [None, "utf-16"])
def test_only_what_a_growing_log_has_gained_is_parsed(log, monkeypatch, encoding):
    text = "time,a,b,label\n" + "".join(rows([n], ("up", "down")[n // 50 % 2], lambda n: n) for n in range(600))
    path, schema = log(text, stride=3)
    schema = replace(schema, encoding=encoding)
    parsed = []
    parse = CellParser.parse
    monkeypatch.setattr(
        CellParser, "parse", lambda *given, **more: parsed.append(given[1].text) or parse(*given, **more)
    )
    follower = Follower(path, schema)
    earlier = []
    with path.open("w", encoding=encoding) as file:
        for start, end in zip(
            [0, *range(3000, len(text), 211)], [*range(3000, len(text), 211), len(text)], strict=True
        ):
            file.write(text[start:end])
            file.flush()
            parsed.clear()
            data = follower.read()
            assert len("".join(parsed)) < end - start + 25
            whole = read_data(path, schema)
            earlier.append((data, whole.x[:], whole.y))
    for data, x, y in earlier:
        assert_array_equal(data.x[:], x)
        assert_array_equal(data.y, y)
    path.write_text(text.replace("\n0,0,0,", "\n0,7,0,") + "600,0,0,up\n", encoding)
    assert starts(follower.read())[0] == 7


def test_a_device_keeps_a_new_class_aside_but_not_a_misspelt_one(log):
    text = "a,b,label\n" + rows(range(4), "walking") + rows(range(4), "sitting")
    path, schema = log(text)
    path.write_text(text + rows(range(8), "cycling"))
    data = Follower(path, schema).read()
    assert (data.y.tolist(), data.count_unlabelled()) == ([1, 0], 2)
    path.write_text(text + rows(range(8), "walkng"))
    with pytest.raises(UsageError, match="did you mean 'walking'"):
        Follower(path, schema).read()
