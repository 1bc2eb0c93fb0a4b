"""The effect of single job keys, in runs small enough to check by hand. Most are read from the tasks that are sent."""

from contextlib import closing
from dataclasses import replace
from math import exp, sqrt

import numpy as np
import pytest

from support.projects import TRAINED_ONLY, fleet
from support.sockets import Embedded, Site, wait_for
from support.toys import Toy
from support.virtual import Rig
from support.wire import Wire
from tierfed import load_job
from tierfed.card import FRONT
from tierfed.link import Server
from tierfed.privacy import gaussian
from tierfed_agent import Predictor
from tierfed_agent.tasks.train import Trained
from tierfed_broker import read_status
from tierfed_emulator import BOARDS, emulate

PLAIN = ("rounds=1", "slicing.finish=0", "train.steps=1", "limits.clip=0", "limits.screen=false")
EXACT = ("compress={density=1,bits=32}", "round.masked_rows=false", "round.weighting=equal")
LOSS_ALONE = "score={diversity=0,fairness=0,staleness=0}"
SPEED_ALONE = "score={loss=0,diversity=0,fairness=0,staleness=0,speed=1}"


def pis(count):
    return fleet(f"board='pi4',tier='large',count={count}")


@pytest.fixture
def play(toy, tmp_path_factory):
    """Return a function that runs a job to its end, and returns the rig.

    With `changes` or `losses`, which have a number for each device, a device does not train. It adds its change to
    every weight, and reports its loss. The boards `quick`, `half` and `quarter` take 0.1, 0.2 and 0.4 s for a step.
    """
    step = toy.exported.job.train.batch * toy.model.tiers[0].train_operations
    seconds = {"quick": 0.1, "half": 0.2, "quarter": 0.4}
    boards = BOARDS | {name: replace(BOARDS["pi4"], speed=step / each, latency=0) for name, each in seconds.items()}

    def play(*settings, changes=None, losses=None, project=toy, folder=None):
        folder = folder or tmp_path_factory.mktemp("run")
        is_personal = project.exported.job.is_personal
        rig = Rig(project, folder, pis(1), *PLAIN, *settings, boards=boards, test=not is_personal)
        if changes or losses:
            for place, device in enumerate(rig.devices.values()):
                trainer = pretend(changes[place] if changes else 0.01, losses[place] if losses else 1.0)
                device.worker = replace(device.worker, trainer=trainer)
        assert rig.finish().phase == "done", rig.status.note
        return rig

    return play


def pretend(change, loss):
    return lambda context: Trained(context.weights + np.float32(change), 1, loss)


def tasks(rig, device=None):
    """Return the training tasks in order, each once."""
    return list({task.id: task for task in rig.messages("task", device) if task.kind == "train"}.values())


def last_tasks(rig):
    """Return each device's last training task, in the order of the fleet."""
    return [tasks(rig, device)[-1] for device in rig.devices]


def moved(rig):
    return rig.state.weights - rig.bundle.weights["main"]


def scores(rig):
    return [rig.status.devices[device].score for device in rig.devices]


# [train] and [slicing]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (("train.schedule=linear",), [0.1, 0.075, 0.05, 0.025]),
        (("train.schedule=linear", "train.lr_floor=0.6"), [0.1, 0.09, 0.08, 0.07]),
        (("train.milestones=[1,3]",), [0.1, 0.01, 0.01, 0.001]),
        (("slicing.finish=0.5", "slicing.finish_lr=0.4"), [0.1, 0.1, 0.1, 0.1, 0.04, 0.02]),
    ],
)
def test_the_learning_rate_of_each_round(play, settings, expected):
    rig = play("rounds=4", "train.lr=0.1", *settings)
    assert [task.lr for task in tasks(rig)] == pytest.approx(expected)


UNEVEN = (fleet("board='quick'", "board='half'", "board='quarter'"), "train.steps=40", "train.min_work=0.1")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (("round.keep_up=1",), [40, 40, 40]),
        (("round.keep_up=0.6",), [40, 40, 20]),
        (("round.keep_up=0.3",), [40, 20, 10]),
        (("round.keep_up=0.3", "train.min_work=0.4"), [40, 20, 16]),
    ],
)
def test_slower_devices_take_fewer_steps_to_keep_up(play, settings, expected):
    """A step may be lost to rounding down, since the transfers take time too."""
    rig = play(*UNEVEN, *TRAINED_ONLY, *settings)
    assert [task.tier for task in last_tasks(rig)] == ["large"] * 3
    steps = [rig.messages("result", device)[0].steps for device in rig.devices]
    assert steps == pytest.approx(expected, abs=1)


