"""The `tierfed init` command."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tierfed.cli import Command


def init(parser: ArgumentParser) -> Command:
    """Write a job file, a model and sample data that run as they are."""
    parser.add_argument("folder", type=Path, nargs="?", default=Path(), help="where to write them; by default, here")
    return _init


def _init(given: Namespace) -> None:
    from tierfed.starter import project

    job = project.init(given.folder)
    print(f"Wrote {', '.join(project.FILES)} in {given.folder.resolve()}")
    print(f"Try it: tierfed emulate {shlex.quote(str(job))} --out {shlex.quote(str(given.folder / 'run'))}")
