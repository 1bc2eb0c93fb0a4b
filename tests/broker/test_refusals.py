"""Bad uploads, from a device that is driven by hand."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.hand import Hand
from tierfed.compression import codec
from tierfed.protocol import messages, upload
from tierfed.protocol.events import Packet
from tierfed_broker.coordinator.machine import Save


def ending_in(value):
    return lambda good: {"blob": upload.pack({"update": good[:-4] + struct.pack("<f", value)})}


BAD = {
    "not finite": ending_in(float("nan")),
    "are not finite": ending_in(float("inf")),
    "moves a weight": ending_in(3e38),
    "entries where": lambda good: {"blob": upload.pack({"update": codec.encode(np.ones(7, np.float32))})},
    "cut short": lambda good: {"blob": upload.pack({"update": good[:-1]})},
    "section": lambda good: {"blob": b"nonsense"},
    "no update": lambda good: {"blob": upload.pack({"other": good})},
    "2,000,000,000 bytes": lambda good: {"size": 2 * 10**9},
    "checksum": lambda good: {"upload": "0" * 16},
    "limits.samples": lambda good: {"samples": 1_000_001},
    "limits.steps": lambda good: {"steps": 100_001},
    "no samples": lambda good: {"samples": 0},
    "label mask": lambda good: {"blob": upload.pack({"update": good, "labels": b"abc"})},
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_update_is_refused_counted_and_survived(project, cause):
    hand = Hand(project)
    hand.upload("a", **BAD[cause](codec.encode(hand.change)))
    assert (hand.status.rounds, hand.status.refused, hand.status.devices["a"].refused) == (0, 1, 1)
    assert hand.state.weights.tobytes() == hand.first.tobytes()
    assert cause in hand.status.devices["a"].reason
    assert not hand.last("a", "verdict").used
    hand.wait()
    hand.upload("a")
    assert np.array_equal(hand.state.weights, hand.first + hand.change)


@pytest.mark.parametrize(
    ("kind", "sections", "cause"),
    [
        ("measure", {"norm/large": b"\1\0\0\0" + b"\xff" * 384}, "norm statistics"),
        ("evaluate", {"tally": b'{"count": 1, "correct": 2}'}, "more right answers"),
        ("evaluate", {"tally": b"[" * 3000}, "malformed tally"),
        ("evaluate", {"ranges": bytes(4)}, "ranges are not those"),
    ],
)
def test_bad_measurements_are_refused(project, kind, sections, cause):
    hand = Hand(project, "rounds=1")
    hand.upload("a")
    hand.wait()
    if kind == "evaluate":
        hand.upload("a", upload.pack({"norm/large": b"\1\0\0\0" + bytes(384)}))
        hand.wait()
    assert hand.last("a", "task").kind == kind
    hand.upload("a", upload.pack(sections))
    assert cause in hand.status.devices["a"].reason
    assert (hand.status.refused, hand.status.accuracy["large"]) == (1, None)


def test_a_repeated_or_stale_update_counts_once(project):
    hand = Hand(project, devices="ab")
    hand.upload("a")
    hand.upload("a")
    hand.upload("b", upload.pack({"update": codec.encode(0 * hand.change)}))
    old = hand.last("a", "task").id
    hand.wait()
    hand.upload("a", task=old)
    hand.upload("b", task=hand.last("a", "task").id)
    assert (hand.status.rounds, hand.status.refused, hand.status.devices["a"].updates) == (1, 3, 1)
    assert np.array_equal(hand.state.weights, hand.first + hand.change / 2)
    assert hand.last("a", "verdict").used


def test_the_verdict_comes_only_after_the_save(project):
    hand = Hand(project)
    hand.upload("a")
    assert isinstance(hand.actions[-2], Save)
    assert hand.actions[-1].kind == "verdict"


@pytest.mark.parametrize(("quorum", "rounds"), [(2, 1), (3, 0)])
def test_the_deadline_closes_a_round_given_a_quorum(project, quorum, rounds):
    hand = Hand(project, f"round.quorum={quorum}", devices="abc")
    opened = hand.now
    hand.upload("a")
    hand.upload("b")
    assert hand.status.rounds == 0
    hand.wait()
    assert (hand.now - opened, hand.status.rounds) == (pytest.approx(120), rounds)
    assert hand.status.devices["c"].reason == "missed the deadline"
    assert np.array_equal(hand.state.weights, hand.first + rounds * hand.change)


def test_round_one_waits_one_deadline_for_a_full_cohort(project):
    hand = Hand(project, "round.devices=2", "round.report_every=100")
    assert (hand.status.phase, hand.status.note[:6]) == ("waiting", "1 of 2")
    hand.wait()
    assert (hand.status.phase, round(hand.now)) == ("training", 120)


payloads = st.binary(max_size=40) | st.sampled_from([b"{}", b'{"task":"1.1"}', b'{"blob":"0123456789abcdef"}'])


@given(
    st.lists(st.builds(Packet, st.sampled_from(["a", "b", "", "é\n"]), st.sampled_from([*messages.UP, "x"]), payloads))
)
def test_noise_changes_nothing(project, packets):
    hand = Hand(project)
    for packet in packets:
        hand.feed(packet)
    hand.upload("a")
    assert np.array_equal(hand.state.weights, hand.first + hand.change)
    assert set(hand.status.devices) <= {"a", "b"}