def test_keeping_up_ends_the_round_with_the_quickest(play):
    seconds = [play(*UNEVEN, f"round.keep_up={share}").status.history[0].seconds for share in (1, 0.3)]
    assert seconds[0] - seconds[1] == pytest.approx(40 * 0.4 - 40 * 0.1, abs=0.5)


@pytest.mark.parametrize(("power", "factors"), [(0, [1, 1, 1]), (0.5, [1, sqrt(2), 2]), (1, [1, 2, 4])])
def test_a_device_with_fewer_steps_gets_a_higher_learning_rate(play, power, factors):
    rig = play(*UNEVEN, "round.keep_up=0.3", "train.lr=0.1", f"train.lr_elastic={power}")
    assert [task.lr / 0.1 for task in last_tasks(rig)] == pytest.approx(factors, rel=0.06)


# [round] and [energy]


@pytest.mark.parametrize(("factor", "chosen"), [(1, 3), (1.2, 4), (2, 6)])
def test_more_are_chosen_than_needed_and_the_first_updates_close_the_round(play, factor, chosen):
    slower_and_slower = fleet(*(f"board='quick',slowdown={slowdown}" for slowdown in range(1, 7)))
    rig = play(slower_and_slower, "round.devices=3", f"round.over_select={factor}")
    asked = [device for device in rig.devices if tasks(rig, device)]
    assert len(asked) == chosen
    assert sorted(rig.status.history[0].devices) == asked[:3]


@pytest.mark.parametrize(
    ("entry", "setting", "tier"),
    [
        ("board='pi4',battery=0.35", "energy.low=0.1", "large"),
        ("board='pi4',battery=0.35", "energy.low=0.2", "small"),
        ("board='pi4',ambient=30", "energy.hot=70", "large"),
        ("board='pi4',ambient=30", "energy.hot=29", "small"),
    ],
)
def test_where_a_low_or_hot_device_steps_down(play, entry, setting, tier):
    assert play(fleet(entry), "round.reserve=0.2", setting).status.history[0].tiers == [tier]


def test_a_device_that_is_too_hot_is_passed_over(play):
    cold_and_warm = fleet("board='pi4',ambient=0", "board='pi4',ambient=45")
    assert len(play(cold_and_warm).status.history[0].devices) == 2
    status = play(cold_and_warm, "energy.too_hot=44").status
    assert status.history[0].devices == ["pi4-0"]
    assert "too hot" in status.devices["pi4-1"].reason


def count_chosen(rig, board):
    return sum(1 for device in rig.status.history[0].devices if device.startswith(board))


def test_devices_on_mains_are_favoured_by_as_much_as_the_job_says(play):
    devices = (fleet("board='quick',count=8", "board='half',count=8,battery=1"), "round.devices=8")
    assert count_chosen(play(*devices, "energy.favour=1e6"), "quick") == 8
    assert count_chosen(play(*devices, "energy.favour=1"), "quick") < 8


# [score]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("score.loss_cap=0", [0, 1 / 3, 1]),
        ("score.loss_cap=1.5", [0, 1 / 2, 1]),  # The median is 2, so a loss of 4 counts as 3.
        ("score.loss=0", [1, 1, 1]),
    ],
)
def test_losses_are_spread_into_scores(play, setting, expected):
    rig = play(pis(3), "rounds=2", "round.selection=hetero-select", LOSS_ALONE, setting, losses=[1, 2, 4])
    assert scores(rig) == pytest.approx(expected, abs=1e-3)


def test_speeds_are_spread_into_scores(play):
    rig = play(*UNEVEN, "round.selection=hetero-select", SPEED_ALONE)
    assert scores(rig) == pytest.approx([1, 1 / 3, 0], abs=0.01)  # They do 4, 2 and 1 steps in the same time.


def test_the_learning_rate_follows_the_score_down_to_its_floor(play):
    rig = play(pis(3), "rounds=2", "train.lr=0.1", LOSS_ALONE, "score.lr=true", "score.floor=0.2", losses=[1, 2, 3])
    assert [task.lr for task in last_tasks(rig)] == pytest.approx([0.12, 0.15, 0.2])


