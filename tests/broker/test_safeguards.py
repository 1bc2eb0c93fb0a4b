"""Clipping, robust rules, quarantine, and the limits on what a device may send."""

import numpy as np
import pytest
from scipy import stats

from support.hand import Hand
from support.projects import TRAINED_ONLY, fleet
from support.virtual import run
from tierfed.compression import codec
from tierfed.errors import UsageError
from tierfed.job.tables.server import ServerTable
from tierfed.protocol.events import Packet
from tierfed.protocol.messages import Ping, Report
from tierfed.submodels import slices
from tierfed.submodels.extraction import Submodel
from tierfed_broker.aggregation import Update
from tierfed_broker.aggregation.trimmed_mean import TrimmedMean
from tierfed_broker.mqtt.rate_limit import RateLimiter


def moved(hand):
    return pytest.approx(float((hand.state.weights - hand.first).mean()), rel=1e-3)


def test_a_long_update_is_clipped_even_if_it_is_the_first_ever(project):
    hand = Hand(project, devices="abcd")
    hand.round(a=1000, b=0.01, c=0.01, d=0.01)
    assert moved(hand) == (0.04 + 3 * 0.01) / 4
    assert (hand.status.clipped, hand.status.devices["a"].clipped, hand.status.devices["b"].clipped) == (1, 1, 0)


def test_clipping_can_be_switched_off(project):
    hand = Hand(project, "limits.clip=0", devices="abcd")
    hand.round(a=1, b=0.01, c=0.01, d=0.01)
    assert moved(hand) == 1.03 / 4


def test_a_device_with_news_is_heard_after_the_others_have_converged(project):
    hand = Hand(project, devices="abcd")
    for change in (0.1, 1e-5, 1e-5):
        hand.round(**dict.fromkeys("abcd", change))
    hand.round(a=0.09, b=1e-5, c=1e-5, d=1e-5)
    assert hand.status.clipped == 0


def test_three_bad_updates_in_a_row_bring_quarantine_until_its_time_is_up(project):
    hand = Hand(project, "limits.quarantine=100", "round.report_every=1000", devices="abcd")
    honest = dict.fromkeys("bcd", 0.01)
    bad = hand.status.devices["a"]
    for change in (5, 5, 0.01, 5, 2e6):
        hand.round(a=change, **honest)
    assert (bad.strikes, bad.quarantine) == (2, None)
    hand.round(a=-5, **honest)
    assert "3 bad updates in a row" in bad.quarantine and "500 times" in bad.quarantine
    assert set(hand.coordinator.describe_round(hand.now).tasks) == set("bcd")
    assert bad.reason.startswith("in quarantine")
    hand.now += 101
    hand.round(**honest)
    assert bad.quarantine is None and "a" in hand.coordinator.describe_round(hand.now).tasks


def test_devices_past_the_limits_are_refused_with_the_key(project):
    hand = Hand(project, "limits.devices=2", "limits.samples=500", "round.devices=1")
    hand.say("big", Report(run="run", samples=501))
    hand.say("third", Report(run="run", samples=5))
    hand.round(a=0.1)
    assert (set(hand.status.devices), hand.status.refused) == ({"a", "big"}, 1)
    assert "limits.samples is 500" in hand.status.devices["big"].reason


def test_a_ping_is_echoed_and_makes_no_device(project):
    hand = Hand(project)
    hand.say("stranger", Ping(b"\0echo"))
    assert (hand.last("stranger", "pong").data, hand.last("stranger", "hello").run) == (b"\0echo", "run")
    assert set(hand.status.devices) == {"a"}


def test_the_gate_drops_floods_strangers_and_giants_but_not_their_neighbours():
    gate = RateLimiter(lambda name: name != "stranger", lambda: 5)
    assert sum(gate.passes(Packet("a", "report", b"{}"), 0) for _ in range(1000)) in (49, 50)
    assert gate.passes(Packet("b", "chunk", bytes(65548)), 0) and gate.passes(Packet("a", "report", b"{}"), 1)
    assert not any(gate.passes(Packet(name, "report", b""), 0) for name in ("stranger", "", "_gateway"))
    assert not gate.passes(Packet("b", "chunk", bytes(65549)), 0)
    assert gate.dropped in (954, 955)


