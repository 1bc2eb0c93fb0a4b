import gc
import tracemalloc
from collections import Counter
from dataclasses import replace

import pytest

from support.projects import fleet
from support.virtual import Rig, run
from tierfed_emulator import BOARDS

PLAIN = "slicing.finish=0"


def training(rig, device):
    return [task for task in rig.messages("task", device) if task.kind == "train"]


def test_a_tier_twenty_times_slower_contributes_to_every_round(project, tmp_path):
    large = project.model.tiers[0]
    small = project.model.tier("small")
    fast = replace(BOARDS["pi4"], speed=500 * large.train_operations / 5)
    boards = {"fast": fast, "slow": replace(fast, speed=500 * small.train_operations / 100)}
    devices = fleet("board='fast',count=2", "board='slow',count=2")
    status = run(project, tmp_path, devices, "rounds=4", "round.deadline=20", "train.norm_samples=32", boards=boards)
    assert [Counter(entry.tiers) for entry in status.history] == [{"large": 2, "small": 2}] * 4
    assert all(device.error is None for device in status.devices.values())


@pytest.mark.parametrize(("per_tier", "expected"), [(0, {"large": 3}), (1, {"large": 3, "small": 1})])
def test_a_round_closes_on_a_share_of_its_work(project, tmp_path, per_tier, expected):
    devices = fleet("board='pi4',count=3", "board='esp32'")
    status = run(project, tmp_path, devices, "rounds=3", "round.close_at=0.7", f"round.per_tier={per_tier}", PLAIN)
    assert [Counter(entry.tiers) for entry in status.history] == [expected] * 3
    assert status.refused == 0


def test_learning_rates_by_tier_by_device_and_over_a_warm_up(project, tmp_path):
    devices = fleet("board='pi4',tier='large'", "board='pi4',tier='small',count=2")
    rates = ("train.lr=0.1", "train.lr_scale={small=0.5,pi4-2=3}", "train.warmup=1")
    rig = Rig(project, tmp_path, devices, "rounds=2", PLAIN, *rates)
    rig.finish()
    found = [[task.lr for task in training(rig, name)] for name in rig.devices]
    assert found == [[0.05, 0.1], [0.025, 0.05], [0.075, 0.15]]


def test_a_wrong_profile_is_corrected(project, tmp_path):
    devices = fleet("board='esp32',battery=0.9,battery_wh=0.05,cost=2,slowdown=3,tier='small'")
    estimate = run(project, tmp_path, devices, "rounds=3", "train.batch=8", PLAIN).devices["esp32-0"].estimate
    assert (estimate.speed, estimate.work_watts) == pytest.approx((10e6, 2 * 0.12), rel=0.05)
    assert estimate.joules_per_step == pytest.approx(8 * project.model.tiers[-1].train_operations * 24e-9, rel=0.1)


@pytest.mark.parametrize("cost", [1, 1.3])
@pytest.mark.parametrize("link", ["wifi", "satellite"])
def test_training_stops_above_the_reserve(project, tmp_path, cost, link):
    boards = {"b": replace(BOARDS["esp32"], idle_watts=0, battery_wh=0.004 if link == "wifi" else 0.05)}
    devices = fleet(*(f"board='b',battery={charge},cost={cost},link='{link}'" for charge in (0.5, 0.7, 1)))
    status = run(project, tmp_path, devices, "rounds=500", "round.quorum=1", "train.norm_samples=32", boards=boards)
    assert (status.phase, "reserve" in status.note) == ("failed", True)
    for device in status.devices.values():
        assert device.updates
        assert 0.2 <= device.battery_min_training < 0.3


def test_free_energy_is_spent_first_and_nobody_starves(project, tmp_path):
    devices = fleet("board='pi4',count=4,battery=1,solar=50", "board='pi4',count=4,battery=0.3")
    settings = ("rounds=40", "round.devices=2", "round.max_wait=12", "train.steps=1", "emulation.start=12:00", PLAIN)
    status = run(project, tmp_path, devices, *settings, "round.evaluate_every=40")
    sunny, low = (list(status.devices.values())[at : at + 4] for at in (0, 4))
    assert sum(device.battery_joules for device in sunny) == 0
    assert all(2 <= device.updates <= 4 for device in low)


def test_vehicles_train_only_when_parked_and_charging(project, tmp_path):
    devices = fleet("board='pi4',count=2,battery=0.9,charging=['10:00-11:00']")
    status = run(project, tmp_path, devices, "rounds=2", "energy.only_charging=true")
    assert 3600 <= status.history[0].seconds < 3700
    assert status.battery_joules < status.joules / 50  # Reports.


