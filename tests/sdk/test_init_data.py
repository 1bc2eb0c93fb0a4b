"""`tierfed init --data` writes a job that fits a user's files."""

import subprocess
import sys
from datetime import datetime, timedelta

import numpy as np
import pytest
import soundfile
from PIL import Image

from tierfed import UsageError, load_job
from tierfed.data import infer_schema, read_data
from tierfed.starter.project import init_for
from tierfed_emulator import emulate

ROWS = 600


def noise(seed, rows=ROWS):
    return np.random.default_rng(seed).normal(size=rows).round(3)


def wave(pace, rows=ROWS):
    return (np.sin(np.cumsum(np.broadcast_to(pace, rows))) + noise(9, rows) / 10).round(3)


def write(path, columns, delimiter=",", header=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [list(columns)] if header else []
    rows += zip(*columns.values(), strict=True)
    path.write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows))
    return path


@pytest.fixture
def job_for(tmp_path):
    def run(data, **options):
        init_for(tmp_path / "project", data, **options)
        return load_job(tmp_path / "project/job.toml")

    return run


def summary(job):
    return job.model.build.partition(":")[2], job.model.task, job.model.input


def test_logs_become_a_job_that_learns(tmp_path, job_for):
    is_fast = np.arange(ROWS) // 50 % 2
    log = {"millis": 20 * np.arange(ROWS), "a": wave(0.3 + is_fast), "mode": np.where(is_fast, "run", "walk")}
    for name in ("train/ann", "train/bob", "test/cat"):
        write(tmp_path / f"logs/{name}.csv", log)
    job = job_for(tmp_path / "logs")
    assert summary(job) == ("sensor", "classification", (1, 16))
    assert (job.data.time, job.data.label, job.fleet[0].count, job.round.devices) == ("millis", ("mode",), 2, 2)
    lines = (tmp_path / "project/job.toml").read_text().splitlines()
    assert all("# a guess" in line for line in lines if line.startswith(("window", "label")))
    short = load_job(tmp_path / "project/job.toml", ["rounds=4", "tiers={small=0.25}", "train.epochs=2"])
    assert emulate(short, tmp_path / "run", workers=1, report=False).accuracy["small"] > 0.9


