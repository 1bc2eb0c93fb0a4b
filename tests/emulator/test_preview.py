"""`tierfed data` shows what a job will read."""

import subprocess
import sys

import numpy as np
import pytest
import soundfile
from PIL import Image

from tierfed import UsageError, load_job
from tierfed.boards import BOARDS
from tierfed.data import infer_schema, read_data
from tierfed_emulator.fleet import build_fleet
from tierfed_emulator.preview.showing import plot_beside, show_data


def write_job(folder, model, data):
    (folder / "job.toml").write_text(f'name = "a"\n[model]\nbuild = "absent.py:build"\n{model}\n[data]\n{data}\n')
    return folder / "job.toml"


@pytest.fixture
def show(tmp_path, capsys):
    """Show a job, and return the words of each line."""

    def run(job, *settings):
        show_data(load_job(job, settings), tmp_path / "plot.svg")
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    rows = [f"{step},{step},up" for step in range(8)] + [f"{step},-1,down" for step in range(100, 104)]
    (tmp_path / "logs/north.csv").write_text("\n".join(["time,ax,label", *rows, "reboot", ""]))
    rows = [f"{step},?,down" for step in range(4)] + [f"{step},0," for step in range(4, 8)]
    (tmp_path / "logs/south.csv").write_text("\n".join(["time,ax,label", *rows, ""]))
    return write_job(tmp_path, "input = [1, 4]\nclasses = 2", 'train = "logs"\nwindow = 4\ntime = "time"')


def test_a_log_is_shown_by_device_with_its_range_gaps_and_skipped_rows(logs, show):
    lines = show(logs)
    assert ["Device", "Owner", "Samples", "No", "label", "down", "up"] in lines
    assert ["pi4-0", "north", "3", "0", "1", "2"] in lines
    assert ["pi4-1", "south", "1", "1", "1", "0"] in lines
    assert ["ax", "-1", "2", "7", f"{np.std([*range(8), -1, -1, -1, -1]):.4g}", "25.0%"] in lines
    assert ["Gaps:", "1"] in lines and ["Skipped", "rows:", "1"] in lines


def test_a_fleet_that_does_not_match_the_owners_is_named_and_the_owners_are_shown(logs, show):
    lines = show(logs, "fleet=[{board='pi4',count=3}]")
    assert any("2 owners, but the fleet has 3" in " ".join(line) for line in lines)
    assert ["north", "3", "0", "1", "2"] in lines


def test_the_shares_are_the_emulators(tmp_path, show):
    np.savez(tmp_path / "train.npz", x=np.ones((90, 2)), y=np.arange(90) % 3)
    file = write_job(tmp_path, "input = [2]\nclasses = 3", 'train = "train.npz"\nsplit = "dirichlet:0.5"')
    lines = show(file)
    job = load_job(file)
    for device in build_fleet(job, read_data(tmp_path / "train.npz", infer_schema(job)), BOARDS):
        assert [device.id, *map(str, (len(device.data), *np.bincount(device.data.y, minlength=3)))] in lines


def test_users_text_stays_text(tmp_path, show):
    (tmp_path / "a.csv").write_text("$\\frac{$,grade,label\n1,L,[red]\n2,H,\x1b[2J$x^$\n")
    lines = show(write_job(tmp_path, "input = [2]\nclasses = 2", 'train = "a.csv"'))
    assert ["Categories", "of", "grade:", "H,", "L"] in lines
    assert "[red]" in str(lines) and "\\x1b" not in str(lines)
    assert "<!-- $\\frac{$ -->" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(("suffix", "shape"), [("wav", [50]), ("png", [8, 8]), ("png", [8, 8, 3])])
def test_clips_and_images_are_plotted_by_class(tmp_path, show, suffix, shape):
    for name in ("cat", "dog"):
        (tmp_path / "set" / name).mkdir(parents=True)
        if suffix == "wav":
            soundfile.write(tmp_path / "set" / name / "1.wav", np.linspace(0, 1, 50), 8000)
        else:
            Image.new("L", (9, 9), 7).save(tmp_path / "set" / name / "1.png")
    (tmp_path / f"set/dog/2.{suffix}").write_text("damaged")
    lines = show(write_job(tmp_path, f"input = {shape}\nclasses = 2", 'train = "set"\nlabel_from = "folder"'))
    assert ["Skipped", "files:", "1"] in lines and f"2.{suffix}" in str(lines)
    plot = (tmp_path / "plot.svg").read_text()
    assert "<!-- cat -->" in plot and plot.count("<image") == (2 if suffix == "png" else 0)


def test_a_plot_that_cannot_be_written_is_an_error(logs, tmp_path):
    with pytest.raises(UsageError, match="--plot"):
        show_data(load_job(logs), tmp_path / "nowhere/plot.png")


def test_a_plot_is_never_put_where_it_would_be_read_as_an_image(logs):
    assert plot_beside(logs, load_job(logs)).name == "job-samples.png"
    assert plot_beside(logs, load_job(logs, ["data.train=."])).name == "job-samples.svg"


def test_the_command_needs_no_extra(logs):
    hide = "sys.modules.update(dict.fromkeys(['torch', 'onnxruntime', 'onnx', 'matplotlib', 'paho', 'PIL']))"
    script = f"import sys; {hide}; from tierfed.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "data", logs], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "north" in done.stdout and "pip install '.[emulator]'" in done.stdout
