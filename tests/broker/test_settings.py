"""Settings persist until they are changed, each change is shown, and a switch or a rollback can be undone."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from support.projects import fleet
from support.sockets import Site, tierfed, wait_for
from support.virtual import Rig
from tierfed import Bundle, UsageError
from tierfed.catalog import Catalog
from tierfed.digests import digest
from tierfed.protocol.events import Packet, Tick
from tierfed.protocol.messages import Report
from tierfed_broker import Options, control, publish, read_status
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.orders import Backup, Exclude, Rollback, Switch
from tierfed_broker.state.database import read_state
from tierfed_release import release

FOREVER = (fleet("board='pi4',count=2"), "forever=true", "rounds=2", "slicing.finish=0", "versions.tolerance=1")


def start(bundle, folder, *settings):
    """Start and stop a gateway. Return its job, and the changes that the start made."""
    with closing(Gateway(bundle, folder, Options(settings=settings))) as gateway:
        return gateway.bundle.job, [str(change) for change in gateway.run.changes_at_start]


def another_model(toy, folder, *settings):
    bundle = toy.bundle("name=other", *settings)
    replace(bundle, weights={"main": bundle.weights["main"] / 2}).save(folder)
    return str(folder)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_restart_changes_only_what_is_new_in_its_command(toy, tmp_path):
    start(toy.exported, tmp_path, "train.lr=0.2", "forever=true")
    said = control(tmp_path, Switch(settings=("train.lr=0.3", "round.devices=4")))
    assert said.splitlines()[1:3] == ["Changed train.lr: 0.2 -> 0.3", "Changed round.devices: 10 -> 4"]
    job, changes = start(toy.exported, tmp_path, "train.lr=0.2", "forever=true", "train.batch=8")
    assert (job.train.lr, job.round.devices, changes) == (0.3, 4, ["train.batch: 16 -> 8"])
    assert start(toy.exported, tmp_path) == start(None, tmp_path) == (job, [])
    assert start(None, tmp_path, "train.lr=0.4")[1] == ["train.lr: 0.3 -> 0.4"]
    assert start(toy.exported.with_settings(["train.lr=0.2"]), tmp_path)[1] == ["train.lr: 0.4 -> 0.2"]
    changes = read_status(tmp_path).settings.changes
    assert [change.by for change in changes] == 2 * ["an order"] + 3 * ["a restart"]


def test_a_new_table_in_a_command_keeps_the_keys_that_follow_it(toy, tmp_path):
    start(toy.exported, tmp_path, "round={devices=3}", "round.quorum=2")
    assert start(toy.exported, tmp_path, "round={devices=4}", "round.quorum=2")[1] == ["round.devices: 3 -> 4"]


def test_settings_lie_over_a_bundle_that_was_exported_again_until_they_are_dropped(toy, tmp_path):
    start(toy.exported, tmp_path, "forever=true")
    control(tmp_path, Switch(settings=("train.lr=0.3",)))
    job, changes = start(toy.bundle("train.lr=0.5", "rounds=9"), tmp_path)
    assert (job.forever, job.train.lr, changes) == (True, 0.3, ["rounds: 3 -> 9"])
    assert "Changed train.lr: 0.3 -> 0.5" in control(tmp_path, Switch(unset=("train.lr",)))
    with pytest.raises(UsageError, match="no setting to drop; those in force are: forever=true"):
        control(tmp_path, Switch(unset=("train.lr",)))


@pytest.mark.parametrize("same_model", [True, False])
def test_settings_outlive_a_switch_of_bundle_and_the_restart_after_it(toy, tmp_path, same_model):
    state = tmp_path / "state"
    start(toy.exported.with_settings(["forever=true"]), state)
    control(state, Switch(settings=("train.lr=0.3",)))
    if same_model:
        toy.bundle("name=other", "rounds=9").save(tmp_path / "other")
    else:
        another_model(toy, tmp_path / "other", "rounds=9")
    assert control(state, Switch(str(tmp_path / "other"))).splitlines()[1:] == [
        'Changed name: "toy" -> "other"',
        "Changed rounds: 3 -> 9",
        "Set over the bundle's job: forever=true, train.lr=0.3",
    ]
    job, changes = start(toy.exported, state, "forever=true", "train.batch=8")
    assert (job.name, job.forever, job.train.lr, changes) == ("other", True, 0.3, ["train.batch: 16 -> 8"])


def test_a_kept_setting_that_a_bundle_cannot_take_is_named_and_nothing_changes(toy, tmp_path):
    state = tmp_path / "state"
    start(toy.exported, state, "forever=true")
    other = another_model(toy, tmp_path / "other", "target=0.9")
    with pytest.raises(UsageError, match=r"kept from before: forever=true.*--unset"):
        control(state, Switch(other))
    assert (read_status(state).name, read_status(state).settings.changes) == ("toy", [])
    assert "Changed forever: true -> false" in control(state, Switch(other, unset=("forever",)))


def test_settings_outlive_a_restored_version_and_a_damaged_bundle(toy, tmp_path):
    rig = Rig(toy, tmp_path, *FOREVER)
    rig.run_until(lambda: rig.status.versions)
    rig.order(Switch(settings=("train.lr=0.3",)))
    rig.gateway.close()
    shutil.copy(next((tmp_path / "versions").iterdir()), tmp_path / "gateway.db")
    assert start(rig.bundle, tmp_path)[0].train.lr == 0.3
    (tmp_path / "bundle/bundle.json").write_text("junk")
    assert start(rig.bundle, tmp_path)[0].train.lr == 0.3


def as_format_1(folder, launched_with):
    """Strip a state of what format 2 added. Its fingerprint then covers the command's settings."""
    manifest = json.loads((folder / "bundle/bundle.json").read_text())
    old = {key: value for key, value in manifest.items() if key not in ("written", "exported")}
    (folder / "bundle/bundle.json").write_text(json.dumps(old | {"format": 1}))
    with closing(sqlite3.connect(folder / "gateway.db")) as database, database:
        summary = json.loads(database.execute("SELECT contents FROM parts WHERE name = 'summary'").fetchone()[0])
        del summary["settings"]
        job = launched_with.job.model_dump_json(exclude_defaults=True)
        summary["launched"] = digest(f"{summary['bundle']}{job}".encode())
        contents = json.dumps(summary).encode()
        database.execute("REPLACE INTO parts VALUES ('summary', ?, ?)", (digest(contents), contents))
        database.execute("PRAGMA user_version = 1")


