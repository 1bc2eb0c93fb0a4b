"""The C client and what goes wrong in the field: long packets, wild readings, power cuts and damaged bytes."""

from dataclasses import replace

import numpy as np
import pytest

from support import probe
from support.failing_flash import Flash
from support.microcontrollers import ALONE, ROOMY, holding, native, predicts_as_onnx, with_arena
from support.projects import Project
from support.virtual import Rig
from tierfed.boards import BOARDS
from tierfed.data import Dataset
from tierfed.digests import describe
from tierfed.errors import RunError
from tierfed.protocol.events import Connected, Packet
from tierfed.protocol.messages import Hello, Offer, Pull
from tierfed.protocol.transfer import serve
from tierfed.submodels import layer_table
from tierfed_emulator.fleet import build_fleet

LOSSLESS = ("compress.density=1", "compress.bits=32")
DENSE = ("model.build='tierfed_export.zoo:mlp'", "model.args={hidden=[40]}", "tiers={whole=1.0}", native())


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """A model of 31 KB."""
    return Project(tmp_path_factory.mktemp("dense"), *DENSE)


@pytest.mark.parametrize("length", [127, 128, 16_383, 16_384])
@pytest.mark.parametrize("up", [False, True])
def test_a_30_kb_model_passes_the_buffer_in_packets_of_any_length(dense, tmp_path, length, up):
    overhead = 2 + len(f"tierfed/v1/{'up' if up else 'down'}/mcu-0/chunk") + 2
    rig = Rig(
        dense, tmp_path, *ALONE, *LOSSLESS, "rounds=1", "train.steps=40", boards=ROOMY, chunk=length - overhead - 12
    )
    status = rig.finish()
    assert status.traffic.updates > 30_000
    assert (status.devices["mcu-0"].updates, status.refused) == (1, 0)
    assert length in {overhead + len(packet.payload) for packet, way in rig.sent if way == up}
    predicts_as_onnx(rig, tmp_path, "whole", dense.test.x[:3])


def test_unscaled_readings_near_a_million_are_reported_as_divergence_with_no_upload(dense, tmp_path):
    keys = (*ALONE, "train.clip=0")
    rig = Rig(dense, tmp_path, *keys, **holding(dense, slice(64), *keys, x=1e6 + 1e4 * dense.train.x[:64]))
    assert rig.finish().phase == "failed"
    assert "training diverged" in rig.status.devices["mcu-0"].error
    counts = {task.id for task in rig.messages("task") if task.kind == "count"}
    assert {result.task for result in rig.messages("result")} == counts
    np.testing.assert_array_equal(rig.state.weights, dense.exported.weights["main"])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [((9, 3, 64), 4, "not one of the job's classes"), ((9, 3, 60), 0, "do not have the model's shape")],
)
def test_samples_that_do_not_suit_the_job_are_named(dense, tmp_path, x, y, message):
    devices = build_fleet(dense.exported.job, Dataset(np.ones(x, np.float32), np.full(9, y)), ROOMY)
    assert message in Rig(dense, tmp_path, *ALONE, devices=devices, patience=5).finish().devices["mcu-0"].error


class Handing:
    """One board, and a gateway that only hands it models of the small tier."""

    def __init__(self, project, flash):
        (self.device,) = build_fleet(project.bundle(native()).job, project.train, with_arena(30_000))
        self.device.storage = flash
        self._project = project
        self.boot()

    def boot(self):
        self.device.reboot()
        self.device.handle(Connected(), 0)
        self._send(Hello(run="run", card="0" * 16, size=1, chunk=1024, every=30))

    def _send(self, message):
        return self.device.handle(Packet.of("mcu-0", message), 0)

    def hand(self, number):
        """A model whose every logit is that number."""
        tier = self._project.model.tier("small")
        weights = np.concatenate([np.zeros(tier.parameters - 4), [number] * 4])
        contents = self._project.exported.graphs[tier.table.blob.digest]
        model = layer_table.model_blob(contents, number, np.ones((2, tier.norm_channels)), weights)[:]
        sent = self._send(Offer(catalog=describe(model).digest, size=len(model)))
        for pull in (Pull.decode(packet.payload) for packet in sent if packet.kind == "pull"):
            for chunk in serve(model, pull, 1024):
                sent += self._send(chunk)

    def number(self):
        return self.device.client.predict(self._project.test.x[0])[0]


def test_a_power_cut_at_any_moment_leaves_the_old_model_or_the_new(project):
    found = []
    while 3 not in found:
        board = Handing(project, flash := Flash())
        board.hand(1)
        board.hand(2)
        flash.left = len(found)
        board.hand(3)
        flash.left = np.inf
        board.boot()
        found.append(board.number())
        board.hand(4)
        board.boot()
        assert board.number() == 4
    assert found == [2] * (len(found) - 1) + [3]
    assert len(found) > 50


@pytest.mark.parametrize("flash", [None, Flash(256)])
def test_with_no_room_in_storage_the_model_lasts_until_a_restart(project, flash):
    board = Handing(project, flash)
    board.hand(7)
    assert board.number() == 7
    board.boot()
    with pytest.raises(RunError, match="no model"):
        board.number()


def test_a_job_stays_within_its_arena_however_its_bytes_are_cut_or_damaged(project, tmp_path):
    """It is replayed under the sanitizers, with no byte to spare."""
    size = project.model.tier("small").arena(8, 1)
    keys = (native(), *ALONE, "rounds=2", "data.holdout=0.2")
    rows = slice(20)
    boards = {"mcu": replace(BOARDS["esp32"], memory=size)}
    rig = Rig(project, tmp_path, *keys, **holding(project, rows, *keys, boards=boards))
    said = probe.replayed(rig, size, 150)
    uploads = [packet.payload for packet, up in rig.sent if up and packet.kind == "chunk"]
    assert {task.kind for task in rig.messages("task")} == {"count", "train", "measure", "sum", "evaluate"}
    assert len(uploads) == len(rig.messages("task"))
    assert [packet.payload for packet in said if packet.kind == "chunk"] == uploads


def test_a_board_predicts_while_it_trains_and_trains_no_differently(project, tmp_path):
    keys = (native(), *ALONE)
    ends = []
    for asking in (False, True):
        board = Handing(project, Flash())
        board.hand(5)
        board.device.reboot()
        rig = Rig(project, tmp_path / str(asking), *keys, devices=[board.device])
        while not rig.gateway.coordinator.ended:
            rig.step()
            assert not asking or board.number() == 5
        rig.finish()
        ends.append(rig.state.weights)
    np.testing.assert_array_equal(*ends)
