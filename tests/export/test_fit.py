"""`export --fit`, on a network whose costs can be worked out by hand."""

from argparse import ArgumentParser
from dataclasses import replace

import pytest

from tierfed.boards import BOARDS
from tierfed.errors import RunError, UsageError
from tierfed_export import export, fit_board
from tierfed_export.cli import command

# With h units it has 8h + 3 parameters, and training on one sample takes 2 * (2 * 4h + 3 * 3h) = 34h operations.
MLP = """
def build(w, step=1):
    h = ceil(640 * w)
    assert h % step == 0
    return nn.Sequential(nn.Linear(4, h), nn.ReLU(), nn.Linear(h, 3))
"""
SLOW = replace(BOARDS["server"], speed=34 * 64, link=1e15)  # An epoch of 64 samples takes a second for each unit.


@pytest.mark.parametrize(("step", "fits", "beyond"), [(1, 410, 420), (40, 400, 440)])
def test_time_limits_the_width_among_those_that_build_takes(make_job, step, fits, beyond):
    fit = fit_board(make_job(MLP, args={"step": step}), SLOW, seconds=415, samples=64)
    assert fit.tier == "small"
    assert (fit.widest.width, fit.widest.parameters) == (fits / 640, 8 * fits + 3)
    assert fit.widest.seconds == pytest.approx(fits)
    assert (fit.beyond.width, fit.beyond.exceeds) == (beyond / 640, ("time",))


def test_ram_limits_the_width(make_job):
    # Each unit takes 8 * 24 bytes for its parameters, and 3 * 4 for each of the 32 samples in a batch.
    board = replace(BOARDS["server"], memory=(8 * 24 + 3 * 4 * 32) * 105)
    fit = fit_board(make_job(MLP), board, samples=64)
    assert fit.tier is None
    assert (fit.widest.width, fit.beyond.exceeds) == (100 / 640, ("RAM",))


def test_a_microcontroller_is_fitted_by_its_lean_arena(make_job):
    job = make_job(MLP)
    fit = fit_board(job, "nrf51", samples=64)
    small = export(job).card.models["main"].tier("small")
    assert (fit.batch, fit.tiers["small"].ram, fit.tiers["small"].exceeds) == (8, small.arena(8), ("RAM",))
    assert fit.widest.ram <= BOARDS["nrf51"].memory < fit.beyond.ram
    with pytest.raises(UsageError, match=r"microcontroller cannot run this model: layer '1' \(GELU\)"):
        fit_board(make_job(MLP.replace("ReLU", "GELU"), "other"), "nrf51", samples=64)


def test_it_needs_to_know_how_many_samples_a_device_holds(make_job):
    with pytest.raises(UsageError, match="give --samples"):
        fit_board(make_job(MLP), "pi4")


def test_the_command_names_the_widest_tier_or_fails(make_job, capsys):
    path = make_job("def build(): return nn.Linear(4, 3)").folder / "job.toml"
    path.write_text('name = "test"\nmodel = {build = "model.py:build", input = [4], classes = 3}')
    parser = ArgumentParser()
    run = command.export(parser)
    words = [str(path), "--fit", "esp32", "--samples", "64"]
    run(parser.parse_args(words))
    assert "Widest tier: large." in capsys.readouterr().out
    with pytest.raises(RunError, match="no width of this model fits esp32"):
        run(parser.parse_args([*words, "--seconds", "1e-9"]))
    assert "Limited by time" in capsys.readouterr().out
