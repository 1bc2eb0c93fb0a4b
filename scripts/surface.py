"""What programs may rely on, read from the code: commands, Python names, job keys, messages, status, routes and C."""

import inspect
import re
from argparse import Action, ArgumentParser, _SubParsersAction
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import get_args

import msgspec

from tierfed.cli import build_parser
from tierfed.job import Job
from tierfed.job.fields import Table
from tierfed.protocol import messages
from tierfed_broker import Status

ROOT = Path(__file__).parents[1]
PACKAGES = (
    "tierfed",
    "tierfed.data",
    "tierfed_export",
    "tierfed_emulator",
    "tierfed_broker",
    "tierfed_broker.orders",
    "tierfed_agent",
    "tierfed_release",
)
INTERNAL = re.compile(
    r"(Bundle\.(graph|is_in|for_group)|Site\.(exists|roll|gateway|issue|admit|withdraw)|Dataset\.(empty|join)"
    r"|SampleStore\.(revision|expect|read)|LinuxHardware\.\w+|Options.*)$"
)
"""The packages need these of each other, and nobody else should."""
HEADER = ROOT / "devices/firmware/core/tierfed.h"


def commands(parser: ArgumentParser | None = None) -> Iterator[tuple[ArgumentParser, str, list[Action]]]:
    """Each with its purpose and its arguments."""
    for group in (one for one in (parser or build_parser())._actions if isinstance(one, _SubParsersAction)):
        for entry in group._choices_actions:
            command = group.choices[entry.dest]
            own = [one for one in command._actions if one.dest != "help" and not isinstance(one, _SubParsersAction)]
            yield command, entry.help, own
            yield from commands(command)


def title(command: ArgumentParser) -> str:
    return re.sub(r" (\[[^]]*\]|[A-Z_]+\b)", "", command.prog)


def python_names() -> Iterator[tuple[str, object]]:
    """Each package's `__all__`, and the public members of its classes. A job's keys are listed apart."""
    return ((name, value) for name, value in _all_names() if not INTERNAL.search(name))


def _all_names() -> Iterator[tuple[str, object]]:
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            yield f"{package.__name__}.{name}", (value := getattr(package, name))
            if inspect.isclass(value) and value not in (Job, Status):
                for member, one in vars(value).items():
                    if not member.startswith("_") and (inspect.isroutine(one) or isinstance(one, property)):
                        yield f"{package.__name__}.{name}.{member}", getattr(value, member)


def parameters(value: object) -> list[inspect.Parameter] | None:
    if not callable(value) or value in (Job, Status) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    if getattr(value, "_is_protocol", False):
        return None
    return [one for one in inspect.signature(value).parameters.values() if one.name != "self"]


def job_keys(table: type[Table] = Job, prefix: str = "") -> Iterator[str]:
    for name, field in table.model_fields.items():
        inner = [
            one
            for one in (field.annotation, *get_args(field.annotation))
            if inspect.isclass(one) and issubclass(one, Table)
        ]
        if not field.exclude:
            yield prefix + name
        if inner and not prefix:
            yield from job_keys(inner[0], f"{name}.")


def fields(kind: object, prefix: str) -> Iterator[str]:
    if inspect.isclass(kind) and issubclass(kind, msgspec.Struct):
        for field in msgspec.structs.fields(kind):
            yield f"{prefix}.{field.name}"
            yield from fields(field.type, f"{prefix}.{field.name}")
    else:
        for inner in get_args(kind):
            yield from fields(inner, prefix)


def surface() -> list[str]:
    """One fact to a line, so that a later release can only add lines."""
    lines = [f"job {key}" for key in job_keys()]
    for command, _, actions in commands():
        lines.append(f"command {title(command)}")
        lines += [f"command {title(command)} {name}" for one in actions for name in one.option_strings or [one.metavar]]
    for name, value in python_names():
        lines.append(f"python {name}")
        for place, one in enumerate(parameters(value) or ()):
            lines.append(f"python {name}({one.name})" + f" at {place}" * (one.kind is not one.KEYWORD_ONLY))
    for direction, kinds in (("up", messages.UP), ("down", messages.DOWN)):
        for kind, message in kinds.items():
            lines += [f"message {direction}/{kind}", *fields(message, f"message {direction}/{kind}")]
    routes = (ROOT / "broker/tierfed_broker/web/routes.py").read_text()
    lines += [f"route {path}" for path in re.findall(r'Route\(\s*"([^"]+)"', routes)]
    lines += [f"c {line}" for line in re.findall(r"^\w[\w *]*\btf_\w+\(.*\);", HEADER.read_text(), re.M)]
    return sorted({*lines, *fields(Status, "status")})


if __name__ == "__main__":
    print("\n".join(surface()))