@pytest.mark.parametrize(
    ("settings", "only_the_best"),
    [
        (("score.temperature=0.01", "score.cooling=0"), True),
        (("score.temperature=10", "score.cooling=0"), False),
        (("score.temperature=10", "score.cooling=0.999"), True),  # The one round is the last, so it is at 0.01.
    ],
)
def test_a_cold_draw_takes_the_highest_scores(play, settings, only_the_best):
    devices = (fleet("board='quick',count=8", "board='half',count=8"), "round.devices=8")
    rig = play(*devices, "round.selection=hetero-select", SPEED_ALONE, *settings)
    assert (count_chosen(rig, "quick") == 8) == only_the_best


@pytest.mark.parametrize(("energy", "chosen"), [("true", "half"), ("false", "quick")])
def test_free_energy_can_outweigh_the_score(play, energy, chosen):
    """The quick devices' score is worth odds of exp(1 / 0.15), or about 800. Mains is worth a million."""
    devices = (fleet("board='quick',count=4,battery=1", "board='half',count=4"), "round.devices=4")
    odds = ("score.temperature=0.15", "score.cooling=0", "energy.favour=1e6", f"score.energy={energy}")
    assert count_chosen(play(*devices, "round.selection=hetero-select", SPEED_ALONE, *odds), chosen) == 4


# [compress]

SPARSE = ("compress.density=0.2", "compress.min_values=1")


def test_the_cosine_budget_and_the_residual_that_follows_it(play):
    rig = play("rounds=4", *SPARSE, "compress.schedule=cosine", "compress.adaptive_retain=true")
    densities = [1, 1.4 * 0.2, 0.2, 0.6 * 0.2]
    assert [task.density for task in tasks(rig)] == pytest.approx(densities)
    assert [task.feedback for task in tasks(rig)] == pytest.approx([0.85 + 0.12 * (1 - each) for each in densities])


def test_no_score_takes_the_density_below_the_least(play):
    by_score = (LOSS_ALONE, "score.density=true", "score.floor=0")
    rig = play(pis(3), "rounds=2", *SPARSE, *by_score, "compress.min_density=0.03", losses=[1, 2, 3])
    assert [task.density for task in last_tasks(rig)] == pytest.approx([0.03, 0.2, 0.4])


def test_the_bandwidth_cap_thins_the_update_of_a_slow_link(play):
    """The slow link has half of the mean rate, and so gets half of the density."""
    links = fleet("board='pi4',rate=10000", "board='pi4',rate=30000")
    rig = play(links, *SPARSE, "compress.cap=hetero-select")
    assert [task.density for task in last_tasks(rig)] == pytest.approx([0.1, 0.2], rel=0.01)


# [server]


@pytest.mark.parametrize(("trim", "expected"), [(0.2, (0.02 + 0.03 + 0.07) / 3), (0.4, 0.03)])
def test_the_trimmed_mean_drops_its_share_at_each_end(play, trim, expected):
    rule = ("server.rule=trimmed-mean", f"server.trim={trim}")
    rig = play(pis(5), *EXACT, *rule, changes=[0.01, 0.02, 0.03, 0.07, 0.2])
    np.testing.assert_allclose(moved(rig), expected, atol=1e-6)


def test_one_step_of_fedadam(play):
    """The momentum is 0.4 * 0.2 = 0.08, and the second moment 0.25 * 0.2**2 = 0.1**2."""
    rig = play(*EXACT, "server={optimizer='fedadam',lr=0.5,beta1=0.6,beta2=0.75,eps=0.3}", changes=[0.2])
    np.testing.assert_allclose(moved(rig), 0.5 * 0.08 / (0.1 + 0.3), atol=1e-6)


def test_a_merge_waits_for_a_full_buffer(play):
    status = play(pis(4), "round.devices=4", "rounds=3", "server={mode='buffered',buffer=3}").status
    assert [len(entry.devices) for entry in status.history] == [3, 3, 3]


def test_a_merge_on_arrival_goes_a_share_of_the_way(play):
    rig = play(*EXACT, "server={mode='per-arrival',mixing=0.25}", changes=[0.2])
    np.testing.assert_allclose(moved(rig), 0.05, atol=1e-6)


