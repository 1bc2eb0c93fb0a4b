"""Jobs without end, versions, and an operator's orders, on the virtual clock."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from support.projects import TRAINED_ONLY, fleet
from support.virtual import Rig
from tierfed.bundle import Bundle
from tierfed.catalog import Catalog
from tierfed.errors import UsageError
from tierfed_broker import control, read_status
from tierfed_broker.coordinator.options import Options
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.orders import Backup, Exclude, Include, Pause, Resume, Rollback, Switch
from tierfed_broker.state.database import read_state
from tierfed_broker.status import RoundStatus
from tierfed_emulator.clients.agent import _tampered
from tierfed_export import export
from tierfed_release import release

FOREVER = (fleet("board='pi4',count=3"), "forever=true", "rounds=3", "slicing.finish=0", "versions.keep=3")


def until_version(rig, round):
    rig.run_until(lambda: any(version.round == round for version in rig.gateway.status.versions))


def wait(rig, seconds):
    ends = rig.now + seconds
    rig.run_until(lambda: rig.now > ends)


def offered(folder):
    return {file.tier: file.round for file in Catalog.load(folder / "models").files}


@pytest.fixture
def rig(project, tmp_path):
    rig = Rig(project, tmp_path / "state", *FOREVER, "train.schedule=cosine")
    with closing(rig.gateway):
        yield rig


def test_an_endless_job_restarts_its_schedule_and_keeps_a_bounded_history_of_versions(rig):
    until_version(rig, 15)
    rates = [task.lr for task in rig.messages("task", "pi4-0") if task.kind == "train"]
    assert rates == 5 * [0.05, 0.0375, 0.0125]
    kept = [version.round for version in rig.status.versions]
    assert len(kept) == len(list((rig.gateway.folder / "versions").iterdir())) == 3
    assert (rig.status.rounds_planned, rig.messages("done")) == (18, [])
    assert all(device.model == "large" for device in rig.status.devices.values())


def test_a_worse_model_is_held_back_from_devices_and_release_and_the_good_one_outlives_it(rig, tmp_path):
    rig.order(Switch(settings=TRAINED_ONLY))  # A solved head would make up for the damage.
    until_version(rig, 6)
    folder = rig.gateway.folder
    good = (rig.gateway.folder / "models/large.onnx").read_bytes()
    for device in rig.devices.values():
        object.__setattr__(device.worker, "trainer", lambda context: _tampered(-3, context))
    until_version(rig, 18)
    assert "accuracy" in rig.status.versions[-1].tiers["large"].held_back
    assert (folder / "models/large.onnx").read_bytes() == good
    assert [version.round for version in rig.status.versions] == [3, 6, 18]
    release(folder, tmp_path / "release", formats=["onnx"])
    assert Catalog.load(tmp_path / "release").files[0].round == offered(folder)["large"] == 6


def test_a_rollback_hands_out_the_old_model_trains_on_from_it_and_clears_residuals(rig):
    with pytest.raises(UsageError, match="no version has been promoted"):
        rig.order(Rollback())
    until_version(rig, 3)
    folder = rig.gateway.folder
    weights = rig.state.weights.copy()
    model = (folder / "models/large.onnx").read_bytes()
    until_version(rig, 6)
    rig.run_until(lambda: rig.status.rounds == 7)
    with pytest.raises(UsageError, match="round 3, 6"):
        rig.order(Rollback(5))
    assert rig.order(Rollback()) == "Rolled back to round 3"
    assert np.array_equal(read_state(folder).weights, weights) and (folder / "models/large.onnx").read_bytes() == model
    device = rig.devices["pi4-0"]
    assert len(device.state.residual.values)
    rig.run_until(lambda: device.state.run == rig.record.token)
    assert not len(device.state.residual.values)
    rig.run_until(lambda: rig.status.rounds == 8)
    catalog = rig.gateway.coordinator.messaging.distributor.blobs[rig.status.devices["pi4-0"].report.models]
    assert b'"round":3' in catalog and "withdrawn" in rig.status.versions[1].tiers["large"].held_back


def test_pause_lets_the_round_end_and_exclusion_does_not_wait_for_it(rig):
    rig.run_until(lambda: rig.gateway.status.phase == "training")
    assert rig.order(Pause()) == "Pausing once the open round has closed"
    rig.order(Exclude("pi4-1"))
    wait(rig, 500)
    assert (rig.status.phase, rig.status.rounds, rig.status.history[0].devices) == ("paused", 1, ["pi4-0", "pi4-2"])
    rig.order(Resume())
    rig.run_until(lambda: rig.status.rounds == 2)
    rig.order(Include("pi4-1"))
    rig.run_until(lambda: rig.status.rounds == 4)
    assert [len(entry.devices) for entry in rig.status.history[1::2]] == [2, 3]
    with pytest.raises(UsageError, match="did you mean 'pi4-1'"):
        rig.order(Exclude("pi41-1"))


def test_an_exclusion_says_when_it_comes_too_late_for_the_open_round(rig):
    rig.run_until(lambda: any(result.steps for result in rig.messages("result")))
    rig.run_until(lambda: rig.gateway.coordinator._round.accepted)
    (name,) = rig.gateway.coordinator._round.accepted
    assert rig.order(Exclude(name)) == f"{name} is excluded, but the open round has taken its upload already"
    rig.run_until(lambda: rig.status.rounds == 2)
    assert [name in entry.devices for entry in rig.status.history] == [True, False]


def test_orders_to_a_stopped_broker_hold_when_it_starts(project, rig):
    until_version(rig, 6)
    rig.gateway.close()
    folder = rig.gateway.folder
    for order in (Pause(), Exclude("pi4-2"), Switch(settings=("train.lr=0.01",)), Rollback(3)):
        control(folder, order)
    assert offered(folder)["large"] == 3
    with closing(Gateway(rig.bundle, folder, Options())) as again:
        assert (again.status.phase, again.status.devices["pi4-2"].excluded) == ("paused", True)
        assert again.bundle.job.train.lr == 0.01
    with closing(Gateway(rig.bundle.with_settings(["train.lr=0.2"]), folder, Options())) as again:
        assert again.bundle.job.train.lr == Bundle.load(folder / "bundle").job.train.lr == 0.2


def test_a_backup_runs_as_a_new_era(rig, tmp_path):
    until_version(rig, 6)
    rig.order(Backup(str(tmp_path / "backup")))
    with pytest.raises(UsageError, match="is not empty"):
        rig.order(Backup(str(tmp_path / "backup")))
    weights = rig.state.weights
    token = rig.record.token
    rig.gateway.close()
    shutil.rmtree(rig.gateway.folder)
    with closing(Gateway(None, tmp_path / "backup", Options())) as restored:
        assert np.array_equal(restored.state.weights, weights)
        assert (restored.status.rounds, len(restored.status.devices)) == (6, 3) and restored.record.token != token
        assert restored.execute(Rollback(), 0)[0] == "Rolled back to round 3"


def test_a_switch_to_another_model_needs_nothing_of_the_devices_and_keeps_the_old_run(project, tmp_path):
    rig = Rig(project, tmp_path / "state", *FOREVER, test=False)
    job = project.bundle(fleet("board='pi4',count=3"), "rounds=2").job
    export(job.model_copy(update={"name": "second", "tiers": {"only": 0.25}})).save(tmp_path / "second")
    until_version(rig, 3)
    rig.order(Exclude("pi4-0"))
    with pytest.raises(UsageError, match="export it again"):
        rig.order(Switch(settings=("seed=5",)))
    rig.order(Switch(str(tmp_path / "second")))
    rig.finish()
    status = read_status(tmp_path / "state")
    (earlier,) = (tmp_path / "state/earlier").iterdir()
    assert (status.name, status.phase, status.history[-1].devices) == ("second", "done", ["pi4-1", "pi4-2"])
    assert sorted(path.name for path in (tmp_path / "state/models").glob("*.onnx")) == ["only.onnx"]
    assert read_status(earlier).rounds == offered(earlier)["large"] == 3
    with closing(Gateway(rig.bundle, tmp_path / "state", Options())) as again:
        assert again.status.name == "second"


def test_a_long_history_is_thinned_from_its_old_end(rig):
    record = rig.record
    record.reached = 7
    blank = dict.fromkeys(("seconds", "bytes_up", "bytes_down", "joules", "loss"), 0)
    for round in range(1, 5001):
        record.add_entry(RoundStatus(round=round, accuracy={}, rmse={}, devices=[], **blank), 100)
    rounds = [entry.round for entry in record.history]
    assert len(rounds) <= 100 and rounds[:2] == [1, 7] and rounds[-50:] == [*range(4951, 5001)]
    assert (record.entry(7).round, record.entry(8)) == (7, None)


def test_rounds_keep_their_interval(project, tmp_path):
    status = Rig(project, tmp_path, "rounds=3", "round.interval=600").finish()
    assert [round(entry.seconds / 600) for entry in status.history] == [0, 1, 2]
