"""A device holds the gateway to the protection under which it joined."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from struct import iter_unpack

import numpy as np
import pytest
from msgspec import structs

from support.projects import fleet
from support.sockets import Embedded, Site, wait_for
from support.virtual import Rig
from tierfed import UsageError
from tierfed.protocol.events import Packet, Tick
from tierfed.protocol.messages import Hello, Pull, Task
from tierfed_agent import doctor
from tierfed_agent.client.consent import Consent
from tierfed_agent.client.machine import Agent
from tierfed_agent.storage.database import AgentStore, remembered_protection
from tierfed_agent.storage.protection import Protection
from tierfed_broker import read_status
from tierfed_broker.orders import Switch

FOUR = (fleet("board='pi4',count=4"), "round.devices=4", "rounds=40", "train.steps=1", "round.masked_rows=false")
MASKED = "privacy.secure_aggregation=true"
UNMASKED = "privacy.secure_aggregation=false"
NOISY = "privacy={epsilon=50,noise_on='device'}"
GREETING = Hello(run="run", card="0" * 16, size=1, chunk=1024, every=30, masked=False)
TASK = Task(
    id="1.1", kind="train", model="main", version=0, tier="large", weights="0" * 16, size=1, seconds=1, seed=0,
    batch=1, reserve=0,
)  # fmt: skip


def switch(rig, *settings):
    rig.order(Switch(settings=list(settings)))
    rig.sent.clear()
    rig._feed_gateway(Tick())


def train(rig):
    rounds = rig.status.rounds
    rig.run_until(lambda: rig.status.rounds > rounds and not any(device.busy for device in rig.devices.values()))


def objections(rig):
    """Let two minutes pass in which nothing is sent of any device's data, and return the reasons in the status."""
    until = rig.now + 120
    rounds = rig.status.rounds
    rig.run_until(lambda: rig.now > until)
    assert rig.status.rounds == rounds
    assert not [packet for packet, up in rig.sent if up and packet.kind in ("chunk", "note")]
    return {device.reason for device in rig.status.devices.values()}


@pytest.mark.parametrize(
    ("joined", "weaker", "restored", "cause"),
    [
        (MASKED, UNMASKED, MASKED, "has no secure aggregation"),
        (MASKED, "round.devices=3", "round.devices=4", "masks among fewer than 4 devices"),
        (NOISY, "privacy.noise_on=gateway", "privacy.noise_on=device", "has no noise on the devices"),
        (NOISY, "privacy.epsilon=99", "privacy.epsilon=50", "does not keep to an epsilon of 50"),
        (NOISY, "privacy.delta=0.01", "privacy.delta=1e-5", "does not keep to a delta of 1e-05"),
        (NOISY, "privacy.noise=0.5", "privacy.noise=9", "has less noise than"),
    ],
)
def test_a_weaker_job_is_declined_until_it_is_restored(toy, tmp_path, caplog, joined, weaker, restored, cause):
    rig = Rig(toy, tmp_path, *FOUR, joined, patience=np.inf)
    train(rig)
    rig.devices["pi4-0"].reboot()
    switch(rig, weaker)
    (reason,) = objections(rig)
    assert cause in reason and "--allow" in reason
    assert caplog.text.count(f"pi4-1 cannot train: {reason}") == 1
    switch(rig, "rounds=99", restored)
    train(rig)


def test_a_job_that_became_stronger_cannot_quietly_go_back(toy, tmp_path):
    rig = Rig(toy, tmp_path, *FOUR, patience=np.inf)
    train(rig)
    switch(rig, MASKED, "limits.clip=0")
    train(rig)
    switch(rig, UNMASKED)
    assert "has no secure aggregation" in objections(rig).pop()


