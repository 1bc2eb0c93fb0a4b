"""Differential privacy: the accountant, the mechanism and the ledger."""

from contextlib import closing

import numpy as np
import pytest
from scipy import optimize, stats

from support.hand import Hand
from support.projects import fleet
from support.sockets import tierfed
from support.virtual import Rig, run
from tierfed import UsageError
from tierfed.compression import codec
from tierfed.privacy import gaussian
from tierfed.protocol import upload
from tierfed.submodels import slices
from tierfed_agent.tasks import compress
from tierfed_agent.tasks.compress import privatised
from tierfed_broker import Options, control, read_status
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.methods.dp.accountant import epsilon
from tierfed_broker.methods.dp.dp_fedavg import CLIP_RATE
from tierfed_broker.orders import Switch
from tierfed_broker.selection.policies import built_in
from tierfed_broker.state.database import read_state

VECTORS = {
    (0.1, 1, 100): (7.904, 7.047),
    (0.1, 2, 100): (2.581, 2.337),
    (0.01, 1, 1000): (2.101, 1.829),
    (1, 1, 10): (19.054, 17.857),
    (1, 1, 100): (96.116, 91.817),
    (1, 5, 100): (10.726, 9.997),
}
MANY = fleet("board='pi4',tier='large',count=20", "board='pi5',tier='small',count=20")


@pytest.mark.parametrize(("rounds", "wanted"), VECTORS.items())
def test_the_published_vectors_hold(rounds, wanted):
    rate, noise, count = rounds
    ledger = ((), count / noise**2) if rate == 1 else ((rounds,), 0.0)
    assert [epsilon(*ledger, 1e-5, kind) for kind in ("rdp", "pld")] == pytest.approx(wanted, abs=2e-3)


def exact_epsilon(distance, delta=1e-5):
    """For two normal distributions that lie so many deviations apart (Balle and Wang, 2018, theorem 8)."""

    def excess(loss):
        upper = stats.norm.cdf(distance / 2 - loss / distance)
        lower = stats.norm.cdf(-distance / 2 - loss / distance)
        return upper - np.exp(loss) * lower - delta

    return optimize.brentq(excess, 0, 100)


def distance_apart(publish):
    """`publish(value, draw)` gives what is seen of an update full of that value, when all noise is that draw."""
    zero = publish(0.0, 0.0)
    deviations = (publish(0.0, 0.25) - zero) / 0.25
    return max(np.linalg.norm((publish(value, 0.0) - zero) / deviations) for value in (1e-4, 1.0))


def test_epsilon_is_that_of_a_round_against_one_where_a_devices_update_is_zero(toy, monkeypatch):
    """The weights and the next bound are all that a round publishes."""
    charged = set()

    def publish(value, draw):
        monkeypatch.setattr(gaussian, "noise", lambda count: np.full(count, draw))
        hand = Hand(toy, "privacy={epsilon=9,noise=1}", devices=("a", "b", "c"))
        hand.round(a=value, b=1.0, c=1e-4)
        charged.add(hand.status.privacy.epsilon)
        return np.append(hand.state.weights - hand.first, np.log(hand.status.privacy.clip) / CLIP_RATE)

    assert [exact_epsilon(distance_apart(publish))] == pytest.approx(list(charged), rel=2e-3)


def test_epsilon_is_that_of_a_noisy_upload_against_one_of_a_zero_update(toy, monkeypatch):
    hand = Hand(toy, "privacy={epsilon=9,noise=1,noise_on='device'}")

    def publish(value, draw):
        monkeypatch.setattr(gaussian, "noise", lambda count: np.full(count, draw))
        return np.append(*privatised(hand.last("a", "task"), np.full(100, value, np.float32)))

    assert exact_epsilon(distance_apart(publish)) == pytest.approx(hand.status.privacy.epsilon, rel=2e-3)


def test_no_curvature_picks_the_positions_of_a_noisy_update(toy, tmp_path, monkeypatch):
    probed = []
    monkeypatch.setattr(compress, "rank_factors", lambda context, _: probed.append(context.task.noise))
    for where in ("gateway", "device"):
        keys = ("rounds=1", "compress={density=0.2,curvature=3}", f"privacy={{epsilon=9,noise_on='{where}'}}")
        assert Rig(toy, tmp_path / where, fleet("board='pi4',count=2"), *keys).finish().rounds == 1
    assert probed == [0, 0]


def test_the_noise_is_gaussian():
    assert stats.kstest(gaussian.noise(200_001), "norm").statistic < 0.01


def test_each_update_is_clipped_and_each_shell_has_its_own_divisor(toy):
    hand = Hand(toy, "privacy={epsilon=1000,noise=0.3,clip=0.001}", "round.quorum=1", devices=("a", "b"))
    length = len(hand.first)
    hand.upload("a", upload.pack({"update": codec.encode(np.full(length, 1e3, np.float32))}))
    hand.wait()
    change = (hand.state.weights - hand.first) * 2 / 0.001  # The device that stayed silent still counts.
    assert change.std() == pytest.approx(0.3, rel=0.1)
    assert change.mean() == pytest.approx(length**-0.5, abs=6 * 0.3 / length**0.5)