def test_a_sleeping_device_says_when_it_will_wake(project, tmp_path):
    devices = fleet("board='esp32',battery=0.9,awake=['08:00-09:00:30','15:00-16:00']")
    rig = Rig(project, tmp_path, devices, "rounds=30", PLAIN, patience=10**5)
    rig.run_until(lambda: rig.now > 3600)
    assert "asleep until 15:00" in rig.status.note
    sent = len(rig.sent)
    rig.run_until(lambda: rig.now > 5.9 * 3600)
    assert len(rig.sent) == sent
    assert rig.finish().rounds == 30
    assert rig.devices["esp32-0"].hardware.battery() > 0.89  # Awake, it would have lost 16%.


def test_reports_slow_down_while_nothing_changes(project, tmp_path):
    def reports(slowdown):
        quiet = ("energy.quiet_hours=['09:00-11:00']", f"round.report_slowdown={slowdown}", "rounds=1")
        rig = Rig(project, tmp_path / str(slowdown), fleet("board='pi4'"), *quiet, patience=10**5)
        rig.run_until(lambda: rig.now > 7000)
        assert rig.status.devices["pi4-0"].online
        return len(rig.messages("report"))

    assert (reports(1), reports(10)) == pytest.approx((235, 25), abs=3)


def test_a_daily_data_cap_is_kept(project, tmp_path):
    rig = Rig(
        project,
        tmp_path,
        fleet("board='pi4'"),
        "rounds=60",
        "energy.data_cap=0.08",
        "energy.step_down=false",
        PLAIN,
        patience=10**6,
    )
    days = Counter()
    rig.copies = lambda packet, up: days.update({(rig.now + 9 * 3600) // 86400: len(packet.payload)}) or [packet]
    assert rig.finish().rounds == 60
    assert len(days) > 1
    assert max(days.values()) <= 80_000


@pytest.mark.parametrize("every", [1, 16])
def test_the_forecast_is_close_for_a_steady_fleet(project, tmp_path, every):
    status = run(project, tmp_path, "rounds=16", f"round.evaluate_every={every}")
    then = status.history[7]
    assert then.forecast.rounds == 8
    assert then.forecast.seconds == pytest.approx(status.seconds - then.seconds, rel=0.3)
    assert then.forecast.joules == pytest.approx(status.joules - then.joules, rel=0.2)


def test_a_job_ends_at_its_target(project, tmp_path):
    status = run(project, tmp_path, "target=0.7")
    scores = [device.accuracy["large"] for device in status.history]
    assert max(scores[: status.reached - 1], default=0) < 0.7 <= scores[status.reached - 1]
    assert status.rounds == status.reached < 20
    assert status.accuracy["large"] >= 0.7
    assert sum(device.updates for device in status.devices.values()) == sum(
        len(entry.devices) for entry in status.history
    )


@pytest.mark.parametrize(
    ("entry", "setting", "reason"),
    [
        ("board='tiny'", "seed=0", "too little memory"),
        ("board='pi4',battery=0.1", "seed=0", "the reserve is 20%"),
        ("board='pi4',battery=0.9,solar=0.1", "energy.only_charging=true", "offline|not charging|battery at"),
        ("board='pi4'", "energy.quiet_hours=['00:00-12:00','12:00-00:00']", "quiet hours"),
        ("board='pi4'", "energy.data_cap=0.001", "data cap"),
        ("board='pi4',ambient=80", "seed=0", "too hot"),
        ("board='pi4',crashes=1", "seed=0", "0 of 1"),
        ("board='pi4',rate=20", "seed=0", "eligible|0 of 1"),
        ("board='pi4'", "fault=[{device='*',kind='outage',at=0}]", "0 devices are eligible"),
    ],
)
def test_an_impossible_fleet_ends_with_the_reason(project, tmp_path, entry, setting, reason):
    boards = BOARDS | {"tiny": replace(BOARDS["esp32"], memory=100)}
    status = run(project, tmp_path, fleet(entry), setting, boards=boards)
    assert (status.phase, status.rounds) == ("failed", 0)
    assert any(words in status.note for words in reason.split("|")), status.note


def test_memory_levels_off_over_two_hundred_rounds(project, tmp_path):
    sizes = {}

    def progress(status):
        if status.rounds == 140 and not tracemalloc.is_tracing():
            tracemalloc.start()
        if status.rounds in (170, 200) and status.rounds not in sizes:
            gc.collect()
            sizes[status.rounds] = tracemalloc.get_traced_memory()[0]

    devices = fleet("board='pi4',count=100,slowdown=1000")
    settings = ("rounds=200", "round.devices=10", "round.evaluate_every=50", "train.steps=1", PLAIN)
    settings += ("compress.error_feedback=false",)  # Residuals leave memory by the real clock.
    try:
        status = run(project, tmp_path, devices, *settings, progress=progress)
    finally:
        tracemalloc.stop()
    a_rounds_weights = 4 * sum(status.tiers[tier].parameters for tier in status.history[-1].tiers)
    assert (sizes[200] - sizes[170]) / 30 < a_rounds_weights / 8