def test_less_noise_in_a_task_costs_the_budget_one_round_and_no_more(toy, tmp_path):
    rig = Rig(toy, tmp_path, *FOUR, NOISY, patience=np.inf)
    train(rig)
    assert rig.devices["pi4-0"].state.protection.noise == pytest.approx(rig.status.privacy.noise, rel=1e-5)
    rig.status.privacy.noise /= 2
    switch(rig, "rounds=41")
    assert "has less noise than" in objections(rig).pop()
    assert len(rig.messages("task", "pi4-0")) == 1


def test_tasks_alone_bind_a_gateway_that_announces_nothing(toy, tmp_path):
    def silent(packet, up):
        if packet.kind != Hello.KIND:
            return [packet]
        return [Packet.of(packet.device, structs.replace(Hello.decode(packet.payload), masked=None, cohort=0))]

    rig = Rig(toy, tmp_path, *FOUR, MASKED, patience=np.inf)
    rig.copies = silent
    train(rig)
    train(rig)
    switch(rig, UNMASKED)
    assert "asks for an update with no mask" in objections(rig).pop()


def test_a_lost_greeting_does_not_keep_a_device_out(toy, tmp_path):
    rig = Rig(toy, tmp_path, *FOUR, MASKED, patience=np.inf)
    train(rig)
    switch(rig, UNMASKED)
    objections(rig)
    until = rig.now + 100
    rig.copies = lambda packet, up: [] if packet.kind == Hello.KIND and rig.now < until else [packet]
    switch(rig, MASKED)
    train(rig)


@pytest.mark.parametrize(
    ("change", "exposed"),
    [
        ({}, "an update"),
        ({"kind": "measure", "measure": "large"}, "norm statistics"),
        ({"kind": "poll", "measure": "large"}, "norm statistics"),
        ({"kind": "evaluate", "samples": 9}, "activation ranges"),
        ({"kind": "evaluate", "classes": True}, "its scores by class"),
        ({"kind": "keep", "classes": True}, "its scores by class"),
        ({"kind": "evaluate", "survey": True}, "a summary of its inputs"),
        ({"model": "front", "masked": 1.0}, "activations and labels"),
    ],
)
def test_no_task_reveals_what_masks_hide_whatever_the_greeting_says(change, exposed):
    greeting = structs.replace(GREETING, masked=True)
    objection = Consent().objection_to_task(Protection(masked=True), greeting, structs.replace(TASK, **change))
    assert f"asks for {exposed} with no mask" in objection


@pytest.mark.parametrize(
    "change",
    [
        *({"kind": kind} for kind in ("measure", "evaluate", "poll")),
        *({name: True} for name in ("mask_rows", "means", "survey")),
        *({name: 0} for name in ("noise", "bound", "quiet")),
        {"kind": "keep", "holdout": 0.1},
        {"measure": "large"},
        {"feedback": 1.0},
        {"screen": "device"},
        {"count_noise": 0.01},
    ],
)
def test_no_task_reveals_what_noise_covers_whatever_the_greeting_says(change):
    greeting = structs.replace(GREETING, epsilon=8, delta=1e-5)
    remembered = Protection.parse("noise=2")
    task = structs.replace(TASK, noise=2.0, bound=1.0, quiet=True)
    assert Consent().objection_to_task(remembered, greeting, task) is None
    assert "noise" in Consent().objection_to_task(remembered, greeting, structs.replace(task, **change))


def test_an_allowance_goes_no_further_than_it_says_and_never_below_a_requirement():
    remembered = Protection.parse("masking=10,epsilon=8")
    smaller = structs.replace(GREETING, masked=True, cohort=5, epsilon=8, delta=1e-5)
    words = Consent().objection_to_job(remembered, smaller).partition("--allow ")[2]
    allowing = Consent.stated(allow=words)
    assert allowing.objection_to_job(remembered, smaller) is None
    assert str(allowing.after_greeting(remembered, smaller)) == words == "masking=5,epsilon=8,delta=1e-05"
    for change in ({"cohort": 4}, {"masked": False}, {"epsilon": 9}, {"epsilon": None}):
        assert allowing.objection_to_job(remembered, structs.replace(smaller, **change))
    assert "--require masking" in Consent.stated("masking", "none").objection_to_job(remembered, GREETING)


