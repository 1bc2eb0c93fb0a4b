from contextlib import closing
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from support.projects import TRAINED_ONLY, fleet
from support.virtual import Rig
from tierfed import UsageError
from tierfed.compression import codec
from tierfed.protocol import upload
from tierfed.protocol.events import Packet
from tierfed.protocol.messages import Task
from tierfed_agent.storage.database import AgentStore
from tierfed_agent.storage.state import Keep
from tierfed_agent.tasks.train import sgd
from tierfed_emulator import BOARDS

ONE = (fleet("board='pi4'"), "round.devices=1", "train.steps=3", "slicing.finish=0", *TRAINED_ONLY)


def spy_on_training(device):
    changes = []

    def trainer(context):
        trained = sgd(context)
        changes.append(trained.weights - context.weights)
        return trained

    device.worker = replace(device.worker, trainer=trainer)
    return changes


@pytest.mark.parametrize("lost", [None, "verdict"])
def test_what_was_trained_is_either_in_the_model_or_still_owed(project, tmp_path, lost):
    rig = Rig(project, tmp_path, *ONE, "rounds=5", "compress.bits=2")
    rig.copies = lambda packet, up: [packet] * (packet.kind != lost)
    device = rig.devices["pi4-0"]
    first = rig.state.weights
    changes = spy_on_training(device)
    rig.finish()
    owed = device.state.residual.values
    assert np.abs(owed).max() > 1e-3
    np.testing.assert_allclose(rig.state.weights - first + owed, np.sum(changes, axis=0), atol=1e-6)


def test_an_update_that_was_not_used_leaves_the_residual_alone(project, tmp_path):
    rig = Rig(project, tmp_path, fleet("board='pi4',count=2"), "round.quorum=2", "train.steps=3")
    rig.run_until(lambda: rig.status.rounds == 1 and not rig.devices["pi4-0"].state.pending)
    before = rig.devices["pi4-0"].state.residual.values.copy()
    rig.copies = lambda packet, up: [packet] * (packet.device != "pi4-1")
    rig.run_until(lambda: rig.status.rounds_failed and not rig.devices["pi4-0"].state.pending)
    assert before.any()
    assert np.array_equal(rig.devices["pi4-0"].state.residual.values, before)
    assert rig.messages("verdict", "pi4-0")[-1].reason == "the round had no quorum"


def test_an_agents_state_survives_a_restart(project, tmp_path):
    rig = Rig(project, tmp_path / "gateway", *ONE)
    device = rig.devices["pi4-0"]
    rig.run_until(lambda: rig.status.rounds == 2)
    with closing(AgentStore(tmp_path)) as store:
        store.save(device.state)
        with pytest.raises(UsageError, match="another agent"):
            AgentStore(tmp_path)
    with closing(AgentStore(tmp_path)) as store:
        loaded = store.load()
    assert (loaded.run, loaded.pending.upload) == (device.state.run, device.state.pending.upload)
    for used in (False, True):
        assert np.array_equal(loaded.settled(used).residual.values, device.state.settled(used).residual.values)


def test_rows_of_absent_labels_take_none_of_the_budget(project, tmp_path):
    rig = Rig(
        project, tmp_path, fleet("board='pi4',count=4"), "data.split=labels:1", "train.weight_decay=0.5", *TRAINED_ONLY
    )
    device = rig.devices["pi4-0"]
    rig.run_until(lambda: device.state.pending)
    sections = upload.unpack(device.state.pending.upload)
    absent = ~upload.decode_labels(sections["labels"], 4)
    sent = codec.decode(sections["update"], project.model.parameters).dense()
    for vector in (sent, device.state.pending.residual.values):
        assert absent.sum() == 3
        assert vector.any()
        assert not vector[-132:-4].reshape(4, 32)[absent].any()
        assert not vector[-4:][absent].any()


def test_training_stops_at_the_reserve_and_the_work_so_far_counts(project, tmp_path):
    boards = {"cell": replace(BOARDS["esp32"], battery_wh=0.001, idle_watts=0, radio_watts=0)}
    rig = Rig(
        project, tmp_path, fleet("board='cell',battery=0.5,cost=3"), "train.epochs=9", *TRAINED_ONLY, boards=boards
    )
    status = rig.finish()
    (result,) = rig.messages("result")
    assert result.stopped == "the battery reached the reserve"
    assert status.devices["cell-0"].updates == 1
    assert 0.2 <= rig.devices["cell-0"].hardware.battery() < 0.22
    assert status.phase == "failed"
    assert "reserve" in status.note


def test_a_diverged_update_is_never_sent(project, tmp_path):
    status = Rig(project, tmp_path, *ONE, "train.lr=1e30", "train.clip=0").finish()
    assert (status.rounds, status.traffic.updates) == (0, 0)
    assert "diverged; lower train.lr" in status.note


@pytest.mark.parametrize("change", [{"kind": "dance"}, {"slice": "spiral"}, {"tier": "huge"}, {"size": 10**9}])
def test_a_task_that_it_cannot_do_is_declined(project, tmp_path, change):
    rig = Rig(project, tmp_path, *ONE, "rounds=1")

    def alter_first(packet, up):
        if packet.kind == "task" and len(rig.messages("task")) == 1:
            return [Packet.of(packet.device, msgspec.structs.replace(Task.decode(packet.payload), **change))]
        return [packet]

    rig.copies = alter_first
    status = rig.finish()
    assert (status.rounds, status.rounds_failed, len(rig.messages("decline"))) == (1, 1, 1)


def test_a_large_model_is_put_together_only_between_tasks(project, tmp_path, monkeypatch):
    monkeypatch.setattr("tierfed_agent.client.model_download.MOST_BESIDE_A_TASK", 100)
    rig = Rig(project, tmp_path, *ONE, "rounds=2", "forever=true")
    device = rig.devices["pi4-0"]
    waited = []
    kept = []

    def handle(event, now, handle=device.handle):
        actions = handle(event, now)
        waited.append(device._models.is_waiting)
        kept.extend(device._meter for action in actions if isinstance(action, Keep))
        return actions

    device.handle = handle
    device.hardware.board = replace(device.hardware.board, speed=1e6)
    rig.run_until(lambda: kept or rig.status.rounds > 8)
    assert any(waited) and kept == [None]
