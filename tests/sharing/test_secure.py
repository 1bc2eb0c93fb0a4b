"""Secure aggregation: the protocol by itself, and in a fleet."""

import itertools
import random
from contextlib import closing

import numpy as np
import pytest

from support.projects import fleet
from support.sockets import Embedded, Site
from support.virtual import Rig, run
from tierfed.errors import ProtocolError
from tierfed.privacy import shamir
from tierfed.privacy.bands import encode_members
from tierfed.protocol.messages import Note
from tierfed_agent.methods.secure_aggregation import Member
from tierfed_broker.methods.secure_aggregation.unmasking import Unmasking
from tierfed_broker.state.database import read_state

SECURE = "privacy.secure_aggregation=true"
PLAIN = ("compress={density=1,bits=32}", "round.masked_rows=false", "limits.clip=0", "slicing.finish=0")
STEPS = ("train.lr=0.1", "train.schedule=constant")
LEVELS = [0] * 6 + [1] * 7 + [2] * 7
LENGTH = 50
SIX = fleet("board='pi4',tier='large',count=4", "board='pi5',tier='small',count=2")


def exchange(levels, gone):
    """`gone` has the members that leave before they share, mask, or reveal."""
    members = [Member(level) for level in levels]
    rng = np.random.default_rng(0)
    gateway = Unmasking([member.keys() for member in members])
    present = set(range(len(levels)))
    plain = {}
    for at in (present := present - gone[0]):
        gateway.take_shares(at, members[at].share(gateway.roster(at)))
    inboxes = {at: gateway.inbox(at, present) for at in present}
    for at in (present := present - gone[1]):
        plain[at] = [rng.integers(2**32, size=LENGTH, dtype=np.uint32) for _ in members[at].bands]
        masked = members[at].mask(inboxes[at], [member.copy() for member in plain[at]])
        assert not (np.frombuffer(masked, "<u4") == np.concatenate(plain[at])).any()
        gateway.take_masked_vectors(at, masked, [LENGTH] * len(plain[at]))
    for at in present - gone[2]:
        gateway.take_revealed(at, members[at].reveal(gateway.survivors()))
    return gateway, plain


def test_shares_give_the_secret_and_the_field_is_prime():
    assert all(pow(base, shamir.PRIME - 1, shamir.PRIME) == 1 for base in (2, 3, 5, 7))
    points = {x: 5 + 3 * x + 7 * x * x for x in (2, 9, 4)}
    assert [shamir.value_at(points, x) for x in (0, 1)] == [5, 15]


@pytest.mark.parametrize("seed", range(6))
def test_the_sum_is_exact_with_three_tenths_of_each_band_gone_at_any_phase(seed):
    rng = random.Random(seed)
    leaving = [at for tier in (range(6), range(6, 13), range(13, 20)) for at in rng.sample(tier, 2)]
    phases = [seed if seed < 3 else rng.randrange(3) for _ in leaving]
    gone = [{at for at, when in zip(leaving, phases, strict=True) if when == phase} for phase in range(3)]
    gateway, plain = exchange(LEVELS, gone)
    assert [len(band.holders) for band in gateway.bands] == [20, 14, 7]
    for place, band in enumerate(gateway.bands):
        wanted = np.sum([words[place] for words in plain.values() if len(words) > place], axis=0, dtype=np.uint32)
        np.testing.assert_array_equal(gateway.unmasked(band), wanted)


@pytest.mark.parametrize("phase", [0, 1])
def test_below_a_bands_threshold_no_device_goes_on(phase):
    with pytest.raises(ProtocolError, match="too few devices"):
        exchange(LEVELS, [{17, 18, 19} if at == phase else set() for at in range(3)])


def test_fewer_shares_than_the_threshold_do_not_unmask():
    gateway, plain = exchange([0] * 6, [set(), set(), {0, 1, 2}])
    wanted = np.sum([words[0] for words in plain.values()], axis=0, dtype=np.uint32)
    assert not (gateway.unmasked(gateway.bands[0]) == wanted).any()


def test_a_damaged_share_and_a_lonely_roster_are_refused():
    members = [Member(0) for _ in range(6)]
    gateway = Unmasking([member.keys() for member in members])
    for at, member in enumerate(members):
        gateway.take_shares(at, member.share(gateway.roster(at)))
    inbox = gateway.inbox(0, range(6))
    with pytest.raises(ProtocolError, match="damaged"):
        members[0].mask(inbox[:-1] + bytes([inbox[-1] ^ 1]), [np.zeros(1, np.uint32)])
    with pytest.raises(ProtocolError, match="too few"):
        members[1].mask(encode_members({1, 2}, 6), [np.zeros(1, np.uint32)])
    with pytest.raises(ProtocolError, match="too few"):
        Member(0).share(Unmasking([member.keys() for member in members[:2]]).roster(0))


