"""Looks up in the code what releases have promised: `python scripts/surface.py` prints each promise that is broken.

The promises are the lines of tests/docs/released.txt, which explains their forms. Each is there because a guide shows
it. Nothing is promised merely because the code has it.
"""

import inspect
import re
import sys
from argparse import Action, ArgumentParser, _SubParsersAction
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args

import msgspec

from tierfed.cli import build_parser
from tierfed.job import Job
from tierfed.job.fields import Table
from tierfed.protocol import messages
from tierfed_broker import Status

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests/docs/released.txt"
HEADER = ROOT / "devices/firmware/core/tierfed.h"
WEB = ROOT / "broker/tierfed_broker/web"


def commands(parser: ArgumentParser | None = None) -> Iterator[tuple[ArgumentParser, str, list[Action]]]:
    """Yield each command and subcommand, with its purpose and its own arguments."""
    for group in (parser or build_parser())._actions:
        if not isinstance(group, _SubParsersAction):
            continue
        for entry in group._choices_actions:
            command = group.choices[entry.dest]
            own = [action for action in command._actions if not isinstance(action, _SubParsersAction)]
            yield command, entry.help, [action for action in own if action.dest != "help"]
            yield from commands(command)


def title(command: ArgumentParser) -> str:
    """Return the words of a command without its arguments, such as `tierfed control pause`."""
    return re.sub(r" (\[[^]]*\]|[A-Z_]+\b)", "", command.prog)


def job_keys(table: type[Table] = Job, prefix: str = "") -> Iterator[str]:
    """Yield each key of a job file, such as `round.devices`, and the name of each table."""
    for name, field in table.model_fields.items():
        if not field.exclude:
            yield prefix + name
        if prefix:
            continue  # The tables within a group have the same keys as those at the top.
        for kind in (field.annotation, *get_args(field.annotation)):
            if inspect.isclass(kind) and issubclass(kind, Table):
                yield from job_keys(kind, f"{name}.")


@cache
def command_lines() -> set[str]:
    """Return each command, alone and with each of its options and positional arguments."""
    lines = set()
    for command, _, actions in commands():
        lines.add(title(command))
        for action in actions:
            names = action.option_strings or [action.metavar or action.dest.upper()]
            lines |= {f"{title(command)} {name}" for name in names}
    return lines


def has_fields(kind: object, path: list[str]) -> bool:
    """Say whether a type's JSON has these nested keys. Lists, dictionaries and unions are looked through."""
    if not path:
        return True
    if inspect.isclass(kind) and issubclass(kind, msgspec.Struct):
        fields = {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
        return path[0] in fields and has_fields(fields[path[0]], path[1:])
    return any(has_fields(inner, path) for inner in get_args(kind))


def has_message(promise: str) -> bool:
    direction, kind, *path = re.split(r"[/.]", promise)
    kinds = {"up": messages.UP, "down": messages.DOWN}[direction]
    return kind in kinds and has_fields(kinds[kind], path)


def has_route(promise: str) -> bool:
    """Say whether the gateway serves a path. A part in capitals stands for a parameter, whatever its name."""
    source = "".join(file.read_text() for file in WEB.rglob("*.py"))
    served = {re.sub(r"\{.*?\}", "*", path) for path in re.findall(r'Route\(\s*"([^"]+)"', source)}
    return re.sub(r"[A-Z]+", "*", promise) in served


def has_instance_attribute(owner: object, name: str) -> bool:
    """Say whether a class declares a field of that name, or sets one on `self`."""
    if not inspect.isclass(owner):
        return False
    is_declared = any(name in inspect.get_annotations(base) for base in owner.__mro__)
    return is_declared or bool(re.search(rf"\bself\.{name}(: [^=\n]+)? = ", inspect.getsource(owner)))


def has_parameter(function: Callable, written: str, position: str | None) -> bool:
    """Say whether a function takes `name`, `*name` or `**name`, and at that position if one is given."""
    parameters = [found for found in inspect.signature(function).parameters.values() if found.name != "self"]
    for place, parameter in enumerate(parameters):
        if written == str(parameter.replace(annotation=parameter.empty, default=parameter.empty)):
            return position is None or (place == int(position) and parameter.kind is not parameter.KEYWORD_ONLY)
    return False


def has_python_name(promise: str) -> bool:
    """Say whether a dotted name can be imported, and takes the parameter that may follow it in brackets."""
    name, parameter, position = re.fullmatch(r"([\w.]+)(?:\(([*\w]+)\)(?: at (\d+))?)?", promise).groups()
    module, _, rest = name.partition(".")
    try:
        value = _find(module, rest)
    except (ImportError, AttributeError):
        owner, _, attribute = rest.rpartition(".")
        if parameter or not owner or not has_python_name(f"{module}.{owner}"):
            return False
        return has_instance_attribute(_find(module, owner), attribute)
    return parameter is None or has_parameter(value, parameter, position)


def _find(package: str, path: str) -> object:
    """Follow a dotted path as `from ... import` does: take the attribute if there is one, and else the submodule."""
    value = resolve_name(package)
    for part in path.split("."):
        if inspect.ismodule(value) and not hasattr(value, part):
            value = resolve_name(f"{value.__name__}.{part}:")
        else:
            value = getattr(value, part)
    return value


LOOKUPS: dict[str, Callable[[str], bool]] = {
    "c": lambda promise: promise in " ".join(HEADER.read_text().split()),
    "command": lambda promise: promise in command_lines(),
    "job": lambda promise: promise in job_keys(),
    "message": has_message,
    "python": has_python_name,
    "route": has_route,
    "status": lambda promise: has_fields(Status, promise.split(".")),
}
"""The function that looks up each kind of line, by the line's first word."""


def promises() -> list[str]:
    """Return the lines of released.txt, without comments and blank lines."""
    return [line for line in RELEASED.read_text().splitlines() if line and not line.startswith("#")]


def is_kept(line: str) -> bool:
    """Say whether the code has what a line of released.txt promises."""
    kind, promise = line.split(" ", 1)
    return LOOKUPS[kind](promise)


if __name__ == "__main__":
    sys.exit("\n".join(line for line in promises() if not is_kept(line)) or None)
