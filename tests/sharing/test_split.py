"""Split learning, with the agent and the C client."""

import itertools
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import tierfed
from support import probe
from support.projects import fleet
from support.sockets import Embedded, Site
from support.toys import Toy
from support.virtual import Rig
from tierfed import UsageError
from tierfed.boards import BOARDS
from tierfed.errors import ProtocolError
from tierfed.protocol.split_learning import Batch
from tierfed_agent import LinuxHardware
from tierfed_export import export

TINY = 24_000
SIZES = BOARDS | {"tiny": replace(BOARDS["pi4"], memory=TINY)}
EXACT = ("rounds=1", "round.devices=1", "compress={density=1,bits=32}", "split.bits=32", "slicing.finish=0")
SKIP = """
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = nn.Linear(32, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)
    def forward(self, x):
        x = self.a(x.flatten(1))
        return self.d(x + self.c(self.b(x).relu()))
def build():
    return Net()
"""


@pytest.fixture(scope="module")
def halved(tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("split"), "model.build=model.py:conv", "split.cut=6")


def trained(project, folder, entry, *settings):
    rig = Rig(project, folder, fleet(entry), *settings, boards=SIZES)
    assert rig.finish().phase == "done", rig.status.note
    return rig


def test_both_halves_take_adams_steps(halved, tmp_path):
    keys = (*EXACT, "train.steps=6", "train.optimizer=adam", "train.lr=0.01", "train.refit=false")
    split = trained(halved, tmp_path / "split", "board='tiny'", *keys)
    whole = Rig(halved, tmp_path / "whole", fleet("board='tiny',tier='small'"), *keys, boards={"tiny": BOARDS["pi4"]})
    whole.finish()
    assert split.status.devices["tiny-0"].split
    moved = np.abs(whole.state.weights - halved.exported.weights["main"])
    # The gradient of a bias before a batch norm is rounding error, which Adam magnifies.
    assert np.mean(np.abs(split.state.weights - whole.state.weights)[moved > 0.01] < 1e-4) > 0.95


@pytest.mark.parametrize("client", ["agent", "native"])
@pytest.mark.parametrize("more", ["train.clip=0.3", "train.proximal=0.1"])
def test_one_device_matches_unsplit_training(halved, tmp_path, client, more):
    keys = (*EXACT, "train.steps=6", "train.lr=0.04", "train.refit=false", more)
    split = trained(halved, tmp_path / "split", f"board='tiny',client='{client}'", *keys)
    name = next(iter(split.devices))
    whole = Rig(
        halved,
        tmp_path / "whole",
        fleet(f"board='tiny',client='{client}',tier='small'"),
        *keys,
        boards={"tiny": BOARDS["pi4"]},
    )
    whole.finish()
    assert split.status.devices[name].split and not whole.status.devices[name].split
    assert np.abs(whole.state.weights - halved.exported.weights["main"]).max() > 0.01
    np.testing.assert_allclose(split.state.weights, whole.state.weights, atol=2e-6)
    np.testing.assert_allclose(split.state.usable["small"].norm, whole.state.usable["small"].norm, rtol=1e-3, atol=1e-4)
    assert split.status.history[0].loss == pytest.approx(whole.status.history[0].loss, rel=1e-3)


def test_split_and_whole_devices_learn_together_through_lost_messages(halved, tmp_path):
    devices = fleet("board='pi4',count=2", "board='tiny',count=2", "board='tiny',client='native',count=2")
    rig = Rig(halved, tmp_path, devices, "rounds=6", "round.devices=6", boards=SIZES, chunk=1100)
    turns = itertools.count()
    rig.copies = lambda packet, up: [packet] * {0: 0, 7: 2}.get(next(turns) % 61, 1)
    status = rig.finish()
    assert [(device.split, device.updates >= 5) for device in status.devices.values()].count((True, True)) == 4
    assert min(status.accuracy.values()) > 0.85


@pytest.mark.parametrize("bits", [8, 32])
def test_the_c_client_stays_within_its_arena_however_the_answers_are_damaged(halved, tmp_path, bits):
    size = halved.exported.card.models["front"].tiers[0].arena(16, 1)
    keys = (*EXACT, "train.steps=3", "train.norm_samples=32", f"split.bits={bits}")
    boards = {"mcu": replace(BOARDS["esp32"], memory=size)}
    rig = Rig(halved, tmp_path, fleet("board='mcu',client='native'"), *keys, boards=boards)
    said = probe.replayed(rig, size, 100)
    notes = [packet.payload for packet, up in rig.sent if up and packet.kind == "note"]
    assert len(notes) == 5
    assert [packet.payload for packet in said if packet.kind == "note"] == notes


def test_activations_are_compressed(halved, tmp_path):
    sizes = [
        trained(
            halved, tmp_path / str(bits), "board='tiny'", *EXACT, f"split.bits={bits}", "train.norm_samples=2"
        ).status.traffic.activations
        for bits in (32, 8, 4)
    ]
    assert sizes[0] > 2.2 * sizes[1] > 2.2 * 1.2 * sizes[2]


def test_a_real_agent_with_too_little_memory(halved, tmp_path):
    with closing(Embedded()) as server, Site(halved, tmp_path) as site:
        broker = site.broker(server.url, 2, "rounds=2")
        site.device(server.url, 0)
        site.device(server.url, 1, hardware=LinuxHardware(memory=TINY))
        status = broker.result(60)
    assert {name: (device.split, device.updates) for name, device in status.devices.items()} == {
        "d0": (False, 2),
        "d1": (True, 2),
    }


def test_export_proposes_the_cut_from_ram_and_link(halved, tmp_path):
    def cut(**figures):
        (tmp_path / "board.toml").write_text(replace(BOARDS["stm32f4"], **figures).to_toml())
        keys = [
            "model.build=model.py:conv",
            "model.args.dropout=0.2",
            "tiers={only=1}",
            f"split.board='{tmp_path}/board.toml'",
        ]
        return export(tierfed.load_job(halved.job_file, keys)).card.models["front"].tiers[0].cut

    assert cut(memory=20_000) == 56
    assert cut(memory=500_000, link=100.0) == 16
    assert cut(memory=500_000, link=1e9) == 56
    with pytest.raises(UsageError, match="no cut fits"):
        cut(memory=1000)


def test_a_cut_cannot_cross_a_skip_connection(halved, tmp_path):
    (tmp_path / "skip.py").write_text(SKIP)
    keys = [f"model.build='{tmp_path}/skip.py:build'", "tiers={only=1}"]
    with pytest.raises(UsageError, match="cannot be cut"):
        export(tierfed.load_job(halved.job_file, [*keys, "split.cut=c"]))
    assert export(tierfed.load_job(halved.job_file, [*keys, "split.cut=d"])).card.models["front"].tiers[0].cut == 8


def test_bad_batches_are_refused(halved):
    good = Batch(0.0, np.ones(4, bool), np.array([0, 3]), np.ones((2, 5), np.float32))
    assert Batch.decode(good.encode(8), halved.schema, 5, 2).y.tolist() == [0, 3]
    bad = [replace(good, y=np.array([0, 4])), replace(good, squares=np.nan), replace(good, y=np.zeros(3))]
    for blob in [batch.encode(8) for batch in bad] + [good.encode(8)[:size] for size in range(len(good.encode(8)))]:
        with pytest.raises(ProtocolError):
            Batch.decode(blob, halved.schema, 5, 2)
