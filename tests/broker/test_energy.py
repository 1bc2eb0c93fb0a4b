import pytest

from tierfed.protocol.messages import Report
from tierfed_broker.status.estimates import Estimate

HOUR = 3600
PROFILE = {
    "rated_speed": 1e7,
    "rated_link": 1e4,
    "battery_wh": 10,
    "idle_watts": 0.2,
    "work_watts": 2,
    "radio_watts": 1,
}


def test_a_task_is_priced_with_its_radio(project, judge):
    found = judge(battery=1.0, **PROFILE)
    large = project.model.tiers[0]
    work = 2 * 320 * (large.train_operations + large.infer_operations) / 1e7
    assert found.joules == pytest.approx(work + found.load.bytes / 1e4)
    assert large.parameters < found.load.bytes < 1.5 * large.parameters + 2000


def test_a_budget_narrows_the_task_and_spares_only_batteries(judge):
    budget = f"energy.budget={judge(battery=1.0, **PROFILE).joules / 2}"
    found = judge("d", budget, battery=1.0, **PROFILE)
    assert found.plan.tier.name == "medium"
    assert found.joules <= float(budget.split("=")[1])
    assert judge("d", budget, mains=True, **PROFILE).plan.tier.name == "large"
    assert judge("d", budget, battery=1.0, harvest=5, **PROFILE).plan.tier.name == "large"
    assert judge("d", "energy.budget=0.001", battery=1.0, **PROFILE) == ("no task fits energy.budget = 0.001 J", True)


def test_sunshine_is_free_only_once_the_battery_is_full(judge):
    shares = [judge(battery=charge, harvest=sun, **PROFILE).power.free for charge, sun in ((1, 5), (1, 1.2), (0.8, 5))]
    assert shares == pytest.approx([1, 0.5, 0])


def test_a_solar_device_holds_back_for_the_night(judge):
    dusk = {"battery": 0.45, "harvest": 0.0, "hour": 17, **PROFILE}
    assert judge(**dusk).reason == "battery at 45%, and it keeps 48% for the night"  # 14 hours at 0.2 W of 10 Wh.
    assert judge(**dusk | {"hour": 5}).plan
    assert judge(**dusk | {"hour": 12, "harvest": 3.0}).plan
    assert judge("d", "energy.hold_for_night=false", **dusk).plan


def test_a_hot_or_low_device_steps_down_before_it_drops_out(judge):
    assert [judge(temperature=degrees).plan.tier.name for degrees in (79, 80)] == ["large", "medium"]
    assert judge(temperature=90).reason == "too hot, at 90 C"
    assert [judge(battery=charge).plan.tier.name for charge in (0.26, 0.24)] == ["large", "medium"]
    assert judge("d", "energy.step_down=false", battery=0.24).plan.tier.name == "large"


def test_the_operators_rules(judge):
    quiet = "energy.quiet_hours=['22:00-06:00']"
    charging = "energy.only_charging=true"
    assert [judge("d", quiet, hour=hour).reason for hour in (22, 3)] == ["quiet hours"] * 2
    assert judge("d", quiet, hour=6).plan
    assert "not charging" in judge("d", charging, battery=0.9).reason
    assert judge("d", charging, battery=0.5, charging=True).plan
    assert "data cap of 0.01 MB" in judge("d", "energy.data_cap=0.01").reason


def test_measurements_replace_a_profile_for_good():
    estimate = Estimate()
    estimate.learn(Report(**PROFILE), 0)
    assert estimate.joules_per_operation == pytest.approx(2e-7)
    estimate.learn(Report(speed=5e6, drain=4.2 / 36_000), 1)
    estimate.learn(Report(**PROFILE), 2)
    assert (estimate.speed, estimate.link, estimate.work_watts) == pytest.approx((5e6, 1e4, 4))


def test_dawn_and_dusk_are_learnt_from_the_panel():
    estimate = Estimate(idle_watts=0.2)
    for hour in range(12, 36):
        estimate.learn(Report(harvest=float(9 <= hour % 24 <= 15)), hour * HOUR)
    assert (estimate.dawn, estimate.dusk) == (9 * HOUR, 15 * HOUR)
    assert estimate.night_joules(0, 20 * HOUR) == pytest.approx(0.2 * 13 * HOUR)
