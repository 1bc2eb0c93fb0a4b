"""HeteRo-Select's and FedCG's rules, on numbers small enough to check by hand."""

from collections import Counter
from dataclasses import replace
from math import log
from types import SimpleNamespace

import numpy as np
import pytest

from tierfed_broker.aggregation.update_sketches import SKETCH, UpdateSketches, sketch
from tierfed_broker.selection.cohort import training_cohort
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.selection.densities import allot
from tierfed_broker.selection.policies import fedcg, hetero_select
from tierfed_broker.selection.policies.built_in import SELECTIONS
from tierfed_broker.selection.schedules import retained, round_density

PUBLISHED = (
    "method=hetero-select",
    "rounds=100",
    "compress.density=0.2",
    "compress.bits=32",
    "round.selection=hetero-select",
)


@pytest.fixture
def draw(project):
    def make(candidates, *settings, places=2, rounds=0, traces=None):
        job = project.bundle(*settings).job
        return SelectionContext(
            candidates,
            places,
            job,
            [SimpleNamespace(round=rounds)],
            np.random.default_rng(0),
            UpdateSketches(job, project.model, traces or {}),
        )

    return make


def known(candidate, **figures):
    for name, value in figures.items():
        setattr(candidate.known, name, value)
    return candidate


def pointing(*start):
    return np.pad(np.float32(start), (0, SKETCH - len(start)))


def test_the_score_is_the_papers(judge, draw):
    fleet = [
        known(judge("a"), loss=1.0, chosen=5, last_chosen=9),
        known(judge("b"), loss=2.0, chosen=1, last_chosen=7),
        known(judge("c"), loss=5.0),
    ]
    traces = {"direction/large": pointing(2, 0), "sketch/a": pointing(3, 4), "sketch/b": pointing(-1, 1)}
    stale = (log(4) - log(2)) / (log(11) - log(2))
    a = 0 + 0.3 * 0.4 - 0.2 + 0
    b = 0.25 + 0.3 + 0.2 * 0.5 + 0.2 * stale
    c = 1 + 0.3 * 0.5 + 0.2 + 0.2
    found = hetero_select.scored(draw(fleet, *PUBLISHED, rounds=9, traces=traces))
    assert [candidate.score for candidate in found] == pytest.approx([0, (b - a) / (c - a), 1])


def test_a_loss_counts_within_its_tier_up_to_a_cap_and_an_unknown_one_as_the_highest(judge, draw):
    losses = {"large": [1.0, 2.0, 2.0, 3.5, 500.0], "small": [10.0, 20.0, None]}
    fleet = [known(judge(tier=tier), loss=loss) for tier in losses for loss in losses[tier]]
    found = hetero_select.scored(draw(fleet, "score.diversity=0", "score.fairness=0", "score.staleness=0"))
    assert [candidate.score for candidate in found] == pytest.approx([0, 0.2, 0.2, 0.5, 1, 0, 1, 1])


@pytest.mark.parametrize(("rounds", "temperature"), [(0, 0.995), (99, 0.5)])
def test_selection_is_a_softmax_that_cools(judge, draw, rounds, temperature):
    made = draw([replace(judge(str(score)), score=score) for score in (0, 0.5, 1)], *PUBLISHED, rounds=rounds)
    firsts = Counter(SELECTIONS["hetero-select"](made)[0].score for _ in range(4000))
    odds = np.exp(np.array([0, 0.5, 1]) / temperature)
    assert [firsts[score] / 4000 for score in (0, 0.5, 1)] == pytest.approx(odds / odds.sum(), abs=0.02)


