"""An agent with a duty cycle keeps to its limits, and loses nothing between wake-ups that it needs."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from support.projects import TRAINED_ONLY, fleet
from support.sockets import Site, tierfed, wait_for
from support.virtual import Rig
from tierfed import UsageError
from tierfed.protocol.events import Connected, Packet, Tick
from tierfed.protocol.messages import Chunk, Report, Rest
from tierfed_agent import Device, Predictor
from tierfed_agent.client.duty_cycle import Asleep, DutyCycle
from tierfed_agent.client.machine import Agent
from tierfed_agent.hardware.linux import LinuxHardware
from tierfed_agent.storage.cache import Cache
from tierfed_agent.storage.state import AgentState
from tierfed_agent.tasks.train import sgd
from tierfed_broker import Broker

PLAIN = ("round.devices=1", "train.steps=3", "slicing.finish=0", *TRAINED_ONLY)


def lone_agent():
    return Agent("a", LinuxHardware(), lambda _: (), AgentState(), duty_cycle=DutyCycle(10, 600, 3600))


def sleeper(toy, folder, *settings):
    rig = Rig(toy, folder, fleet("board='pi4',awake=10,period=600"), *PLAIN, *settings, patience=86400)
    return rig, rig.devices["pi4-0"]


def wake(rig, device, times):
    last = device.hardware.state.wake_ups + times
    while device.hardware.state.wake_ups < last or device.reachable(rig.now):
        rig.step()


@pytest.mark.parametrize(("asked", "slept"), [(1, 598), (1000, 1000), (10**6, 3600)])
def test_a_rest_is_kept_within_the_devices_limits_and_the_gateway_hears_the_true_one(asked, slept):
    agent = lone_agent()
    agent.handle(Connected(), 100)
    goodbye, asleep = agent.handle(Packet.of("a", Rest(seconds=asked)), 102)
    report = Report.decode(goodbye.payload)
    assert (asleep, report.wakes, report.awake, report.period) == (Asleep(slept), slept, 10, 600)
    assert agent.handle(Tick(), 103) == []


@pytest.mark.parametrize(("connects_at", "ends_at"), [(None, 30), (25, 35)])
def test_with_no_gateway_a_wake_up_still_ends(connects_at, ends_at):
    agent = lone_agent()
    agent.handle(Tick(), 0)
    if connects_at:
        agent.handle(Connected(), connects_at)
    actions = []
    while not any(isinstance(action, Asleep) for action in actions):
        now = agent.wake_at
        actions = agent.handle(Tick(), now)
    assert (now, actions[-1]) == (ends_at, Asleep(600 - ends_at))


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"awake": 10}, "both awake and period"),
        ({"awake": 60, "period": 60}, "under the period"),
        ({"awake": 10, "period": 60, "longest_sleep": 30}, "at least the period"),
        ({}, "a single wake-up needs"),
    ],
)
def test_limits_that_make_no_sense_are_refused(tmp_path, limits, message):
    with pytest.raises(UsageError, match=message):
        Device("mqtt://127.0.0.1:1", "a", tmp_path, **limits).wake_once()


def test_across_sleeps_what_was_trained_is_either_in_the_model_or_still_owed(toy, tmp_path):
    rig, device = sleeper(toy, tmp_path, "rounds=4", "compress.bits=2", "round.interval=100")
    first = rig.state.weights
    changes = []

    def trainer(context):
        trained = sgd(context)
        changes.append(trained.weights - context.weights)
        return trained

    def lose_verdicts_until_the_next_wake_up(packet, up):
        if packet.kind == "result":
            results_in.add(device.hardware.state.wake_ups)
        return [packet] * (packet.kind != "verdict" or device.hardware.state.wake_ups not in results_in)

    results_in = set()
    device.worker = replace(device.worker, trainer=trainer)
    rig.copies = lose_verdicts_until_the_next_wake_up
    rig.finish()
    owed = device.state.residual.values
    assert (len(changes), len(results_in)) == (4, 3)
    assert np.abs(owed).max() > 1e-3
    np.testing.assert_allclose(rig.state.weights - first + owed, np.sum(changes, axis=0), atol=1e-6)


def test_a_later_wake_up_needs_no_greeting_and_no_offer_unless_the_model_is_gone(toy, tmp_path):
    rig, device = sleeper(toy, tmp_path, "rounds=2")
    rig.run()
    wake(rig, device, 1)
    offers = len(rig.messages("offer"))
    wake(rig, device, 2)
    assert (len(rig.messages("hello")), len(rig.messages("offer"))) == (1, offers)
    assert rig.messages("report")[-1].speed == pytest.approx(device.hardware.board.speed)

    device.catalog = None
    wake(rig, device, 1)
    assert device.catalog


def test_a_model_that_no_wake_up_can_carry_comes_in_several(toy, tmp_path):
    rig, device = sleeper(toy, tmp_path, "rounds=1")
    carried = {}

    def carry_one_part_in_each_wake_up(packet, up):
        offers = rig.messages("offer")
        if up or packet.kind != "chunk" or not offers or Chunk.decode(packet.payload).blob == offers[-1].catalog:
            return [packet]
        blob = Chunk.decode(packet.payload).blob
        return [packet] * (carried.setdefault(device.hardware.state.wake_ups, blob) == blob)

    rig.copies = carry_one_part_in_each_wake_up
    rig.run_until(lambda: rig.status.rounds == 1)
    device.cache.held = lambda tier: Cache().held(tier)
    assert rig.finish().devices["pi4-0"].model == "large"
    assert len(set(carried.values())) == len(carried) > 1


def test_a_result_that_was_cut_off_is_sent_at_the_next_wake_up_and_not_trained_again(toy, tmp_path):
    rig, device = sleeper(toy, tmp_path, "rounds=1")
    rig.run_until(lambda: device.state.pending and device.state.pending.result.steps)
    cut_off_in = device.hardware.state.wake_ups
    rig.copies = lambda packet, up: [packet] * (device.hardware.state.wake_ups != cut_off_in)
    device.worker = replace(device.worker, trainer=None)
    status = rig.finish()
    assert (status.rounds, status.rounds_failed, status.devices["pi4-0"].updates) == (1, 0, 1)
    assert status.history[0].seconds > 600
    assert not rig.messages("decline")


def test_a_device_on_a_timer_starts_afresh_for_each_wake_up_and_is_told_when_the_next_is(toy, tmp_path):
    folder = tmp_path / "d0"
    with Site(toy, tmp_path) as site:
        broker = site.enter_context(Broker(toy.bundle("rounds=2", *PLAIN), site.state, listen="127.0.0.1:0"))
        site.enter_context(ThreadPoolExecutor(1)).submit(broker.run)
        site.callback(broker.stop)
        url = broker.endpoints["mqtt"]

        def device():
            return Device(url, "d0", folder, awake=2, period=2.1)

        recorder = device()
        for x, y in zip(toy.train.x[:60], toy.train.y[:60], strict=True):
            recorder.record(x, y)
        for _ in range(20):
            time.sleep(device().wake_once())
            if (folder / "models/models.json").exists():
                break
        assert broker.handle.status().devices["d0"].updates == 2
        assert Predictor(folder).model.round == 2

        limits = ("--awake", 20, "--period", 600, "--longest-sleep", 900)
        ended = tierfed("agent", "--mqtt", url, "--id", "d0", "--state", folder, *limits, "--once")
        assert ended.stdout == "900\n", ended.stderr
        assert wait_for(lambda: broker.handle.status().devices["d0"].report.wakes == 900)