BITS = {name: (noise(seed) > 0).astype(int) for seed, name in enumerate(("hot", "wet", "dark"), 5)}
SORTED = np.repeat(["p", "q", "r"], ROWS // 3)
TABLES = {
    "sorted by class": ({"a": noise(0), "b": np.sort(noise(1)), "c": noise(2), "kind": SORTED}, "classification", 3),
    "timed": ({"time": np.arange(ROWS), "a": noise(0), "ill": BITS["hot"]}, "classification", 1),
    "ids": (
        {"n": range(ROWS), "who": [f"w{n}x" for n in range(ROWS)], "a": noise(0), "y": SORTED},
        "classification",
        1,
    ),
    "label twice": ({"a": noise(0), "code": np.repeat([3, 1, 2], ROWS // 3), "label": SORTED}, "classification", 1),
    "two marks": ({"a": noise(0), "smokes": BITS["hot"], "ill": BITS["wet"]}, "classification", 2),
    "several marks": ({"a": noise(0), "b": noise(1), **BITS}, "multi-label", 2),
    "named quantity": ({"target": noise(0), "a": noise(1)}, "regression", 1),
    "predictable": ({"a": noise(0), "b": noise(1), "load": noise(0) - noise(1) + noise(2)}, "regression", 2),
    "no label": ({"a": noise(0), "b": noise(1), "c": noise(2)}, "autoencoder", 3),
    "no label yet": ({"a": noise(0), "b": noise(0), "label": [""] * ROWS}, "autoencoder", 2),
    "labels late": ({"a": noise(0, 1600), "state": [""] * 1000 + list(SORTED)}, "classification", 1),
    "one class": ({"a": noise(0), "b": noise(1), "state": ["fine"] * ROWS}, "autoencoder", 2),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_tables_task_and_inputs(tmp_path, job_for, name):
    columns, task, inputs = TABLES[name]
    job = job_for(write(tmp_path / "a.csv", columns))
    assert (job.model.task, job.model.input, job.data.window) == (task, (inputs,), None)


def machine_faults():
    """Return products with a tool's wear, whether each failed, and in which of three ways."""
    wear = 3 * (np.arange(ROWS) % 60)
    kinds = {"worn": wear > 150, "hot": noise(2) > 1.8, "freak": np.arange(ROWS) == 7}
    return {
        "serial": [f"p{n}x" for n in range(ROWS)],
        "air": wave(0.01),
        "wear [min]": wear,
        "night": BITS["dark"],
        "failure": (kinds["worn"] | kinds["hot"]).astype(int),
        **{name: flags.astype(int) for name, flags in kinds.items()},
    }


@pytest.mark.parametrize("label", [[], ["worn"], ["worn", "hot"]])
def test_outcomes_beside_the_label_are_no_inputs_and_wear_is_no_time(tmp_path, job_for, label):
    job = job_for(write(tmp_path / "a.csv", machine_faults()), label=label)
    assert (job.data.columns, job.data.window, job.data.time) == (("air", "wear [min]", "night"), None, None)
    assert "give the label away" in (tmp_path / "project/job.toml").read_text()


@pytest.mark.parametrize(("label", "classes"), [("target", 2), ("cause", 3)])
def test_a_flag_and_its_causes_in_words_give_each_other_away(tmp_path, job_for, label, classes):
    cause = np.select([noise(1) > 1.5, noise(2) > 1.5], ["heat", "wear"], "fine")
    columns = {"a": noise(0), "target": (cause != "fine").astype(int), "cause": cause}
    job = job_for(write(tmp_path / "a.csv", columns), label=[label])
    assert (job.data.columns, job.model.classes) == (("a",), classes)


def test_a_flag_that_only_makes_the_label_likelier_is_an_input(tmp_path, job_for):
    columns = {"a": noise(0), "smokes": (noise(1) > 1).astype(int), "label": (noise(1) + noise(2) > 1.5).astype(int)}
    assert job_for(write(tmp_path / "a.csv", columns)).data.columns == ("a", "smokes")


def test_rare_single_events_are_not_lost_in_windows(tmp_path, job_for):
    columns = {"time": range(ROWS), "a": wave(0.1), "label": (np.arange(ROWS) % 150 == 99).astype(int)}
    assert job_for(write(tmp_path / "a.csv", columns)).data.window is None


@pytest.mark.parametrize("name", ["subject", "Pump_ID", None])
@pytest.mark.parametrize("are_mixed", [False, True])
def test_no_window_spans_two_owners(tmp_path, job_for, name, are_mixed):
    rows = np.arange(ROWS)
    owner, step = (rows % 3, rows // 3) if are_mixed else (rows // 200, rows % 200)
    columns = {
        name: owner + 11,
        "tick": 20 * step,
        "a": 100 * owner + wave(0.1)[step],
        "label": np.where(step < 100, "sit", "run"),
    }
    job = job_for(write(tmp_path / "a.csv", columns, header=bool(name)))
    assert (job.data.owner, job.fleet[0].count, job.model.input[0]) == (name or "column1", 3, 1)
    windows = read_data(tmp_path / "a.csv", infer_schema(job)).x[:]
    assert job.data.window and job.data.time and np.ptp(windows, axis=-1).max() < 10


def test_many_owners_with_few_samples_share_devices(tmp_path, job_for):
    job = job_for(write(tmp_path / "a.csv", {"patient": np.arange(ROWS) // 3, "a": noise(0), "label": BITS["hot"]}))
    assert (job.data.owner, job.data.split, job.fleet[0].count) == ("patient", "iid", 10)


def test_a_given_label_is_not_the_owner(tmp_path, job_for):
    job = job_for(write(tmp_path / "a.csv", {"user": SORTED, "a": noise(0)}), label=["user"])
    assert (job.model.classes, job.data.split) == (3, "iid")


HOURS = [datetime(2024, 3, 1) + timedelta(hours=hour) for hour in range(ROWS)]


def test_the_parts_of_a_date_that_come_round_are_inputs(tmp_path, job_for):
    columns = {part: [getattr(hour, part) for hour in HOURS] for part in ("year", "month", "day", "hour")}
    job = job_for(write(tmp_path / "a.csv", {"No": range(ROWS), **columns, "a": noise(0), "target": noise(1)}))
    assert job.data.columns == ("hour", "a")


@pytest.mark.parametrize("label", [[], ["load"]])
@pytest.mark.parametrize("forms", [{"When": "%F %T"}, {"Date": "%d/%m/%Y", "Time": "%H.%M.%S"}])
def test_a_lone_series_is_forecast_a_day_ahead(tmp_path, job_for, label, forms):
    times = {name: [hour.strftime(form) for hour in HOURS] for name, form in forms.items()}
    job = job_for(write(tmp_path / "a.csv", {**times, "load": wave(0.26)}), label=label)
    assert (*summary(job), job.model.outputs, job.data.time) == ("mlp", "regression", (1, 72), (24, 1), [*forms][-1])
    assert len(read_data(tmp_path / "a.csv", infer_schema(job))) == ROWS - 72 - 24 + 1


def test_a_lone_series_with_labels_to_test_on_gets_an_autoencoder(tmp_path, job_for):
    columns = {"time": range(ROWS), "load": wave(0.26)}
    write(tmp_path / "set/test.csv", {**columns, "label": BITS["hot"]})
    assert job_for(write(tmp_path / "set/train.csv", columns)).model.task == "autoencoder"


def test_a_header_without_a_name_for_the_row_names(tmp_path, job_for):
    (tmp_path / "a.csv").write_text(
        '"date","a","b"\n"1","2015-02-02 17:51:00",2.5,0\n"2","2015-02-02 17:52:00",3.5,1\n'
    )
    job = job_for(tmp_path / "a.csv")
    assert (job.data.header, job.data.columns, job.data.label) == (None, ("a",), ("b",))


def test_clips_with_no_classes_are_refused(tmp_path, job_for):
    (tmp_path / "set").mkdir()
    soundfile.write(tmp_path / "set/1.wav", wave(1), 8000)
    with pytest.raises(UsageError, match="a folder for each"):
        job_for(tmp_path / "set")
    assert not (tmp_path / "project").exists()


def test_a_log_with_axes_and_no_label_gets_an_autoencoder(tmp_path, job_for):
    job = job_for(write(tmp_path / "a.csv", {"x": wave(0.1), "y": wave(0.2), "z": wave(0.1)}))
    assert summary(job) == ("autoencoder", "autoencoder", (3, 8))


def test_a_headerless_log_in_columns_gets_names(tmp_path, job_for):
    columns = {
        "user": np.arange(ROWS) // 300,
        "clock": 20 * np.arange(ROWS),
        "label": SORTED,
        "a": wave(0.1),
        "b": wave(0.2),
    }
    job = job_for(write(tmp_path / "a.dat", columns, "   ", header=False))
    assert (job.data.time, job.data.label, job.data.columns) == ("column2", ("column3",), ("column4", "column5"))
    assert job.data.window and job.model.classes == 3


@pytest.mark.parametrize(
    ("names", "label_from"),
    [
        (("shake", "wave"), "file"),
        (("shake_1", "shake2", "wave 1"), "file"),
        (("ann/shake", "bob/shake", "ann/wave"), "file"),
        (("shake/1", "shake/2", "train/1"), "folder"),
        (("shake1", "shake2"), None),
        (("north", "south"), None),
    ],
)
def test_names_of_files_and_folders_are_classes_if_their_words_and_readings_differ(
    tmp_path, job_for, names, label_from
):
    for name in names:
        write(tmp_path / f"set/{name}.csv", {"ax": wave(0.9 if "shake" in name else 0.1), "ay": wave(0.3)})
    job = job_for(tmp_path / "set")
    assert (job.data.label_from, job.model.classes) == (label_from, 2 if label_from else None)


@pytest.mark.parametrize("pattern", ["{word}.{take}", "{word}_{take}", "{digit}_ann_{take}"])
def test_clips_that_are_named_for_their_class(tmp_path, job_for, pattern):
    (tmp_path / "set").mkdir()
    for digit, word in enumerate(("no", "yes")):
        for take in range(3):
            soundfile.write(tmp_path / f"set/{pattern.format(word=word, digit=digit, take=take)}.wav", wave(1), 8000)
    job = job_for(tmp_path / "set")
    assert read_data(tmp_path / "set", infer_schema(job)).y.tolist() == [0, 0, 0, 1, 1, 1]


def test_a_given_label_and_stand_ins_for_no_reading(tmp_path, job_for):
    columns = {"co": [-200, *noise(0)[1:]], "a": ["ERR", *noise(1)[1:]], "kind": SORTED}
    job = job_for(write(tmp_path / "a.csv", columns), label=["CO"])
    assert (job.model.task, job.data.columns, job.data.missing) == ("regression", ("a", "kind"), ("ERR", "-200"))


def test_test_data_without_the_label_is_left_out(tmp_path, job_for):
    write(tmp_path / "set/test.csv", {"id": range(ROWS), "a": noise(0)})
    job = job_for(write(tmp_path / "set/train.csv", {"id": range(ROWS), "a": noise(0), "label": SORTED}))
    assert (job.data.test, job.model.classes) == (None, 3)


def test_users_text_stays_text(tmp_path, job_for):
    name = "a\\\" ] # \x7f\U000e0001 = '"
    file = tmp_path / 'it\'s "x" # [y].csv'
    file.write_text('"{}",label\n1,"u\nrounds = 1"\n2,v\n'.format(name.replace('"', '""')))
    job = job_for(file)
    assert (job.data.columns, job.locate(job.data.train).resolve(), job.rounds) == ((name,), file, 30)


def test_clips_of_several_devices(tmp_path, job_for):
    for folder in ("kitchen/yes", "kitchen/no", "hall/yes"):
        (tmp_path / "set" / folder).mkdir(parents=True)
        soundfile.write(tmp_path / "set" / folder / "1.wav", wave(0.1, 20_000) / 2, 44_100)
    (tmp_path / "set/hall/yes/0.wav").write_text("damaged")
    job = job_for(tmp_path / "set")
    assert summary(job) == ("spectrogram", "classification", (1, 8000))
    assert (job.data.rate, job.model.classes, job.fleet[0].count) == (16_000, 2, 2)


def test_images_keep_their_proportions(tmp_path, job_for):
    for name in ("bus", "train"):
        (tmp_path / "set" / name).mkdir(parents=True)
        Image.new("RGB", (320, 240)).save(tmp_path / "set" / name / "1.jpg")
    write(tmp_path / "set/list.csv", {"file": ["1.jpg"], "label": ["bus"]})
    job = job_for(tmp_path / "set")
    assert (*summary(job), job.model.classes) == ("cnn", "classification", (3, 48, 64), 2)


def test_plain_text(tmp_path, job_for):
    (tmp_path / "a.txt").write_text("First Citizen:\nSpeak, speak.\n\nAll of you, in 1607, are resolved to die?\n" * 50)
    assert summary(job_for(tmp_path / "a.txt")) == ("transformer", "next-token", (32,))


@pytest.mark.parametrize(
    ("shape", "y", "model", "task"),
    [
        ((5,), np.arange(40) % 3, "mlp", "classification"),
        ((3, 32), noise(0, 40), "sensor", "regression"),
        ((1, 8, 8), np.eye(40, 3), "cnn", "multi-label"),
        ((2, 8), np.full((40, 3, 2), 0.5), "mlp", "regression"),
        ((32, 3), np.arange(40) % 2, "sensor", "classification"),
        ((8, 8, 3), np.arange(40) % 2, "cnn", "classification"),
        ((5,), None, "autoencoder", "autoencoder"),
    ],
)
def test_ready_samples(tmp_path, job_for, shape, y, model, task):
    x = np.random.default_rng(0).normal(100, 10, (40, *shape))
    np.savez(tmp_path / "a.npz", x=x, **({} if y is None else {"y": y}))
    job = job_for(tmp_path / "a.npz")
    schema = infer_schema(job)
    assert summary(job) == (model, task, shape)
    assert np.allclose(schema.mean, 100, atol=5) and len(read_data(tmp_path / "a.npz", schema)) == 40


def test_a_bad_row_is_named_and_the_job_stays_to_be_mended(tmp_path, job_for):
    with pytest.raises(UsageError, match=r"cannot run yet.*a\.csv, line 601"):
        job_for(write(tmp_path / "a.csv", {"a": [*noise(0)[1:], "3 kg"], "label": SORTED}))
    assert load_job(tmp_path / "project/job.toml").model.classes == 3


def test_the_command_asks_for_the_encoding_and_overwrites_nothing(tmp_path):
    (tmp_path / "a.csv").write_text("Temp (°C),label\n21.5,dry\n19,wet\n", encoding="cp1252")

    def init(*options):
        command = [sys.executable, "-m", "tierfed", "init", "project", "--data", "a.csv", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "--encoding" in init().stderr and not (tmp_path / "project").exists()
    assert "2 classes: dry, wet" in init("--encoding", "cp1252").stdout
    assert infer_schema(load_job(tmp_path / "project/job.toml")).columns == ("Temp (°C)",)
    assert "already exists" in init("--encoding", "cp1252").stderr
