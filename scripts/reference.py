"""Writes docs/reference.md from the code."""

import inspect
import re
from argparse import Action
from collections.abc import Iterator
from importlib import import_module

from surface import HEADER, ROOT, commands, title
from tierfed.job import Job
from tierfed_broker import Status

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
    r"(Bundle\.(graph|is_in|for_group)|Site\.(exists|read_accounts|gateway|issue|admit|withdraw)|Dataset\.(empty|join)"
    r"|SampleStore\.(revision|expect|read)|LinuxHardware\.\w+|Options.*)$"
)
"""Names that the page leaves out. The packages need these of each other, and nobody else should."""
PAGE = ROOT / "docs/reference.md"
INTRODUCTION = """# Reference

`python scripts/reference.py` writes this page from the code. See also [the job file](job.md),
[the protocol](protocol.md), [status](fleet.md#status) and [the HTTP API](dashboard.md#api). Later releases keep what
the guides show working. A Python name that is neither on this page nor in a guide is internal.

| Word | Means |
|---|---|
| Job | What to train and how: a TOML file. Exported, it is a **bundle** |
| Tier | The model at one width. A **slice** is the part of the weights that a tier holds |
| Device | Whatever trains. It runs a **client**: the Python **agent**, or the C client. A **board** is its hardware |
| Gateway | The machine that picks devices and merges their updates. It runs the **broker** |
| Site | One gateway with its devices, its certificates, and its name, which starts every topic |
| State | The folder in which a broker or an agent keeps what it must not lose. An emulator's is a **run** |
| Round | One draw of a **cohort**, a **task** for each member, and the merging of their **updates** |
| Version | The models as they stood when a job, or a cycle of it, ended. Made into files, they are a **release** |
"""


def python_names() -> Iterator[tuple[str, object]]:
    """Yield each package's `__all__`, and the public members of its classes. A job's keys have their own page."""
    return ((name, value) for name, value in _all_names() if not INTERNAL.search(name))


def _all_names() -> Iterator[tuple[str, object]]:
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            value = getattr(package, name)
            yield f"{package.__name__}.{name}", value
            if inspect.isclass(value) and value not in (Job, Status):
                for member, found in vars(value).items():
                    if not member.startswith("_") and (inspect.isroutine(found) or isinstance(found, property)):
                        yield f"{package.__name__}.{name}.{member}", getattr(value, member)


def parameters(value: object) -> list[inspect.Parameter] | None:
    """Return a callable's parameters, or None for what users do not call."""
    if not callable(value) or value in (Job, Status) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    if getattr(value, "_is_protocol", False):
        return None
    return [parameter for parameter in inspect.signature(value).parameters.values() if parameter.name != "self"]


def argument(action: Action) -> str:
    value = action.metavar or ("{" + ",".join(action.choices) + "}" if action.choices else action.dest.upper())
    values = list(value) if isinstance(value, tuple) else [value]
    if action.nargs == 0:
        values = []
    name = " ".join([", ".join(action.option_strings), *values]).strip()
    meaning = (action.help or "") % (vars(action) | {"choices": ", ".join(map(str, action.choices or ()))})
    return f"| `{name}` | {meaning[:1].upper()}{meaning[1:]} |"


def signature(name: str, value: object) -> str:
    if (given := parameters(value)) is None:
        return name
    shown = [parameter.replace(annotation=parameter.empty) for parameter in given]
    plain = (type(None), bool, int, float, str, tuple, type)
    shown = [
        parameter if isinstance(parameter.default, plain) else parameter.replace(default=...) for parameter in shown
    ]
    return name + str(inspect.Signature(shown)).replace("Ellipsis", "...")


def summary(value: object) -> str:
    own = [value.__doc__]
    if inspect.isclass(value) and inspect.isfunction(vars(value).get("__init__")):
        own.append(value.__init__.__doc__)
    texts = (
        inspect.cleandoc(text) for text in own if text and not isinstance(value, dict) and not re.match(r"\w+\(", text)
    )
    return " ".join(" ".join(texts).split())


def page() -> str:
    lines = [INTRODUCTION, "## Commands\n"]
    for command, purpose, actions in commands():
        lines.append(f"### `{title(command)}`\n\n{purpose[0].upper()}{purpose[1:].rstrip('.')}.\n")
        if actions:
            lines += ["| Argument | |\n|---|---|", *map(argument, actions), ""]
    lines.append("## Python\n\n| Name | |\n|---|---|")
    lines += [f"| `{signature(name, value)}` | {summary(value)} |" for name, value in python_names()]
    lines.append("\n## C\n\nSee also [Microcontrollers](microcontrollers.md).\n\n| Function | |\n|---|---|")
    for comment, function in re.findall(
        r"(?:/\*((?:(?!\*/).)*)\*/\n)?^(\w[\w *]*\btf_\w+\([^\n]*\));", HEADER.read_text(), re.M | re.S
    ):
        lines.append(f"| `{function}` | {' '.join(comment.replace('*', ' ').split())} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
