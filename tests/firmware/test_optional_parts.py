"""A firmware that was built without the optional parts says so, declines what needs them, and does the rest."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from msgspec import structs
from torch import nn

from support.microcontrollers import ALONE, ROOMY, native
from support.scripted_board import ScriptedBoard, only
from support.tables import CLASSES, Tabulated, Written, head
from support.virtual import Rig
from tierfed_emulator.clients import hosted
from tierfed_export.zoo import Spectrum
from tierfed_flash.building import compiled

X = np.random.default_rng(0).standard_normal((8, 1, 6))
PARTS = (
    "SPLIT",
    "PASSES",
    "FRONT_END",
    "ADAM",
    "MULTI_LABEL",
    "BRANCHES",
    "AUTOENCODER",
    "SLEEP",
    "ACCUMULATE",
    "FAST",
)
LEFT_OUT = [f"-DTF_{part}=0" for part in PARTS]


@pytest.fixture
def without_parts(monkeypatch):
    def least(compiler, sources, flags, name):
        return compiled(compiler, sources, [*flags, "-O0", *LEFT_OUT], name)

    monkeypatch.setattr(hosted, "compiled", least)
    monkeypatch.setattr(hosted, "library", cache(hosted.library.__wrapped__))


def declined(board, model, kind, **fields):
    (decline,) = only(board.send(board.task(model, kind, **fields)), "decline")
    return decline.reason


def test_a_whole_build_reports_every_part():
    (report,) = only(ScriptedBoard(X, np.zeros(8)).greet("run"), "report")
    assert report.adam
    words = ("split", "count", "transpose", "front-end", "multi-label", "branches", "autoencoder", "accumulate")
    assert all(map(report.knows, words))


def test_the_least_build_reports_none_and_still_trains(without_parts):
    model = Tabulated(head(6), input=(1, 6))
    board = ScriptedBoard(X, np.zeros(8))
    (report,) = only(board.greet("run"), "report")
    assert (report.protocol, report.adam) == (2, False)
    assert report.can == "train,poll,measure,evaluate,predict,table,transpose"
    assert declined(board, model, "count") == "the C client cannot do such a task"
    assert declined(board, model, "train", optimizer="adam") == "the C client cannot do such a task"
    assert model.update(board, lr=0.1).any()
    assert (model.table[:4], model.tier.table.needs) == (b"TFL1", ())


@pytest.mark.parametrize(
    ("layers", "keys", "word"),
    [
        ([Spectrum(6), *head(4)], {}, "front-end"),
        (head(6), {"task": "multi-label"}, "multi-label"),
        ([nn.Flatten(), nn.Linear(6, 1)], {"outputs": 2, "settle": True}, "multi-label"),
        ([nn.Flatten(), Written(lambda x, layer: x + layer(x), nn.Linear(6, 6)), *head(6)], {}, "branches"),
        ([nn.Hardsigmoid(), *head(6)], {}, "branches"),
        ([nn.ConvTranspose1d(1, 1, 2), *head(7)], {}, "branches"),
        ([nn.Conv1d(1, 1, 1)], {"task": "autoencoder", "outputs": 1}, "autoencoder"),
    ],
)
def test_the_least_build_refuses_a_table_that_needs_more(without_parts, layers, keys, word):
    model = Tabulated(layers, input=(1, 6), **keys)
    assert (model.table[:4], model.tier.table.needs) == (b"TFL2", (word,))
    board = ScriptedBoard(X, np.zeros((8, CLASSES if keys.get("task") == "multi-label" else 1)))
    assert declined(board, model, "train") == "it cannot read the layer table"
    assert only(board.offer(model), "decline")[0].reason == "it cannot read the model"


def test_the_gateway_passes_over_a_build_that_lacks_a_part(without_parts, project, tmp_path, monkeypatch):
    tiers = [
        structs.replace(tier, table=structs.replace(tier.table, needs=("front-end",))) for tier in project.model.tiers
    ]
    card = structs.replace(project.exported.card, models={"main": structs.replace(project.model, tiers=tuple(tiers))})
    monkeypatch.setattr(project, "exported", replace(project.exported, card=card))
    rig = Rig(project, tmp_path, native(), *ALONE, boards=ROOMY, patience=5)
    assert "built without front-end" in rig.finish().note
    assert not rig.messages("task")