def test_our_preset_favours_the_quick_keeps_every_tier_and_evens_out_the_times(project, judge, draw):
    ours = "method=tiered-select", "round.selection=hetero-select"
    fleet = [judge(f"l{n}", *ours, tier="large", speed=2e7 * n, mains=True) for n in range(1, 13)]
    made = draw([*fleet, judge("s", *ours, tier="small", speed=1e7, battery=0.3)], *ours, places=4)
    cohorts = [training_cohort(made) for _ in range(50)]
    chosen = Counter(member.device for cohort in cohorts for member in cohort)
    assert chosen["s"] == 50 > chosen["l12"] > 5 * chosen["l3"]
    for cohort in cohorts:
        full = sorted(member.seconds for member in cohort if member.plan.work == 1)
        assert all(member.seconds <= full[-1] or member.plan.work <= 0.25 for member in cohort)
    assert any(member.plan.work < 1 for cohort in cohorts for member in cohort)


def test_the_budget_and_the_residual_follow_the_authors_log(project):
    job = project.bundle(*PUBLISHED).job
    densities = [round_density(job, done) for done in (0, 1, 9, 99)]
    assert densities == pytest.approx([1, 0.28, 0.27738, 0.12], abs=1e-5)
    assert [retained(job, density) for density in densities[:3]] == pytest.approx([0.85, 0.9364, 0.93671], abs=1e-5)


def test_density_follows_the_score_up_to_the_links_cap_and_down_to_the_floor(project, judge, draw):
    size = 4 * project.model.parameters
    links = {0.0: size, 0.5: size, 1.0: size / 100, 0.9: 1.99 * size}
    fleet = [replace(judge("d", *PUBLISHED, tier="large", link=link), score=score) for score, link in links.items()]
    fleet = [
        replace(member, plan=replace(member.plan, coding=member.plan.coding._replace(density=0.24))) for member in fleet
    ]
    found = [member.plan.coding.density for member in allot(fleet, draw(fleet, *PUBLISHED))]
    assert found == pytest.approx([0.005, 0.2, 0.005, 0.36])
    fleet[2] = replace(fleet[2], believed=fleet[1].believed, room=0.1 * size)
    assert 0.08 < allot(fleet, draw(fleet, *PUBLISHED))[2].plan.coding.density < 0.1


def test_sketches_keep_angles():
    rng = np.random.default_rng(0)
    coordinates = np.sort(rng.choice(10**6, 20_000, replace=False))
    first = rng.normal(1, 1, 20_000)
    for second in (first + rng.normal(size=20_000), rng.normal(size=20_000), 1 - first):
        pairs = (first, second), (sketch(coordinates, first), sketch(coordinates, second))
        exact, estimate = (first @ other / np.linalg.norm(first) / np.linalg.norm(other) for first, other in pairs)
        assert estimate == pytest.approx(exact, abs=0.15)


def test_layers_are_drawn_by_how_much_of_them_was_sent(project):
    layers = [place for place, layer in enumerate(project.model.layers) if layer.tensors]
    sent = np.zeros(len(project.model.layers), np.float32)
    sent[layers[:2]] = 0.3, 0.1
    traces = UpdateSketches(project.bundle("compress.curvature=1").job, project.model, {"sent/d": sent})
    rng = np.random.default_rng(0)
    drawn = Counter(traces.layers_to_curve("d", rng)[0] for _ in range(2000))
    assert [drawn[place] / 2000 for place in layers] == pytest.approx([0.64, 0.24, 0.04, 0.04, 0.04], abs=0.03)


def test_fedcg_covers_each_cluster_and_leaves_out_who_cannot_send(project, judge, draw):
    settings = "method=fedcg", "compress.density=1", "compress.bits=32", "compress.seconds=10"
    size = 4 * project.model.parameters
    places = {"a1": 0, "a2": 1, "a3": 2, "a4": 4, "b1": 50, "b2": 51, "b3": 53}
    traces = {f"sketch/{name}": pointing(place) for name, place in places.items()}

    def cohort(slow):
        fleet = [judge(name, *settings, link=size / 6 if name in slow else size) for name in places]
        made = draw(fleet, *settings, traces=traces)
        return {member.device: member.plan.coding.density for member in allot(fedcg.fedcg(made)[:2], made)}

    assert cohort([]) == {"a4": 1, "b2": 1}
    assert cohort(["b2"]) == {"a4": 1, "b1": 1}
    assert all(0.4 < density < 2 / 3 for density in cohort(places).values())