@pytest.mark.parametrize(("staleness", "expected"), [(0, 0.2 + 0.2), (1, 0.2 + 0.2 / 2)])
def test_the_second_of_two_updates_from_one_version_is_discounted(play, staleness, expected):
    one_at_a_time = ("server={mode='buffered',buffer=1}", f"server.staleness={staleness}")
    rig = play(pis(2), "round.devices=2", "rounds=2", *EXACT, *one_at_a_time, changes=[0.2, 0.2])
    np.testing.assert_allclose(moved(rig), expected, atol=1e-6)


# [limits]


def test_the_history_is_thinned_beyond_its_limit(play):
    history = play("rounds=101", "round.evaluate_every=101", "limits.history=100", changes=[1e-4]).status.history
    assert [entry.round for entry in history] == [*range(1, 51, 2), *range(51, 102)]


def test_a_result_that_claims_too_many_steps_is_refused(toy, tmp_path):
    rig = Rig(toy, tmp_path, pis(3), *PLAIN, "limits.steps=5")
    for device, steps in zip(rig.devices.values(), (1, 5, 6), strict=True):
        device.worker = replace(device.worker, trainer=lambda context, steps=steps: Trained(context.weights, steps, 1))
    assert [(device.updates, device.refused) for device in rig.finish().devices.values()] == [(1, 0), (1, 0), (0, 1)]


def test_messages_beyond_the_rate_are_dropped(toy, tmp_path):
    """At one message a second, only ten seconds' worth pass at once. At the default rate all would."""
    with closing(Embedded()) as server, Site(toy, tmp_path) as site, Wire(Server.from_url(server.url)) as wire:
        site.broker(server.url, 1, "limits.rate=1")
        wire.connect("a")
        wire.subscribe("tierfed/v1/down/a/pong")
        wait_for(lambda: wire.publish("tierfed/v1/up/a/ping") or wire.heard())  # The gateway is listening.
        for _ in range(100):
            wire.publish("tierfed/v1/up/a/ping")
        wait_for(lambda: read_status(site.state).dropped >= 80, 30)


# [privacy]


@pytest.mark.parametrize("quantile", [0.2, 0.9])
def test_the_clipping_bound_moves_toward_its_quantile(play, monkeypatch, quantile):
    """No update is clipped, so the bound shrinks by exp(0.2 * (quantile - 1)) a round (Andrew et al., 2021)."""
    monkeypatch.setattr(gaussian, "noise", np.zeros)
    private = ("privacy={epsilon=100,noise=2}", f"privacy.quantile={quantile}")
    first, second = (play(f"rounds={rounds}", *private, changes=[1e-6]).status.privacy.clip for rounds in (1, 2))
    assert second / first == pytest.approx(exp(0.2 * (quantile - 1)), rel=1e-3)


@pytest.mark.parametrize(("accountant", "expected"), [("pld", 4.377), ("rdp", 4.729)])
def test_each_accountant_gives_its_epsilon_for_one_gaussian_release(play, accountant, expected):
    """For noise 1 and delta 1e-5, the first is the exact figure of Balle and Wang (2018), and the second is looser."""
    rig = play("privacy={epsilon=100,noise=1,clip=1,delta=1e-5}", f"privacy.accountant={accountant}")
    assert rig.status.privacy.epsilon == pytest.approx(expected, abs=0.005)


# [personal], [split] and [model]


def test_fedgh_moves_the_head_in_proportion_to_its_rate(play, tmp_path):
    project = Toy(tmp_path, "personal.merge=fedgh")
    slow, quick = (moved(play(*EXACT, f"personal.head_lr={rate}", project=project)) for rate in (0.1, 0.3))
    assert np.abs(slow).max() > 1e-3
    np.testing.assert_allclose(quick, 3 * slow, atol=1e-6)


def test_fedsak_weighs_a_layers_own_axes_by_inner(play, tmp_path):
    """Two devices return the weights that they were sent, so the next weights show the step on the trace norm alone.

    For two equal copies of a matrix `U S V`, the step on each is `W / |W|` for the devices' axis, and `U V` for each of
    the matrix's two axes, all over the root of 2.
    """
    project = Toy(tmp_path, "personal.merge=fedsak")
    settings = (pis(2), "rounds=2", *PLAIN[1:], *EXACT, "personal.coupling=0.01", "personal.inner=0.5")
    rig = Rig(project, tmp_path / "run", *settings, test=False)
    sent = {}

    def trainer(context):
        sent[context.task.version] = context.weights[: 32 * 32].reshape(32, 32).astype(float)  # The first layer.
        return Trained(context.weights, 1, 1.0)

    for device in rig.devices.values():
        device.worker = replace(device.worker, trainer=trainer)
    rig.finish()
    left, singular, right = np.linalg.svd(sent[0])
    step = 0.01 / sqrt(2) * (singular / np.linalg.norm(singular) + 2 * 0.5)
    clear_of_zero = singular > 0.05  # A step stops at zero.
    found = np.diag(left.T @ (sent[0] - sent[1]) @ right.T)
    np.testing.assert_allclose(found[clear_of_zero], step[clear_of_zero], atol=1e-5)


