"""Each example's job, briefly. Activity, bearings and digits are run with the system and firmware tests."""

import wave
from collections import Counter

import numpy as np
import pytest

from tierfed import load_job
from tierfed.util import time_of_day
from tierfed_agent import Predictor

HOSPITALS = {"cleveland": "cleveland", "budapest": "hungarian", "switzerland": "switzerland", "long_beach": "va"}


@pytest.mark.data
@pytest.mark.parametrize("job", ["personal.toml", "secure.toml"])
def test_hospitals(example, real_data, tmp_path, job):
    for ours, theirs in HOSPITALS.items():
        rows = (real_data / f"heart/{ours}.csv").read_text().split("\n", 1)[1]
        (tmp_path / f"processed.{theirs}.data").write_text(rows.replace(",1\n", ",3\n"))  # Disease is graded 1 to 4.
    hospitals = example("hospitals").prepare(tmp_path)
    for name in HOSPITALS:
        assert (hospitals.folder / f"data/{name}.csv").read_text() == (real_data / f"heart/{name}.csv").read_text()
    status = hospitals.run("rounds=10", job=job)
    assert status.accuracy["whole"] > 0.75
    assert (status.personal, status.traffic.keys > 0) == (job == "personal.toml", job == "secure.toml")


@pytest.mark.data
def test_acoustic_sensors_learn_over_a_thin_link(example, real_data, tmp_path):
    takes = Counter()
    for part in ("test", "train"):
        with np.load(real_data / f"spoken_digits/{part}.npz") as data:
            for sound, digit, speaker in zip(data["x"], data["y"], data["device"], strict=True):
                take = takes[digit, speaker]
                takes[digit, speaker] = takes[digit, speaker] + 1
                if take < 30:
                    with wave.open(str(tmp_path / f"{digit}_speaker{speaker}_{take}.wav"), "wb") as file:
                        file.setparams((1, 2, 8000, 0, "NONE", ""))
                        file.writeframes(np.trim_zeros(sound[0], "b").tobytes())
    acoustic = example("acoustic").prepare(tmp_path)
    status = acoustic.run("rounds=8")
    assert status.accuracy["whole"] > 0.75
    assert status.seconds > 7 * 3600 and status.history[-1].bytes_up < 120_000
    assert status.bytes_up - status.history[-1].bytes_up < 15_000 * len(status.devices)  # What finishing takes, once.
    assert status.battery_joules < status.joules  # Spare sunshine paid for some of it.
    assert min(device.battery_min for device in status.devices.values()) > 0.5


@pytest.mark.data
def test_the_keyboard_guesses_from_the_past_alone(example, real_data):
    keyboard = example("keyboard").prepare(real_data / "text/shakespeare.txt")
    assert (keyboard.folder / "data/train/juliet.txt").read_text().startswith("How now! who calls?")
    (test := keyboard.folder / "data/test.txt").write_text(test.read_text()[:8000])
    narrow = "tiers={large=0.25}", "fleet.1.tier=large"
    assert keyboard.run("rounds=4", "round.devices=3", *narrow).accuracy["large"] > 0.25  # Spaces alone score 0.18.
    first, other = (Predictor(keyboard.out).predict("Now is the winter of our discon" + last).output for last in "tq")
    assert np.allclose(first[:-1], other[:-1]) and not np.allclose(first[-1], other[-1])


def test_vans_train_only_while_they_charge(example):
    vehicles = example("vehicles").prepare()
    status = vehicles.run("rounds=60")
    job = load_job(vehicles.folder / "job.toml")
    windows = [entry.charging for entry in job.fleet for _ in range(entry.count)]
    start = time_of_day.seconds_of(job.emulation.start)
    for merge in status.history:
        assert all(time_of_day.within(windows[int(van[4:])], start + merge.seconds) for van in merge.devices)
    assert all(van.updates for van in status.devices.values())
    assert status.rmse["whole"] < 50  # The mean alone gives over 130.


def test_the_policy_rests_devices_and_spares_low_batteries(example):
    status = example("policy").prepare().run("rounds=16")
    cohorts = [set(entry.devices) for entry in status.history]
    assert set.union(*cohorts[:4]) == set.union(*cohorts) == {f"pi-zero2-{n}" for n in range(16)}
    assert all(len(set.union(*cohorts[at : at + 3])) == 12 for at in range(14))
    assert status.accuracy["whole"] > 0.8


def test_the_users_own_suite_passes(example, tmp_path, capsys):
    folder = example("testing").prepare().folder
    options = "-q", "-p", "no:timeout", "--import-mode=importlib", f"--basetemp={tmp_path / 'inner'}"
    assert pytest.main([str(folder), *options]) == 0
    assert "5 passed" in capsys.readouterr().out


def test_pumps_find_faults_without_labels(example):
    assert example("anomalies").prepare().run("rounds=10", "tiers={small=0.5}").accuracy["small"] > 0.8


def test_the_text_examples_small_job(example, tmp_path):
    (tmp_path / "plain.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 200)
    narrow = "tiers={large=0.25}", "fleet.1.tier=large", "model.args.layers=1", "train.steps=20"
    text = example("text").prepare(tmp_path / "plain.txt")
    assert text.run("rounds=2", *narrow, job="small.toml").accuracy["large"] > 0.5