def test_the_gate_bounds_what_waits_for_the_coordinator():
    gate = RateLimiter(lambda _: True, lambda: 1e9)
    packet = Packet("a", "chunk", bytes(60_000))
    assert sum(gate.passes(packet, 0) for _ in range(2000)) < 810
    gate.handled(packet)
    assert gate.passes(packet, 0)


@pytest.mark.parametrize("rule", ["median", "trimmed-mean"])
def test_robust_rules_match_scipy_over_each_coordinates_holders(project, rule):
    model = project.model
    rng = np.random.default_rng(0)
    weights = np.zeros(model.tiers[0].parameters, np.float32)
    merger = TrimmedMean(model, weights, weights, ServerTable(rule=rule), {})
    rows = []
    for name in 4 * ["large"] + 4 * ["medium"] + 4 * ["small"]:
        values = rng.normal(size=model.tier(name).parameters).astype(np.float32)
        merger.add(
            Update(
                str(len(rows)),
                Submodel(name),
                codec.decode(codec.encode(values), len(values)),
                rng.uniform(1, 99),
                None,
            )
        )
        rows.append(np.full(len(weights), np.nan))
        rows[-1][slices.prefix(model, model.tier(name))] = values
    rows = np.array(rows)
    merged = merger.merge()
    for holders in (8, 12):
        held = np.isfinite(rows).sum(axis=0) == holders
        theirs = rows[:holders, held]
        expected = np.median(theirs, axis=0) if rule == "median" else stats.trim_mean(theirs, 0.25)
        assert held.any() and np.allclose(merged[held], expected, atol=1e-6)
    assert not merged[np.isfinite(rows).sum(axis=0) == 4].any()


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("compress.density=0.5", "needs dense updates"),
        ("compress.codec=qsgd", "needs dense updates"),
        ("round.devices=4", "needs 5 holders"),
        ("round.quorum=2", "needs 5 holders"),
        ("server.mode=buffered", "same weights"),
        ("sites.weights={north=1}", "one voice"),
    ],
)
def test_a_robust_rule_is_refused_without_its_needs(project, setting, cause):
    with pytest.raises(UsageError, match=cause):
        project.bundle("server.rule=median", "compress.density=1", "round.devices=5", setting)


def test_a_median_waits_for_five_devices(project):
    hand = Hand(project, "server.rule=median", "round.devices=5", "round.report_every=100", devices="abcd")
    hand.wait()
    assert "4 devices are eligible, and a round needs 5" in hand.status.note


def test_a_robust_rule_silences_and_then_quarantines_a_device_that_opposes_the_fleet(project):
    hand = Hand(project, "server.rule=trimmed-mean", devices="abcdef")
    rng = np.random.default_rng(0)
    changes = {name: 0.01 + rng.normal(0, 0.01, len(hand.first)).astype(np.float32) for name in "abcde"}
    for _ in range(3):
        hand.round(f=-changes["a"], **changes)
    assert np.allclose(hand.state.weights - hand.first, 3 * np.median([*changes.values()], axis=0), atol=1e-6)
    assert [name for name, device in hand.status.devices.items() if "opposes" in (device.quarantine or "")] == ["f"]


def test_a_median_learns_where_flipped_updates_undo_the_mean(project, tmp_path):
    devices = fleet("board='pi4',count=5", "board='pi4',count=2,tamper=-3")
    keys = (devices, "round.devices=7", "rounds=8", "compress.density=1", "slicing.finish=0", "limits.strikes=99")
    mean, median = (
        run(project, tmp_path / rule, *keys, *TRAINED_ONLY, f"server.rule={rule}") for rule in ("mean", "median")
    )
    assert mean.accuracy["large"] < 0.6 < 0.8 < median.accuracy["large"]
