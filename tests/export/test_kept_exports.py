"""The commands use an earlier export, without torch, and give just what a fresh one would."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from support.toys import samples
from tierfed import Bundle, load_job
from tierfed.job.fields import Table
from tierfed_export import export
from tierfed_export.cache.exports import export_keys

COMMAND = """
import sys
from tierfed.cli import main
try:
    main()
finally:
    print("torch" in sys.modules, file=sys.stderr)
"""
MODEL = """
import json
from pathlib import Path

from torch import nn

def build():
    hidden = json.loads(Path(__file__).with_name("hidden.json").read_text())
    return nn.Sequential(nn.Flatten(), nn.Linear(32, hidden), nn.ReLU(), nn.Linear(hidden, 4))
"""
JOB = """
name = "toy"
rounds = 1
model = { build = "model.py:build", input = [2, 16], classes = 4, checkpoint = "start.pt" }
data = { train = "train.npz", test = "test.npz" }
fleet = [{ board = "pi4", count = 2 }]
"""
USED = "its last result is used"


@pytest.fixture
def folder(tmp_path):
    for name, text in {"model.py": MODEL, "job.toml": JOB, "hidden.json": "8"}.items():
        (tmp_path / name).write_text(text)
    for seed, name in enumerate(("train.npz", "test.npz")):
        x, y = samples(60, seed)
        np.savez(tmp_path / name, x=x, y=y)
    shapes = {"1.weight": (8, 32), "1.bias": (8,), "3.weight": (4, 8), "3.bias": (4,)}
    torch.save({name: torch.full(shape, 0.1) for name, shape in shapes.items()}, tmp_path / "start.pt")
    return tmp_path


def run(folder, line):
    """Return a command's output, its other lines, and whether it loaded torch."""
    done = subprocess.run([sys.executable, "-c", COMMAND, *line.split()], cwd=folder, capture_output=True, text=True)
    *lines, loaded = done.stderr.splitlines()
    return done.stdout, "\n".join(lines), loaded == "True"


def test_export_is_spared_until_something_that_it_reads_changes(folder):
    (folder / "test.npz").unlink()
    line = "export job.toml --out bundle"
    summary, warning, _ = run(folder, line)
    assert "Cannot find test.npz" in warning and USED not in warning
    again, lines, has_torch = run(folder, line)
    assert again == summary and not has_torch
    assert USED in lines and warning.splitlines()[0] in lines

    settings = ["rounds=7", "train.lr=0.3", "compress.download_bits=4", "data.split=iid"]
    _, lines, has_torch = run(folder, line + "".join(f" --set {setting}" for setting in settings))
    assert USED in lines and not has_torch
    assert export(load_job(folder / "job.toml", settings)).is_in(folder / "bundle")
    assert Bundle.load(folder / "bundle").job.model.pretrained

    (folder / "hidden.json").write_text("9")
    assert "error: model.checkpoint" in run(folder, line)[1]


def test_emulate_and_compare_are_spared_too_and_no_cache_leaves_the_cache_alone(folder, monkeypatch):
    monkeypatch.setenv("TIERFED_EXPORT_CACHE", str(folder / "cache"))
    line = "compare job.toml --seeds 1 --workers 1 --json"
    first, lines, _ = run(folder, line)
    assert "Emulating" in lines and "not kept" not in lines
    again, lines, has_torch = run(folder, line)
    assert again == first and "Emulating" not in lines and not has_torch
    status, lines, has_torch = run(folder, "emulate job.toml --out run --workers 1 --json --set rounds=2")
    assert json.loads(status)["rounds"] == 2 and USED in lines and not has_torch

    shutil.rmtree(folder / "cache")
    assert "Wrote" in run(folder, "export job.toml --out bundle --no-cache")[0]
    assert not (folder / "cache").exists()


@pytest.mark.parametrize("setting", ["rounds=1", "split.board=stm32f4"])
def test_the_key_has_all_that_export_reads_of_a_job(folder, monkeypatch, setting):
    job = load_job(folder / "job.toml", ["model.pretrained=false", setting])
    read = set()

    def noting(table, name):
        if name in type(table).model_fields:
            read.add((type(table).__name__, name))
        return object.__getattribute__(table, name)

    monkeypatch.setattr(Table, "__getattribute__", noting, raising=False)
    export(job)
    by_export = set(read)
    read.clear()
    key = export_keys(job)
    left_out = {(table, name) for table, name in by_export - read if f"'{name}':" not in key}
    assert ("ModelTable", "build") in by_export and not left_out
