import gc
import shlex
import sys

import numpy as np
import pytest

from tierfed import UsageError
from tierfed.card import RUNTIME_BYTES
from tierfed_agent import LinuxHardware, Readings
from tierfed_agent.hardware import linux
from tierfed_agent.storage.memory import note_held


def machine(root, files):
    for name, text in files.items():
        path = root / (name if name.startswith(("proc", "sys")) else f"sys/class/power_supply/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return LinuxHardware(root=root)


def test_no_reading_means_unknown(tmp_path):
    assert machine(tmp_path, {}).read() == Readings()


def test_a_laptop(tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "bytes_held_for_tasks", lambda: 0)
    battery = {"BAT0/type": "Battery", "BAT0/capacity": 61, "BAT0/status": "Charging"}
    mouse = {"hid/type": "Battery", "hid/scope": "Device", "hid/capacity": 5}
    zones = {"sys/class/thermal/thermal_zone0/temp": 48500, "sys/class/thermal/thermal_zone1/temp": -213000}
    proc = {"proc/meminfo": "MemTotal: 9 kB\nMemAvailable:    2 kB", "proc/loadavg": "0.00 0.5 0.5 1/2 3"}
    found = machine(tmp_path, battery | mouse | zones | proc | {"AC/type": "Mains", "AC/online": 1}).read()
    assert found == Readings(battery=0.61, charging=True, mains=True, memory=2048, load=0, temperature=48.5)


@pytest.mark.parametrize(
    ("files", "mains"),
    [({}, True), ({"C/type": "Battery", "C/status": "Discharging"}, None), ({"AC/online": 0}, False)],
)
def test_a_full_battery_is_plugged_in_unless_something_says_otherwise(tmp_path, files, mains):
    assert machine(tmp_path, {"B/type": "Battery", "B/status": "Full"} | files).read().mains is mains


@pytest.mark.parametrize(
    ("files", "charge"),
    [
        ({"B/energy_now": 10, "B/energy_full": 40}, 0.25),
        ({"B/capacity": 255}, None),
        ({"B/capacity": 50, "B/present": 0}, None),
        ({}, None),
    ],
)
def test_odd_drivers(tmp_path, files, charge):
    assert machine(tmp_path, {"B/type": "Battery"} | files).battery() == charge


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("85\n", (0.85, None)),
        ("\ufeff 85.0 %\r\n", (0.85, None)),
        ("battery: 12,5", (0.125, None)),
        ("40 Charging", (0.4, True)),
        ("40% discharging", (0.4, False)),
        ("", (None, None)),
        ("140", (None, None)),
        ("-5", (None, None)),
        ("full", (None, None)),
    ],
)
def test_a_battery_file_is_read_for_every_report(tmp_path, text, expected):
    hardware = LinuxHardware(battery_file=tmp_path / "battery")
    assert hardware.read().battery is None
    (tmp_path / "battery").write_text(text, encoding="utf-8")
    assert (hardware.read().battery, hardware.read().charging) == expected


def test_a_battery_command():
    python = shlex.quote(sys.executable)
    assert LinuxHardware(battery_command=f"{python} -c 'print(42)'").read().battery == 0.42
    assert LinuxHardware(battery_command=f"{python} -c 'exit(1)'").read().battery is None
    with pytest.raises(UsageError, match="cannot run"):
        LinuxHardware(battery_command="no-such-program")


def test_a_limit_on_the_process_leaves_out_what_it_holds_and_its_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "bytes_resident", lambda: 70_000_000)
    monkeypatch.setattr(linux, "SAMPLE_BYTES", {})
    hardware = LinuxHardware(root=tmp_path, process_memory=200_000_000)
    assert hardware.read().memory == 130_000_000 - RUNTIME_BYTES
    monkeypatch.setattr(linux, "bytes_resident", lambda: 190_000_000)  # What a task takes is the next one's again.
    linux.SAMPLE_BYTES[tmp_path] = 30_000_000
    assert hardware.read().memory == 100_000_000 - RUNTIME_BYTES
    assert LinuxHardware(root=tmp_path, process_memory=1).read().memory == 0


def test_weights_that_stay_for_the_next_task_count_as_free(tmp_path):
    gc.collect()
    hardware = machine(tmp_path, {"proc/meminfo": "MemAvailable: 2 kB"})
    before = hardware.read().memory
    weights = np.zeros(1000, np.float32)
    note_held(weights)
    assert hardware.read().memory == before + 4000
    del weights
    assert hardware.read().memory == before
