"""The C client in whole jobs, on the virtual clock."""

import json
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from support.microcontrollers import ALONE, QUICK, ROOMY, holding, native, predicts_as_onnx, with_arena
from support.projects import fleet
from support.virtual import Rig
from tierfed.boards import BOARDS
from tierfed.errors import RunError
from tierfed.protocol import upload
from tierfed.protocol.events import Packet
from tierfed.protocol.messages import Task


def training_tasks(rig):
    return [task for task in rig.messages("task") if task.kind == "train"]


def test_a_mixed_fleet_learns_and_its_boards_predict_with_the_result(project, tmp_path):
    mixed = fleet("board='mcu',client='native',count=3,tier='small'", "board='pi4',count=2")
    rig = Rig(project, tmp_path, mixed, "rounds=12", "round.devices=5", boards=with_arena(60_000))
    with pytest.raises(RunError, match="no model has arrived"):
        rig.devices["mcu-0"].client.predict(project.test.x[0])
    status = rig.finish()
    assert min(status.accuracy.values()) > 0.9
    assert status.refused == 0
    assert all(device.updates >= 12 and not device.error for device in status.devices.values())
    assert status.devices["mcu-0"].estimate.speed == pytest.approx(BOARDS["esp32"].speed, rel=0.1)
    predicts_as_onnx(rig, tmp_path, "small", project.test.x[:8])
    with pytest.raises(RunError, match="another number of values"):
        rig.devices["mcu-0"].client.predict(np.zeros(5))


