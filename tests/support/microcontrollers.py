"""Fleets of the C client on a board called `mcu`."""

from dataclasses import replace

import numpy as np

from support.projects import fleet
from tierfed.boards import BOARDS
from tierfed.data import Dataset
from tierfed.util.onnx_session import Session
from tierfed_emulator.fleet import build_fleet

QUICK = ("rounds=3", "train.steps=3", "slicing.finish=0")
ALONE = ("round.devices=1", *QUICK)


def native(*keys):
    return fleet(",".join(("board='mcu',client='native'", *keys)))


def with_arena(size):
    return BOARDS | {"mcu": replace(BOARDS["esp32"], memory=size)}


ROOMY = with_arena(2_000_000)


def holding(project, rows, *settings, boards=ROOMY, x=None):
    """A fleet that shares these rows."""
    data = Dataset(project.train.x[rows] if x is None else x, project.train.y[rows])
    return {"devices": build_fleet(project.bundle(*settings).job, data, boards)}


def predicts_as_onnx(rig, folder, tier, x):
    wanted = Session((folder / "models" / f"{tier}.onnx").read_bytes()).run({"x": x})[0]
    np.testing.assert_allclose(
        [rig.devices["mcu-0"].client.predict(sample) for sample in x], wanted, rtol=1e-4, atol=1e-4
    )
