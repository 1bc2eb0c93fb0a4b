"""A job whose batch norms are all frozen, on a fleet of agents and C clients."""

import runpy

import numpy as np
import torch

from support.microcontrollers import QUICK, with_arena
from support.projects import Project, fleet
from support.virtual import Rig
from tierfed.card import MAIN
from tierfed.submodels import slices

MODEL = """
import torch
from torch import nn

def build(width, *, input, outputs):
    units = int(16 * width)
    norm = nn.BatchNorm1d(units).requires_grad_(False)
    norm.running_mean.copy_(torch.linspace(-1, 1, 16)[:units])
    norm.running_var.copy_(torch.linspace(3, 0.5, 16)[:units])
    pool = [nn.AdaptiveAvgPool1d(1), nn.Flatten()]
    return nn.Sequential(nn.Conv1d(input[0], units, 5), norm, nn.ReLU(), *pool, nn.Linear(units, outputs))
"""


def test_a_board_predicts_as_torch_does_with_the_stored_statistics(tmp_path):
    (tmp_path / "frozen.py").write_text(MODEL)
    project = Project(tmp_path / "job", f"model.build='{tmp_path / 'frozen.py'}:build'")
    mixed = fleet("board='mcu',client='native',tier='small'", "board='pi4'")
    rig = Rig(
        project,
        tmp_path / "run",
        mixed,
        "round.devices=2",
        *QUICK,
        "data.holdout=0",
        boards=with_arena(60_000),
        test=False,
    )
    status = rig.finish()
    assert all(device.updates == 3 for device in status.devices.values())
    assert rig.state.usable["small"].norm is None

    schema = project.schema
    tier = project.model.tier("small")
    module = runpy.run_path(tmp_path / "frozen.py")["build"](tier.width, input=schema.input, outputs=schema.outputs)
    state = module.eval().state_dict()
    weights = rig.state.usable["small"].weights
    assert (weights != project.exported.weights[MAIN][slices.prefix(project.model, tier)]).any()
    parts = torch.tensor(weights).split(slices.sizes(project.model, tier))
    for tensor, part in zip(project.model.tensors, parts, strict=True):
        if tensor.role != "frozen":
            state[tensor.name].view(-1).copy_(part)
    x = project.test.x[:8]
    scaled = (x - np.float32(schema.mean)[:, None]) / np.float32(schema.std)[:, None]
    found = [rig.devices["mcu-0"].client.predict(sample) for sample in x]
    np.testing.assert_allclose(found, module(torch.tensor(scaled)).detach(), atol=1e-4)
