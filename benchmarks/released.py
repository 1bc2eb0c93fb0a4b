"""The last release, installed from git's history, so that a benchmark can run it beside the checkout."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
COMMIT = "76aa367"


def packages() -> Path:
    """Return the folder that holds the release's packages. They use the checkout's dependencies."""
    folder = ROOT / "runs/benchmarks" / f"release-{COMMIT}"
    if not (folder / "tierfed").exists():
        with TemporaryDirectory() as source:
            archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, check=True, capture_output=True).stdout
            subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
            subprocess.run(
                [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, source], check=True
            )
    return folder


def environments() -> dict[str, dict[str, str]]:
    """Return, for the release and for the checkout, an environment in which `python -m tierfed` is that one."""
    return {COMMIT: os.environ | {"PYTHONPATH": str(packages())}, "Now": dict(os.environ)}