@pytest.mark.parametrize(
    "settings",
    [
        ("compress.density=1", "compress.bits=32", "train.proximal=0.5"),
        ("compress.density=0.1", "compress.bits=32", "compress.download_bits=8", "compress.retain=0.9"),
        ("compress.density=1", "compress.bits=32", "train.momentum=0", "train.clip=0.05", "train.weight_decay=0.1"),
    ],
)
def test_on_whole_batches_it_trains_as_the_agent_does(project, tmp_path, settings):
    """With one batch of all the samples, the order of the shuffle makes no difference. One class is absent."""
    rows = np.flatnonzero(project.train.y != 2)[:24]
    ends = []
    for client in ("agent", "native"):
        keys = (fleet(f"board='mcu',client='{client}',tier='small'"), *ALONE, *settings)
        rig = Rig(project, tmp_path / client, *keys, **holding(project, rows, *keys))
        rig.finish()
        ends.append((rig.state.weights, rig.state.usable["small"].norm, [entry.loss for entry in rig.status.history]))
    assert np.abs(ends[0][0] - project.exported.weights["main"]).max() > 0.005
    for agents, ours in zip(*ends, strict=True):
        np.testing.assert_allclose(ours, agents, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(("batch", "copies"), [(32, 1), (8, 1), (5, 0), (2, 0)])
def test_the_exported_arena_is_exact(project, tmp_path, batch, copies):
    """The gateway plans up to it, and the client refuses the same task with four bytes fewer."""
    keys = (native("tier='medium'"), *ALONE, "train.lr=0.05", "train.schedule=constant")
    size = project.model.tier("medium").arena(batch, copies)
    rig = Rig(project, tmp_path / "fits", *keys, boards=with_arena(size))
    assert rig.finish().devices["mcu-0"].updates == 3
    task = training_tasks(rig)[0]
    assert (task.batch, task.momentum) == (batch, 0.9 * copies)
    assert task.lr == pytest.approx(0.05 * batch / 32 * (1 if copies else 10), rel=1e-3)

    rig = Rig(project, tmp_path / "boasts", *keys, boards=with_arena(size - 4))
    boast = str(size - 4).encode(), str(size).encode()
    rig.copies = lambda packet, up: [replace(packet, payload=packet.payload.replace(*boast)) if up else packet]
    rig.run_until(lambda: rig.messages("decline"))
    assert rig.messages("decline")[0].reason == "the task does not fit its arena"


def test_a_board_that_nothing_fits_is_told_how_much_it_lacks(project, tmp_path):
    size = project.model.tier("small").arena(2)
    rig = Rig(project, tmp_path, native(), *ALONE, boards=with_arena(size - 1), patience=5)
    assert f"{size - 1:,} bytes are free, and small needs {size:,}" in rig.finish().note
    assert not training_tasks(rig)


def test_it_takes_patches_when_it_has_room_and_the_same_steps_when_it_has_none(project, tmp_path):
    rigs = [
        Rig(project, tmp_path / str(size), native("tier='large'"), *ALONE, boards=with_arena(size))
        for size in (2_000_000, project.model.tier("large").arena(32, 1))
    ]
    roomy, tight = (rig.finish() for rig in rigs)
    assert roomy.traffic.weights < 0.8 * tight.traffic.weights
    np.testing.assert_array_equal(rigs[0].state.weights, rigs[1].state.weights)


def test_methods_that_it_lacks_are_left_out_of_its_tasks(project, tmp_path):
    mixed = fleet("board='mcu',client='native',tier='medium'", "board='pi4',tier='medium'")
    methods = (
        "slicing.units=rolling",
        "compress.codec=ternary",
        "round.devices=2",
        "score.poll=1",
        "round.selection=hetero-select",
    )
    rig = Rig(project, tmp_path, mixed, *QUICK, *methods, boards=ROOMY)
    status = rig.finish()
    assert (status.devices["mcu-0"].updates, status.refused, rig.messages("decline")) == (3, 0, [])
    assert {(task.slice, task.codec) for task in rig.messages("task", "mcu-0")} == {("prefix", "top-k")}
    assert ("rolling", "ternary") in {(task.slice, task.codec) for task in rig.messages("task", "pi4-0")}
    kinds = {task.kind for task in rig.messages("task", "mcu-0")}
    assert kinds == {"count", "train", "poll", "measure", "sum", "evaluate"}


def test_it_scores_on_the_samples_that_it_holds_out(project, tmp_path):
    rig = Rig(project, tmp_path, native("tier='small'"), "round.devices=1", "rounds=4", boards=ROOMY, test=False)
    status = rig.finish()
    tallies = [upload.unpack(chunk.data)[upload.TALLY] for chunk in rig.messages("chunk") if b"tally" in chunk.data]
    held_out = json.loads(tallies[-1])["count"]
    assert held_out < len(project.train) - rig.messages("result")[0].samples <= 2 * held_out
    assert 0.06 < held_out / len(project.train) < 0.14
    outputs = np.array([rig.devices["mcu-0"].client.predict(sample) for sample in project.test.x])
    assert status.accuracy["small"] == pytest.approx((outputs.argmax(1) == project.test.y).mean(), abs=0.1)
    assert status.accuracy["small"] * held_out == pytest.approx(round(status.accuracy["small"] * held_out))


def test_it_stops_at_the_reserve(project, tmp_path):
    board = native("tier='large'", "battery=0.25", "battery_wh=0.005", "cost=3")
    boards = {"mcu": replace(ROOMY["mcu"], idle_watts=0, radio_watts=0)}
    rig = Rig(
        project, tmp_path, board, "round.devices=1", "train.epochs=20", "round.deadline=600", boards=boards, patience=5
    )
    rig.finish()
    assert (
        next(result for result in rig.messages("result") if result.steps).stopped == "the battery reached the reserve"
    )
    assert 0.2 < rig.devices["mcu-0"].hardware.state.lowest < 0.215


def test_lost_and_repeated_messages_change_nothing_but_the_time(project, tmp_path):
    keys = (native("tier='small'"), *ALONE, "round.deadline=3000", "round.report_every=2")
    clean, noisy = (Rig(project, tmp_path / name, *keys, boards=ROOMY, chunk=256) for name in "ab")
    rng = np.random.default_rng(0)
    noisy.copies = lambda packet, up: [packet] * rng.choice([0, 1, 1, 1, 2])
    assert clean.finish().seconds < noisy.finish().seconds
    np.testing.assert_array_equal(noisy.state.weights, clean.state.weights)


def test_it_comes_back_from_crashes_outages_and_sleep(project, tmp_path):
    board = native("count=3", "crashes=0.2", "outages=[20,5]", "awake=['09:00-09:01','09:03-23:00']", "slowdown=30")
    status = Rig(project, tmp_path, board, "rounds=8", "round.devices=3", boards=with_arena(40_000)).finish()
    assert (status.phase, status.rounds) == ("done", 8)
    assert status.seconds > 180


@pytest.mark.parametrize("change", [{"kind": "split"}, {"slice": "rolling"}, {"codec": "qsgd"}, {"table": None}])
def test_a_task_that_it_does_not_know_is_declined(project, tmp_path, change):
    rig = Rig(project, tmp_path, native(), *ALONE, boards=ROOMY)
    rig.copies = lambda packet, up: [
        Packet.of("mcu-0", structs.replace(Task.decode(packet.payload), **change)) if packet.kind == "task" else packet
    ]
    rig.run_until(lambda: rig.messages("decline"))
    assert rig.messages("decline")[0].reason == "the C client cannot do such a task"


def test_a_logs_overlap_is_stated_in_every_task(project, tmp_path, monkeypatch):
    """A window of 32 rows shares some with the next three, which start 10, 20 and 30 rows later."""
    card = structs.replace(project.exported.card, data=structs.replace(project.schema, window=32, stride=10))
    monkeypatch.setattr(project, "exported", replace(project.exported, card=card))
    rig = Rig(project, tmp_path, native("tier='small'"), *ALONE, boards=ROOMY, test=False)
    rig.finish()
    assert {task.overlap for task in rig.messages("task")} == {3}