def test_a_round_with_weights_and_norms_matches_a_plain_one(project, tmp_path):
    devices = fleet(
        "board='pi4',tier='large',count=3", "board='pi5',tier='medium'", "board='server',tier='small',count=3"
    )
    keys = (devices, "rounds=2", "round.devices=7", "data.split='dirichlet:1'", *PLAIN)
    keys += ("train.lr=0.05", "train.schedule=constant", "train.gradient_rounds=false")
    status = run(project, tmp_path / "secure", *keys, SECURE)
    run(project, tmp_path / "plain", *keys)
    secure, plain = (read_state(tmp_path / name) for name in ("secure", "plain"))
    assert len({device.report.samples for device in status.devices.values()}) > 3
    assert np.abs(plain.weights - project.exported.weights["main"]).max() > 0.01
    np.testing.assert_allclose(secure.weights, plain.weights, atol=1e-4)
    for tier in plain.usable:
        np.testing.assert_allclose(secure.usable[tier].norm, plain.usable[tier].norm, atol=1e-3)
        assert secure.usable[tier].ranges is None
    assert status.traffic.keys > 0 == status.refused


def silence(rig, names, step):
    """From the note of that step on, or for step 4 from their result, nothing of these devices arrives in round 1."""
    cut = set()

    def copies(packet, up):
        if rig.status.phase != "training":
            return [packet]
        late = packet.kind == "result" or (packet.kind == "note" and Note.decode(packet.payload).step >= step)
        if up and late and packet.device in names and not rig.status.rounds + rig.status.rounds_failed:
            cut.add(packet.device)
        return [] if up and packet.device in cut and not rig.status.rounds + rig.status.rounds_failed else [packet]

    rig.copies = copies


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_a_fleet_recovers_from_a_dropout(toy, tmp_path, step):
    keys = (SIX, "rounds=1", "round.devices=6", *PLAIN)
    rig = Rig(toy, tmp_path / "secure", *keys, SECURE)
    silence(rig, {"pi4-0"}, step)
    status = rig.finish()
    plain = Rig(toy, tmp_path / "plain", *keys, *["round.exclude=pi4-0"] * (step < 4))
    assert (status.rounds_failed, status.history[0].devices) == (0, plain.finish().history[0].devices)
    np.testing.assert_allclose(rig.state.weights, plain.state.weights, atol=1e-5)


@pytest.mark.parametrize("step", [2, 3, 4])
def test_below_the_threshold_the_round_aborts(toy, tmp_path, step):
    rig = Rig(toy, tmp_path, SIX, "rounds=1", "round.devices=6", SECURE)
    silence(rig, {"pi4-0", "pi4-1"}, step)
    rig.run_until(lambda: rig.status.rounds_failed)
    np.testing.assert_array_equal(rig.state.weights, toy.exported.weights["main"])
    assert "fewer than 3 holders of large" in rig.status.devices["pi5-0"].reason
    training = {task.id for task in rig.messages("task") if task.kind == "train"}
    assert training and (step == 4 or not [result for result in rig.messages("result") if result.task in training])
    assert rig.finish().rounds == 1


def test_a_sparse_job_learns_through_lost_and_repeated_messages(toy, tmp_path):
    keys = (SIX, "rounds=12", "round.devices=6", "compress.density=0.25", "compress.min_values=20", *STEPS)
    rig = Rig(toy, tmp_path, *keys, SECURE, chunk=1100)
    turns = itertools.count()
    rig.copies = lambda packet, up: [packet] * {0: 0, 5: 2}.get(next(turns) % 23, 1)
    status = rig.finish()
    assert status.accuracy["large"] > 0.85
    assert 2.5 < status.traffic.updates_float32 / status.traffic.updates < 4


def test_wrong_words_are_noticed_in_the_sum(toy, tmp_path, monkeypatch):
    honest = Member.mask
    monkeypatch.setattr(Member, "mask", lambda *given: b"\1\2\3\4" + honest(*given)[4:])
    rig = Rig(toy, tmp_path, SIX, "round.devices=6", SECURE)
    rig.run_until(lambda: rig.status.rounds_failed == 2)  # The census, and then the first round.
    assert "did not cancel" in rig.status.note and rig.record.census is None
    np.testing.assert_array_equal(rig.state.weights, toy.exported.weights["main"])


def test_real_agents_and_a_real_broker(toy, tmp_path):
    with closing(Embedded()) as server, Site(toy, tmp_path) as site:
        broker = site.broker(server.url, 4, SECURE, "slicing.finish=0", "privacy.epsilon=100")
        for index in range(4):
            site.device(server.url, index)
        status = broker.result(60)
    assert (status.phase, [device.updates for device in status.devices.values()]) == ("done", [3] * 4)
    assert 0 < status.privacy.epsilon <= 100
