"""The C client in gradient rounds, with one class on each device."""

from contextlib import closing

import numpy as np

from support.microcontrollers import holding, predicts_as_onnx, with_arena
from support.projects import fleet
from support.sockets import Mosquitto, Site
from support.virtual import Rig
from tierfed.heads import arena
from tierfed.heads.layout import HeadLayout
from tierfed_broker import read_status
from tierfed_emulator.emulation import join

SKEWED = ("data.split=labels:1", "round.devices=4", "slicing.finish=0")


def test_boards_with_no_byte_to_spare_learn_beside_an_agent(project, tmp_path):
    tier = project.model.tier("small")
    layout = HeadLayout.of(project.model, tier)
    size = max(tier.arena(2), arena.gradient_arena(tier, layout), arena.features_arena(tier, layout))
    keys = (fleet("board='mcu',client='native',count=3", "board='pi4',tier='small'"), *SKEWED, "rounds=8")
    rig = Rig(project, tmp_path, *keys, **holding(project, slice(300), *keys, boards=with_arena(size)))
    status = rig.finish()
    assert all(len(np.unique(device.data.y)) == 1 for device in rig.devices.values())
    assert (status.gradient_rounds, status.refused, rig.messages("decline")) == (True, 0, [])
    assert [len(entry.devices) for entry in status.history] == [4] * 8
    assert status.history[-1].loss < 0.7 * status.history[0].loss
    assert status.accuracy["small"] > 0.9
    assert not status.tiers["small"].missing_classes
    predicts_as_onnx(rig, tmp_path, "small", project.test.x[:3])


def test_a_board_sums_a_tier_that_it_cannot_train_if_its_arena_has_the_very_bytes(project, tmp_path):
    tier = project.model.tier("large")
    size = arena.features_arena(tier, HeadLayout.of(project.model, tier))
    assert size < tier.arena(2)
    boards = with_arena(size) | {"short": with_arena(size - 4)["mcu"]}
    entries = fleet("board='mcu',client='native'", "board='short',client='native'", "board='pi4',count=2")
    keys = (entries, *SKEWED, "rounds=1")
    rig = Rig(project, tmp_path, *keys, **holding(project, slice(100), *keys, boards=boards))
    assert (rig.finish().refused, rig.messages("decline")) == (0, [])
    for name, is_asked in (("mcu-0", True), ("short-0", False)):
        assert any(task.features and task.tier == "large" for task in rig.messages("task", name)) == is_asked


def test_boards_move_the_weights_as_agents_do(project, tmp_path):
    """Each device has so few samples that it takes them all, and so the order of its shuffle makes no difference."""
    exact = ("rounds=2", "data.holdout=0", "compress.density=1", "compress.bits=32", "compress.download_bits=32")
    moves = []
    for client in ("agent", "native"):
        keys = (fleet(f"board='mcu',client='{client}',tier='small',count=4"), *SKEWED, *exact)
        rig = Rig(project, tmp_path / client, *keys, **holding(project, slice(100), *keys))
        assert rig.finish().gradient_rounds
        moves.append(rig.state.weights - project.exported.weights["main"])
    assert np.linalg.norm(moves[1] - moves[0]) < 0.02 * np.linalg.norm(moves[0])


def test_both_chips_take_a_gradient_round_in_qemu(project, tmp_path):
    rows = np.concatenate([np.flatnonzero(project.train.y == label)[:12] for label in range(4)])
    np.savez(tmp_path / "few.npz", x=project.train.x[rows], y=project.train.y[rows])
    entries = fleet("board='stm32f4',client='qemu',tier='small'", "board='nrf51',client='qemu'", "board='pi4',count=2")
    keys = (entries, f"data.train='{tmp_path}/few.npz'", *SKEWED, "rounds=1", "train.refit=false")
    with closing(Mosquitto(tmp_path)) as server, Site(project, tmp_path) as site:
        running = site.broker(server.url, 4, *keys)
        join(project.bundle(*keys).job, server.url)
        running.result(60)
    status = read_status(site.state)
    assert (status.gradient_rounds, status.refused, len(status.history[0].devices)) == (True, 0, 4)
    assert [device.error for device in status.devices.values()] == [None] * 4