@pytest.mark.parametrize("more", [(), ("train.batch=8",)])
def test_the_orders_in_a_state_of_format_1_persist_too(toy, tmp_path, more):
    state = tmp_path / "state"
    start(toy.exported, state, "forever=true")
    control(state, Switch(settings=("train.lr=0.3", "slicing.finish=0.5")))
    as_format_1(state, toy.exported.with_settings(["forever=true"]))
    assert start(toy.exported, state, "forever=true", *more)[1] == ["train.batch: 16 -> 8"] * len(more)
    control(state, Switch(another_model(toy, tmp_path / "other")))
    job = Bundle.load(state / "bundle").job
    assert (job.forever, job.train.lr, job.slicing.finish) == (True, 0.3, 0.5)


def test_the_commands_and_the_log_show_old_and_new_values(toy, tmp_path):
    with Site(toy, tmp_path) as site:
        start(Bundle.load(toy.folder / "bundle"), site.state, "rounds=5")
        site.broker_process("--listen", "127.0.0.1:0", "--set", "train.lr=0.2")
        said = tierfed("control", site.state, "switch", "--unset", "rounds").stdout
        log = tmp_path / "processes.log"
        wait_for(lambda: "Changed rounds: 5 -> 3" in log.read_text())
        assert "Changed rounds: 5 -> 3" in said and "Changed train.lr: 0.1 -> 0.2" in log.read_text()
        assert "Changed train.lr: 0.1 -> 0.2\nChanged rounds: 5 -> 3" in tierfed("status", site.state).stdout