@pytest.mark.parametrize(("where", "summed"), [("gateway", False), ("device", True)])
def test_the_noise_has_the_stated_size_and_not_the_jobs_seed(toy, tmp_path, where, summed):
    keys = (MANY, "rounds=1", "round.devices=40", f"privacy={{epsilon=9,noise=5,clip=0.01,noise_on='{where}'}}")
    for name in "ab":
        status = run(toy, tmp_path / name, *keys, "compress.bits=32")
    difference = (read_state(tmp_path / "a").weights - read_state(tmp_path / "b").weights) / 2**0.5
    inner = np.isin(np.arange(len(difference)), slices.prefix(toy.model, toy.model.tiers[-1]))
    for part, holders in ((inner, 40), (~inner, 20)):
        assert difference[part].std() == pytest.approx(0.05 * (holders**0.5 if summed else 1) / holders, rel=0.15)
    assert status.privacy.epsilon == pytest.approx(epsilon((), 1 / 25, 1e-5, "pld"))


def test_nothing_but_the_update_leaves_a_device(toy, tmp_path):
    rig = Rig(toy, tmp_path, MANY, "data.split='labels:2'", "privacy.epsilon=8", test=False)
    status = rig.finish()
    assert {task.kind for task in rig.messages("task")} == {"train"}
    assert {result.loss for result in rig.messages("result")} == {None} == {entry.loss for entry in status.history}
    assert not any(task.mask_rows or task.feedback for task in rig.messages("task"))


def test_only_poisson_sampling_is_credited(toy, tmp_path):
    keys = (MANY, "rounds=12", "round.devices=4", "privacy={epsilon=50,noise=1}")
    sampled = run(toy, tmp_path / "poisson", *keys, "round.selection=poisson")
    assert sampled.privacy.epsilon == epsilon(((0.1, 1, 12),), 0.0, 1e-5, "pld")
    assert len({len(entry.devices) for entry in sampled.history}) > 1
    for rule in ("battery", "random"):
        status = run(toy, tmp_path / rule, *keys, f"round.selection={rule}")
        most = max(device.updates for device in status.devices.values())
        assert status.privacy.epsilon == epsilon((), most, 1e-5, "pld") > sampled.privacy.epsilon


def test_a_round_with_nobody_drawn_still_has_noise_and_a_cost(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(built_in, "uniform", np.ones)
    status = run(toy, tmp_path, MANY, "rounds=2", "round.selection=poisson", "privacy.epsilon=1")
    assert ([entry.devices for entry in status.history], status.privacy.sampled[0][2]) == ([[], []], 2)
    assert (read_state(tmp_path).weights != toy.exported.weights["main"]).all()


@pytest.mark.parametrize("rule", ["battery", "poisson"])
def test_training_stops_at_the_budget_and_a_restart_does_not_refill_it(toy, tmp_path, rule):
    keys = (MANY, "rounds=50", "round.devices=20", f"round.selection={rule}", "privacy={epsilon=6,noise=1.5}")
    status = Rig(toy, tmp_path, *keys).finish()
    assert (status.phase, status.note) == ("done", "the privacy budget is spent")
    assert 3 < status.rounds < 20 and 5 < status.privacy.epsilon <= 6
    assert (tmp_path / "models/large.onnx").exists()
    assert f"epsilon {status.privacy.epsilon:.3g} of 6 spent" in tierfed("status", tmp_path).stdout
    again = Rig(toy, tmp_path, *keys).finish()
    assert (again.rounds, again.privacy.epsilon) == (status.rounds, status.privacy.epsilon)
    assert Rig(toy, tmp_path, *keys, "privacy.epsilon=8").finish().rounds > status.rounds


def test_the_noise_is_chosen_to_fit_the_rounds_and_the_bound_adapts(toy, tmp_path):
    status = run(toy, tmp_path, MANY, "rounds=20", "round.devices=40", "privacy.epsilon=30", "train.lr=0.5")
    assert status.rounds == 20 and 29 < status.privacy.epsilon <= 30
    assert status.privacy.clip > 0.15 and status.accuracy["large"] > 0.7


def test_the_cost_is_on_disk_before_a_noisy_device_is_asked(toy, tmp_path):
    rig = Rig(toy, tmp_path, MANY, "privacy={epsilon=9,noise=2,noise_on='device'}")
    rig.run_until(lambda: rig.messages("task"))
    assert read_status(tmp_path).privacy.epsilon == epsilon((), 0.25, 1e-5, "pld")


def test_the_ledger_cannot_be_shed_or_claimed_late(toy, project, tmp_path):
    spent = Rig(toy, tmp_path / "a", MANY, "privacy.epsilon=8").finish().privacy.epsilon
    with pytest.raises(UsageError, match="has a privacy ledger"):
        control(tmp_path / "a", Switch(settings=("privacy={}",)))
    other = toy.bundle("privacy.epsilon=8")
    type(other)(other.job, other.card, {"main": other.weights["main"] + 1}, other.graphs, {}).save(tmp_path / "other")
    control(tmp_path / "a", Switch(str(tmp_path / "other")))
    assert (read_status(tmp_path / "a").rounds, read_status(tmp_path / "a").privacy.epsilon) == (0, spent)
    Rig(toy, tmp_path / "b", MANY).finish()
    with pytest.raises(UsageError, match="trained with no noise"):
        Rig(toy, tmp_path / "b", MANY, "privacy.epsilon=8")
    with (
        pytest.raises(UsageError, match="use GroupNorm"),
        closing(Gateway(project.bundle("privacy.epsilon=8"), tmp_path / "c", Options())),
    ):
        pass
