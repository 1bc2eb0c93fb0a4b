import subprocess
import sys
from argparse import ArgumentParser

import pytest

from tierfed.bundle import Bundle
from tierfed.errors import UsageError
from tierfed_export.cli import command

JOB = """
name = "test"
[model]
build = "model.py:build"
input = [2]
classes = 2
[tiers]
large = 1.0
[data]
label = "state"
columns = ["[bold]a", "b"]
labels = ["[/x]", ":smile:"]
"""


def export(job, out, *options):
    parser = ArgumentParser()
    command.export(parser)(parser.parse_args([str(job), "--out", str(out), *options]))


@pytest.fixture
def job(make_job):
    path = make_job("def build(w): return nn.Linear(2, 2)").folder / "job.toml"
    path.write_text(JOB)
    return path


def test_it_writes_a_bundle_and_prints_names_as_they_are(job, tmp_path, capsys):
    export(job, tmp_path / "bundle", "--set", "rounds=3")
    out, err = capsys.readouterr()
    assert Bundle.load(tmp_path / "bundle").job.rounds == 3
    assert out.splitlines()[1].split()[:3] == ["large", "1", "6"]
    assert "Input columns: [bold]a, b\nLabels: [/x], :smile:\n" in out
    assert "tier large" in err


def test_it_refuses_a_used_folder_before_any_work(job, tmp_path, capsys):
    with pytest.raises(UsageError, match="something other than a bundle"):
        export(job, tmp_path)
    assert capsys.readouterr() == ("", "")


def test_loading_the_command_does_not_load_torch():
    code = "import sys, tierfed_export.cli.command; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