def test_a_job_that_is_declined_leaves_no_mark():
    remembered = Protection.parse("masking")
    assert Consent().after_greeting(remembered, structs.replace(GREETING, epsilon=1, delta=1e-5)) == remembered


@pytest.mark.parametrize("text", ["", "masks", "none,masking", "masking=2.5", "noise=0", "epsilon", "epsilon=nan"])
def test_a_mistyped_protection_is_refused(text):
    with pytest.raises(UsageError, match="is no protection; write none, or"):
        Protection.parse(text)


def test_an_update_from_before_a_requirement_is_not_sent(toy, tmp_path):
    rig = Rig(toy, tmp_path, *FOUR)
    device = rig.devices["pi4-0"]
    rig.run_until(lambda: device.state.pending)
    pull = Pull(blob=device.state.pending.result.upload, size=1024)
    for require, is_sent in ((None, True), ("masking", False)):
        agent = Agent("pi4-0", device.hardware, device.worker.data, device.state, consent=Consent.stated(require))
        agent.handle(Packet.of("pi4-0", rig.messages("hello")[-1]), 0)
        assert bool(agent.handle(Packet.of("pi4-0", pull), 0)) == is_sent


def test_real_agents_remember_over_a_restart_until_less_is_allowed(toy, tmp_path):
    def reasons(site):
        devices = read_status(site.state).devices.values()
        return [device.reason for device in devices if "it declines" in (device.reason or "")]

    quick = ("round.report_every=0.2", "train.steps=1")
    with closing(Embedded()) as server:
        with Site(toy, tmp_path) as site:
            broker = site.broker(server.url, 3, *quick, "rounds=1", MASKED)
            for index in range(3):
                site.device(server.url, index)
            assert broker.result(60).rounds == 1
        with Site(toy, tmp_path) as site:
            site.state = tmp_path / "another gateway"
            broker = site.broker(server.url, 2, *quick, "rounds=1", "round.quorum=1")
            site.device(server.url, 0)
            site.device(server.url, 3, require="masking")
            wait_for(lambda: len(reasons(site)) == 2)
            assert sorted(reason.split(" --")[-1] for reason in reasons(site)) == ["allow none", "require masking"]
            assert "--allow none" in list(doctor(server.url, "d1", state=tmp_path / "d1"))[-1].detail
            site.device(server.url, 1, allow="none")
            updates = {name: device.updates for name, device in broker.result(60).devices.items()}
    assert updates == {"d0": 0, "d1": 1, "d3": 0}
    assert [str(remembered_protection(tmp_path / name)) for name in ("d0", "d1")] == ["masking=3", "none"]


def test_a_state_in_format_1_opens_whole_and_then_remembers(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats/1/device", tmp_path / "device")

    def stored():
        with closing(sqlite3.connect(folder / "agent.db")) as database:
            rows = dict(database.execute("SELECT name, value FROM state"))
            return database.execute("PRAGMA user_version").fetchone()[0], rows

    version, before = stored()
    with closing(AgentStore(folder)) as store:
        state = store.load()
        assert (version, stored()[0], state.protection) == (1, 3, Protection())
        assert store.models_held() and store.cache.names("blob.")
        store.save(replace(state, protection=Protection(masked=True)))
    with closing(AgentStore(folder)) as store:
        state = store.load()
    assert state.in_run("another").protection.masked
    assert (state.run, state.last, state.pending.upload) == (before["run"], before["last"], before["upload"])
    for name, residual in (("residual", state.residual), ("pending_residual", state.pending.residual)):
        assert list(zip(residual.coordinates, residual.values, strict=True)) == list(iter_unpack("<If", before[name]))