def test_the_tier_that_is_cut_can_be_chosen(tmp_path):
    card = Toy(tmp_path, "split.cut=3", "split.tier=large").exported.card
    assert [tier.parameters for tier in card.models[FRONT].tiers] == [32 * 32 + 32]  # The small tier has 16 units.


@pytest.mark.parametrize(("scaler", "factor"), [("true", 2), ("false", 1)])
def test_the_scaler_doubles_the_hidden_layers_of_a_tier_of_half_the_width(play, tmp_path, scaler, factor):
    project = Toy(tmp_path, f"model.scaler={scaler}")
    play(*EXACT, *TRAINED_ONLY, project=project, changes=[0.0], folder=tmp_path / "run")
    first, first_bias, second, second_bias, last, last_bias = np.split(
        project.exported.weights["main"], np.cumsum([32 * 32, 32, 16 * 32, 16, 4 * 16])
    )
    x = project.test.x[0]
    hidden = np.tanh(factor * (first.reshape(32, 32)[:16] @ x.ravel() + first_bias[:16]))
    hidden = np.tanh(factor * (second.reshape(16, 32)[:8, :16] @ hidden + second_bias[:8]))
    expected = last.reshape(4, 16)[:, :8] @ hidden + last_bias
    np.testing.assert_allclose(Predictor(tmp_path / "run", tier="small").predict(x).output, expected, atol=1e-5)


def test_an_autoencoders_threshold_is_at_its_quantile(tmp_path):
    (tmp_path / "job.toml").write_text(
        'name = "a"\ntiers = { large = 1.0 }\ndata = { train = "x.npz", test = "x.npz" }\n'
        'model = { build = "tierfed_export.zoo:autoencoder", task = "autoencoder", input = [6], quantile = 0.7 }\n'
    )
    x = np.random.default_rng(0).normal(size=(400, 6)).astype(np.float32)
    np.savez(tmp_path / "x.npz", x=x)
    emulate(load_job(tmp_path / "job.toml", [pis(1), "rounds=1"]), tmp_path / "run", workers=1, report=False)
    anomalous = [prediction.anomalous for prediction in Predictor(tmp_path / "run").predict(x)]
    assert 0.25 < np.mean(anomalous) <= 0.3  # The threshold is rounded up to the edge of a histogram's bin.


# [emulation] and [[fleet]]


@pytest.mark.parametrize(("daylight", "watts"), [("06:00-12:00", 10), ("08:00-14:00", 5), ("10:00-18:00", 0)])
def test_a_panel_follows_half_a_sine_from_sunrise_to_sunset(play, daylight, watts):
    solar = fleet("board='pi4',battery=1,solar=10")
    rig = play(solar, "emulation.start=09:00", f"emulation.daylight={daylight}", "energy.hold_for_night=false")
    assert rig.messages("report")[0].harvest == pytest.approx(watts, abs=0.1)


def test_a_message_arrives_after_the_links_delay(toy, tmp_path):
    rig = Rig(toy, tmp_path, fleet("board='pi4',delay=2"), *PLAIN)
    with closing(rig.gateway):
        rig.run_until(lambda: rig.messages("report"))
        reported = rig.now
        rig.run_until(lambda: rig.messages("hello"))
    assert rig.now - reported == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize(("spread", "least", "most"), [(0, 1, 1.01), (0.5, 1.5, 3)])
def test_a_links_rate_is_drawn_afresh_each_round(play, spread, least, most):
    """A round is nearly all transfers. With rates from 0.5 to 1.5, the longest takes up to 3 times the shortest."""
    link = fleet(f"board='pi4',rate=5000,delay=0,rate_spread={spread}")
    history = play(link, "rounds=12", *EXACT).status.history
    seconds = np.diff([entry.seconds for entry in history])
    assert least <= seconds.max() / seconds.min() <= most