@pytest.fixture
def rig(toy, tmp_path):
    rig = Rig(toy, tmp_path / "state", *FOREVER, test=False)
    rig.run_until(lambda: len(rig.status.versions) == 2 and rig.status.rounds == 5)
    with closing(rig.gateway):
        yield rig


def order(rig, given):
    said = rig.order(given)
    rig._feed_gateway(Tick())
    return said


def test_a_switch_keeps_the_models_and_switching_back_loses_nothing(toy, rig, tmp_path):
    folder = rig.gateway.folder
    rig.bundle.save(tmp_path / "first")
    release(folder, tmp_path / "release", formats=["onnx"])
    publish(tmp_path / "release", folder)
    order(rig, Switch(settings=("train.lr=0.3",)))
    before = read_state(folder)
    files = {name: files_in(folder / name) for name in ("models", "versions", "published")}

    order(rig, Switch(another_model(toy, tmp_path / "other", *FOREVER), ("train.lr=0.01",)))
    assert files_in(folder / "models") == files["models"]
    rig.run_until(lambda: rig.gateway.status.versions)
    assert Catalog.load(folder / "models").run == rig.gateway.status.run != before.record.run
    order(rig, Exclude("pi4-1"))

    said = order(rig, Switch(str(tmp_path / "first")))
    assert said.startswith("toy goes on from round 5") and "Changed train.lr: 0.01 -> 0.3" in said
    after = read_state(folder)
    assert {name: files_in(folder / name) for name in files} == files
    np.testing.assert_equal(after.arrays(), before.arrays())
    for part in ("token", "rounds", "history", "versions", "tiers", "accuracy"):
        assert msgspec.to_builtins(getattr(after.record, part)) == msgspec.to_builtins(getattr(before.record, part))
    assert [read_status(run).name for run in (folder / "earlier").iterdir()] == ["other"]
    rig.run_until(lambda: rig.gateway.status.rounds == 6)
    assert rig.gateway.status.history[-1].devices == ["pi4-0"]
    assert order(rig, Rollback(2)) == "Rolled back to round 2"


def test_a_rollback_can_be_undone(rig):
    folder = rig.gateway.folder
    models = files_in(folder / "models")
    tiers = msgspec.to_builtins(rig.status.versions[-1].tiers)
    order(rig, Rollback(2))
    assert {file.round for file in Catalog.load(folder / "models").files} == {2}
    order(rig, Rollback(4))
    assert files_in(folder / "models") == models
    assert msgspec.to_builtins(read_status(folder).versions[-1].tiers) == tiers


def test_an_order_to_a_stopped_gateway_leaves_a_failed_job_failed(toy, tmp_path):
    failed = Rig(toy, tmp_path / "state", fleet("board='pi4',count=2"), "round.quorum=3").finish()
    control(tmp_path / "state", Backup(str(tmp_path / "backup")))
    status = read_status(tmp_path / "state")
    assert (status.phase, status.note) == ("failed", failed.note)


@pytest.mark.parametrize("settings", [(), ("privacy={epsilon=99,noise_on='device'}",)])
def test_a_device_that_joins_after_the_first_round_is_in_the_next_save(toy, tmp_path, settings):
    rig = Rig(toy, tmp_path, fleet("board='pi4',count=2"), "rounds=9", *settings)
    rig.run_until(lambda: rig.status.rounds == 1)
    list(rig.gateway.handle(Packet.of("late", Report()), rig.now))
    rig.run_until(lambda: rig.status.rounds == 2)
    rig.gateway.close()
    assert control(tmp_path, Exclude("late")) == "late is excluded"
