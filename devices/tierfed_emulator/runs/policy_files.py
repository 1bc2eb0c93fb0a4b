"""The files that make up a user's own policy, and loading it as those files stand now."""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

from tierfed.data.sources import reading
from tierfed.job import Job
from tierfed_broker.selection.policies.custom import OwnPolicy
from tierfed_broker.selection.policies.custom_loader import load_policy
from tierfed_export.cache.results import kept_results

_INSTALLED = {"site-packages", "dist-packages"}
_OWN_PACKAGES = ("tierfed", "tierfed_agent", "tierfed_broker", "tierfed_emulator")
_loaded: dict[Path, bytes] = {}
"""The text of each file of the policies that this process has loaded."""


def load_current_policy(job: Job) -> OwnPolicy | None:
    """Load the job's own policy, if it has one. Python would keep to the modules that it imported before an edit."""
    if not job.round.has_own_policy:
        return None
    if any(file.is_file() and file.read_bytes() != text for file, text in _loaded.items()):
        _forget_modules()
    results = kept_results()
    with results.running(job.locate(job.round.selection.rpartition(":")[0])) if results else nullcontext():
        policy = load_policy(job.round.selection, job.locate)
    _loaded.update({file: file.read_bytes() for file in policy_files(job)})
    return policy


def _forget_modules() -> None:
    """Make Python import the policies' modules afresh."""
    files = set(map(str, _loaded))
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") in files:
            del sys.modules[name]
    for file in files:
        with suppress(OSError):  # Compiled code would hide an edit that was made within the same second.
            Path(importlib.util.cache_from_source(file)).unlink()
    _loaded.clear()


def policy_files(job: Job) -> list[Path]:
    """Find the policy's file, and every module of the user's that it imports, directly or not."""
    place = job.round.selection.rpartition(":")[0]
    modules = [("", job.locate(place))] if place.endswith(".py") else list(_modules([place]))
    for package, file in modules:  # The list grows as it is read.
        for module in _modules(_imported_names(file, package)):
            if module not in modules and _INSTALLED.isdisjoint(module[1].parts):
                modules.append(module)
    return [file for _, file in modules]


def _imported_names(file: Path, package: str) -> Iterator[str]:
    """List every name that the file's import statements may take for a module."""
    with reading(file), suppress(SyntaxError):  # Python reports that if the module is ever imported.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield origin
                yield from (f"{origin}.{alias.name}" for alias in node.names)


def _modules(names: Iterable[str]) -> Iterator[tuple[str, Path]]:
    """Give the package and the source file of each of these names that is a module."""
    for name in names:
        if name.partition(".")[0] in (*sys.stdlib_module_names, *_OWN_PACKAGES):
            continue
        with suppress(ImportError, ValueError):  # Most names after `from ... import` are no modules.
            spec = importlib.util.find_spec(name)
            if spec and spec.origin and spec.origin.endswith(".py"):
                yield spec.parent or "", Path(spec.origin)
