import pytest

from support.projects import fleet
from support.virtual import run
from tierfed import UsageError

THREE = (fleet("board='esp32',count=3,battery=0.9"), "round.quorum=1", "slicing.finish=0")


def rounds_of(status, device):
    return [entry.round for entry in status.history if device in entry.devices]


@pytest.mark.parametrize("kind", ["outage", "crash"])
def test_a_device_misses_rounds_and_comes_back(project, tmp_path, kind):
    fault = f"fault=[{{device='esp32-1',kind='{kind}',round=3,seconds=60}}]"
    status = run(project, tmp_path, *THREE, "rounds=24", fault)
    rounds = rounds_of(status, "esp32-1")
    assert (rounds[:2], 3 in rounds, rounds[-1]) == ([1, 2], False, 24)
    assert status.devices["esp32-0"].updates == 24


def test_a_battery_drained_in_the_middle_of_a_task_stops_it(project, tmp_path):
    clean = run(project, tmp_path / "clean", *THREE, "rounds=4")
    middle = (clean.history[1].seconds + clean.history[2].seconds) / 2
    fault = f"fault=[{{device='esp32-[01]',kind='battery',value=0.1,at={middle}}}]"
    status = run(project, tmp_path / "drained", *THREE, "rounds=4", fault)
    assert [device.updates for device in status.devices.values()] == [2, 2, 4]
    assert status.devices["esp32-0"].reason == "battery at 10%, and the reserve is 20%"


def test_a_flat_device_starts_again_in_the_sun(project, tmp_path):
    devices = fleet("board='esp32',battery=0.1,battery_wh=0.5,solar=1")
    status = run(project, tmp_path, devices, "rounds=2", "emulation.start=20:00")
    assert (status.phase, status.devices["esp32-0"].battery_min) == ("done", 0)
    assert 10 < status.history[0].seconds / 3600 < 14


def test_a_carriers_cap_cuts_the_link_until_midnight(project, tmp_path):
    status = run(project, tmp_path, fleet("board='pi4',data_cap=0.02"), "rounds=16", "slicing.finish=0")
    hours = [entry.seconds / 3600 for entry in status.history]
    assert (status.phase, hours[0] < 1, hours[-1] > 15) == ("done", True, True)
    assert not any(1 < hour < 15 for hour in hours)


def test_a_rough_fleet_finishes_and_repeats_exactly(project, tmp_path):
    rough = fleet("board='esp32',count=6,link='lte-m',loss=0.1,crashes=0.1,churn=[200,30],outages=[100,20]")
    first, again, other = (
        run(project, tmp_path / str(index), rough, "rounds=12", "round.quorum=2", f"seed={seed}")
        for index, seed in enumerate((0, 0, 1))
    )
    assert (first.phase, first.to_json()) == ("done", again.to_json())
    assert first.seconds != other.seconds
    assert any(len(entry.devices) < 4 for entry in first.history)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("device='esp-0',kind='crash',at=1", "did you mean 'esp32-0'"),
        ("device='pi4-0',kind='battery',value=0.1,at=1", "which has none"),
        ("device='pi4-0',kind='crash'", "at"),
        ("device='esp32-0',kind='battery',value=10,at=1", "0 to 1"),
    ],
)
def test_a_mistaken_fault_is_named(project, tmp_path, fault, message):
    with pytest.raises(UsageError, match=message):
        run(project, tmp_path, f"fault=[{{{fault}}}]")
