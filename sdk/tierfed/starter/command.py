"""The `tierfed init` command."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tierfed.cli import Command
from tierfed.errors import UsageError


def init(parser: ArgumentParser) -> Command:
    """Write a job that runs as it is: for your own data, or with a model and sample data."""
    add = parser.add_argument
    add("folder", type=Path, nargs="?", default=Path(), help="where to write it; by default, here")
    add("--data", type=Path, metavar="PATH", help="your tables, logs, clips, images, text or .npz: a file or a folder")
    add(
        "--label",
        action="append",
        default=[],
        metavar="COLUMN",
        help="the column to predict, or none; by default a guess",
    )
    add("--encoding", help="that of your tables or text, such as cp1252; by default UTF-8")
    return _init


def _init(given: Namespace) -> None:
    from tierfed.starter import project

    job = shlex.quote(str(given.folder / "job.toml"))
    if given.data:
        draft = project.init_for(given.folder, given.data, encoding=given.encoding, label=given.label)
        print(*draft.findings, sep="\n")
        print(f"\nWrote job.toml in {given.folder.resolve()}, with the model {draft.values['model.build']}")
        if guessed := draft.guessed_keys():
            print(f"Check its guesses: {', '.join(guessed)}")
        print(f"See what it reads: tierfed data {job}")
    elif given.label or given.encoding:
        raise UsageError("--label and --encoding go with --data PATH")
    else:
        project.init(given.folder)
        print(f"Wrote {', '.join(project.FILES)} in {given.folder.resolve()}")
    print(f"Try it: tierfed emulate {job} --out {shlex.quote(str(given.folder / 'run'))}")
