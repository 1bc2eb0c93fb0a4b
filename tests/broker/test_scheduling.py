from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs

from support.projects import TRAINED_ONLY, fleet
from support.virtual import Rig
from tierfed.protocol.messages import Report
from tierfed.workload import full_plan, ram_bytes
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.selection.policies import oort
from tierfed_broker.selection.policies.built_in import SELECTIONS


def test_memory_decides_the_tier_and_then_the_batch(project, judge):
    for tier in project.model.tiers:
        assert judge(memory=tier.ram(32)).plan.tier == tier
    small = project.model.tier("small")
    plan = judge(memory=small.ram(8)).plan
    assert (plan.tier, plan.batch, plan.lr) == (small, 8, 0.2 / 4)
    assert judge(memory=100).reason == f"too little memory: 100 bytes are free, and small needs {small.ram(2):,}"


def test_speed_decides_the_tier_and_then_the_steps(project, judge):
    for tier in project.model.tiers:
        assert judge(speed=320 * (tier.train_operations + tier.infer_operations) / 80).plan.tier == tier
    plan = judge(speed=320 * project.model.tier("small").train_operations / 120).plan
    assert plan.tier.name == "small"
    assert 1 <= plan.steps < 7


def test_a_slow_link_narrows_the_tier_and_a_pin_holds(judge):
    assert judge(link=40).plan.tier.name == "medium"
    assert judge(link=40, tier="large").plan.tier.name == "large"


def test_a_task_may_not_take_the_battery_below_the_reserve(project, judge):
    ten_seconds = {"speed": 32 * project.model.tiers[0].train_operations, "drain": 0.01}
    assert judge(battery=0.25, **ten_seconds).plan.tier.name == "small"
    assert "would fall below the reserve" in judge("d", "energy.step_down=false", battery=0.25, **ten_seconds).reason
    assert judge(battery=0.25, charging=True, **ten_seconds).plan.tier.name == "large"
    assert judge(battery=0.5, **ten_seconds).plan.tier.name == "large"
    assert "reserve" in judge(battery=0.2, charging=True).reason


def test_a_client_gets_only_what_it_can_do(judge):
    assert judge(can="measure").reason == "its client cannot train"
    assert judge(tier="huge").reason == "there is no tier huge"


def test_elastic_steps_keep_a_tier_and_fill_the_pace(project, judge):
    large = project.model.tiers[0]
    elastic = ("round.pace=10", "train.min_work=0.25", "train.max_work=3")
    speed = {steps: 32 * (steps * large.train_operations + 10 * large.infer_operations) / 9.99 for steps in (4, 20, 99)}
    for steps, planned in {4: 4, 20: 20, 99: 30}.items():
        found = judge("d", *elastic, speed=speed[steps], mains=True)
        assert (found.plan.tier, found.plan.steps, found.plan.work) == (large, planned, planned / 10)
        assert found.seconds <= 10
    assert judge("d", *elastic, speed=speed[99], battery=1.0).plan.work == 1
    assert judge("d", "round.pace=10", speed=speed[4]).plan.tier.name == "medium"


def draws(project, rule, candidates, places, history=()):
    job = project.exported.job
    rngs = map(np.random.default_rng, range(500))
    return [SELECTIONS[rule](SelectionContext(candidates, places, job, history, rng, None))[:places] for rng in rngs]


def test_power_is_favoured_and_nobody_is_shut_out(project, judge):
    kinds = {"mains": {"mains": True}, "charging": {"battery": 0.3, "charging": True}, "full": {"battery": 1.0}}
    kinds |= {"unknown": {}, "low": {"battery": 0.3}}
    candidates = [judge(name, **readings) for name, readings in kinds.items()]
    chosen = Counter(member.device for cohort in draws(project, "battery", candidates, 2) for member in cohort)
    assert min(chosen["mains"], chosen["charging"]) > 2 * chosen["full"] > 2 * chosen["unknown"] > 2 * chosen["low"] > 0


