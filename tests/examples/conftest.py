import runpy
import shutil
from pathlib import Path

import pytest

from tierfed import load_job
from tierfed_emulator import emulate

EXAMPLES = Path(__file__).parents[2] / "examples"


class Example:
    """A copy of an example's folder, used as its README says."""

    def __init__(self, name, tmp_path):
        made = shutil.ignore_patterns("data", "*.npz", "*.csv", "*.txt", "__pycache__")
        self.folder = shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=made)
        self.out = tmp_path / "run"

    def prepare(self, *arguments):
        (script,) = (path for path in self.folder.glob("*.py") if path.stem in ("prepare", "convert"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.argv", [script.name, *map(str, arguments)])
            runpy.run_path(str(script), run_name="__main__")
        return self

    def run(self, *settings, job="job.toml"):
        status = emulate(load_job(self.folder / job, settings), self.out, workers=1, report=False)
        assert status.phase == "done", status.note
        return status


@pytest.fixture
def example(tmp_path):
    return lambda name: Example(name, tmp_path)
