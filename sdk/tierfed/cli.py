"""The `tierfed` command. Each package adds its subcommands through the `tierfed.commands` entry points.

An entry point is a function that adds arguments to a parser and returns what to run; its docstring is the help.
This is argparse because an agent keeps its command line's imports for life, and typer's take 14 MB.
"""

import atexit
import gc
import logging
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import entry_points, version
from typing import NoReturn

from tierfed.errors import TierfedError, UsageError

Command = Callable[[Namespace], None]

_USERS_PATH_ERRORS = (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_ORDER = (
    *("init", "data", "emulate", "compare", "export", "flash"),
    *("broker", "enroll", "revoke", "bridge", "agent", "doctor", "profile", "status", "control", "release", "publish"),
)
_INTERRUPTED = 130


class _Parser(ArgumentParser):
    """An argument parser that raises `UsageError` for a mistake, in place of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def add_settings(parser: ArgumentParser) -> None:
    """Add the `--set` option."""
    meaning = "override a key of the job, such as round.devices=5"
    parser.add_argument("--set", dest="settings", action="append", default=[], metavar="KEY=VALUE", help=meaning)


def add_no_cache(parser: ArgumentParser) -> None:
    """Add the `--no-cache` option."""
    parser.add_argument("--no-cache", action="store_true", help="export afresh, and keep nothing for next time")


def add_json(parser: ArgumentParser) -> None:
    """Add the `--json` option."""
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def add_service_options(parser: ArgumentParser) -> None:
    """Add the options that the gateway's and the agent's commands share."""
    parser.add_argument("--site", default="", help="a prefix for every topic, so that fleets can share an MQTT server")
    parser.add_argument("--exit-when-done", action="store_true", help="exit when the job ends")
    parser.add_argument("--log", choices=("text", "json"), default="text", help="how to log to standard error")


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    """Return an argparse type that takes a whole number within these bounds."""

    def parse(text: str) -> int:
        if not (text.isdecimal() and lowest <= int(text) <= highest):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {lowest} to {highest:,}")
        return int(text)

    return parse


def run_as_service(package: str, stop: Callable[[], None]) -> None:
    """Log what a package does, and have Ctrl-C and SIGTERM stop it cleanly."""
    logging.getLogger(package).setLevel(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop())


def collect_seldom() -> None:
    """Look for garbage less often. At Python's default, a command that exports spends a tenth of its time on that."""
    gc.set_threshold(20_000)


@cache
def exit_quickly() -> None:
    """Spare the process's exit the destructors of the C++ libraries that are loaded by now. Torch's take 0.15 s.

    Python still shuts down in full, and so does any library that is loaded later. Only glibc offers this.
    """
    if sys.platform == "linux":
        import ctypes

        library = ctypes.CDLL(None)
        if hasattr(library, "on_exit"):
            library.on_exit(library._exit, None)


def build_parser() -> ArgumentParser:
    """Build the parser, with a subcommand for each entry point."""
    purpose = "Train one model across a mixed fleet of edge devices, while their data stays on them."
    parser = _Parser(prog="tierfed", description=purpose, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("tierfed"))
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands = entry_points(group="tierfed.commands")
    for name in sorted(commands.names, key=lambda name: (_ORDER.index(name) if name in _ORDER else len(_ORDER), name)):
        declare = commands[name].load()
        subparser = subparsers.add_parser(name, help=declare.__doc__, description=declare.__doc__, allow_abbrev=False)
        subparser.set_defaults(run=declare(subparser))
    return parser


def main() -> None:
    """Run the command, and turn an error into one line and an exit code."""
    logging.basicConfig(format="%(message)s")
    atexit.register(gc.freeze)  # Collecting all of torch's objects, just to exit, would take over a second.
    complain: Callable[[str], None] = partial(print, file=sys.stderr)
    try:
        arguments = build_parser().parse_args(sys.argv[1:] or ["--help"])
        if getattr(arguments, "log", None) == "json":
            from tierfed.util.logs import log_as_json

            log_as_json()
            complain = logging.error
        arguments.run(arguments)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except TierfedError as error:
        complain(f"error: {error}")
        sys.exit(error.exit_code)
    except OSError as error:
        complain(f"error: {error}")
        sys.exit(UsageError.exit_code if isinstance(error, _USERS_PATH_ERRORS) else TierfedError.exit_code)