@pytest.mark.parametrize("rule", ["battery", "stratified"])
def test_every_tier_keeps_a_place(project, judge, rule):
    candidates = [judge(f"s{index}", tier="small", mains=True) for index in range(20)]
    candidates += [judge("l", tier="large", battery=0.25), judge("m", tier="medium", battery=0.25)]
    for cohort in draws(project, rule, candidates, 4):
        assert Counter(member.plan.tier.name for member in cohort) == {"large": 1, "medium": 1, "small": 2}


def test_stratified_places_follow_the_tiers_sizes(project, judge):
    candidates = [
        judge(f"{tier}{n}", tier=tier) for tier, size in {"large": 10, "small": 30}.items() for n in range(size)
    ]
    for cohort in draws(project, "stratified", candidates, 8)[:20]:
        assert Counter(member.plan.tier.name for member in cohort) == {"large": 2, "small": 6}


def tried(judge, name, loss, trained, **readings):
    candidate = judge(name, **readings)
    candidate.known.loss = loss
    candidate.known.trained = trained
    return candidate


def test_oorts_scores_are_the_papers(judge):
    fleet = [tried(judge, "a", 1.0, 9), tried(judge, "b", 2.0, 1), tried(judge, "c", 3.0, 4, speed=1e7)]
    bonus = np.sqrt(0.1 * np.log(10) / np.array([9, 1, 4]))
    expected = (np.array([0, 0.5, 0.98]) + bonus) * [1, 1, 1 / 9]
    assert oort.scores(fleet, 10, fleet[2].seconds / 3) == pytest.approx(expected)


def test_oort_explores_first_and_later_keeps_to_high_losses(project, judge):
    fleet = [
        tried(judge, f"{kind}-{n}", loss, 50) for kind, loss in {"high": 3.0, "low": 0.1}.items() for n in range(12)
    ]
    fleet += [judge(f"new-{n}") for n in range(12)]
    for rounds, kinds in {0: {"new": 9, "high": 1}, 99: {"new": 2, "high": 8}}.items():
        for cohort in draws(project, "oort", fleet, 10, [SimpleNamespace(utility=1.0, round=rounds)] * rounds)[:20]:
            assert Counter(member.device.split("-")[0] for member in cohort) == kinds


def test_oorts_pacer_rises_only_when_utility_stalls():
    def pacer(*utilities):
        return oort.pacer([SimpleNamespace(utility=utility) for utility in utilities for _ in range(20)])

    assert (pacer(9), pacer(9, 5), pacer(9, 5, 4.8, 4.7)) == (10, 10, 20)


@pytest.mark.parametrize(
    ("setting", "duties"),
    [
        ("seed=0", ["large", "medium,small"]),
        ("slicing.units=rolling", ["large,medium,small", ""]),
        ("round.evaluate_every=2", ["", ""]),
    ],
)
def test_a_tier_with_nobody_in_the_cohort_is_measured_by_the_next_wider(project, tmp_path, setting, duties):
    two = fleet("board='pi4',tier='large'", "board='pi4',tier='medium'")
    rig = Rig(project, tmp_path, two, "train.steps=1", *TRAINED_ONLY, setting)
    rig.run_until(lambda: rig.status.rounds == 2)
    rig.gateway.close()
    assert [rig.messages("task", device)[1].measure for device in rig.devices] == duties


def test_a_large_tiers_memory_follows_its_steps_and_the_jobs_methods(project):
    steps = ((8, 100_000_000), (32, 160_000_000))
    tier = structs.replace(project.model.tiers[0], parameters=10_000_000, step_bytes=steps)
    in_step = [round((tier.ram(batch) - tier.vectors_ram) / 1e6) + 3 for batch in (2, 8, 20, 32, 64)]
    assert in_step == [100, 100, 130, 160, 320]

    def needed(*settings):
        return ram_bytes(full_plan(tier, [tier], project.bundle(*settings).job), Report(samples=100))

    assert needed() == tier.ram(32)
    # Real agents with a model of this size take 50 to 55 bytes a weight for secure aggregation.
    assert 55 < needed("privacy.secure_aggregation=true") / tier.parameters < 1.25 * 50
