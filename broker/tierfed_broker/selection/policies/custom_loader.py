"""Loading a user's own scheduling policy. Only whoever starts a gateway can ask for that: no job, bundle or order."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path, PureWindowsPath
from types import ModuleType

from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.job.tables.round import names_a_function
from tierfed.util.names import suggest
from tierfed_broker.selection.policies.custom import OwnPolicy, last_line, summary

_MODULE = "_tierfed_policy"


def load_policy(named: str, locate: Callable[[str], Path] = Path) -> OwnPolicy:
    if not names_a_function(named):
        raise UsageError(f"the policy {named!r} names no function; write it as policy.py:name or package.module:name")
    place, _, name = named.rpartition(":")
    path = locate(place) if place.endswith(".py") else None
    if path and not path.is_file():
        raise UsageError(f"cannot load the policy {named}: there is no file {path}")
    file = str(path or place)
    try:
        with redirect_stdout(sys.stderr):
            if not path and (spec := importlib.util.find_spec(place)):
                file = spec.origin or file
            module = _run(path) if path else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        where = f"{file}, line {line}: " if (line := last_line(error, file)) else ""
        raise UsageError(f"{where}cannot load the policy {named}: {summary(error)}") from error
    if not callable(function := getattr(module, name, None)):
        own = [
            key for key, one in vars(module).items() if inspect.isfunction(one) and one.__module__ == module.__name__
        ]
        raise UsageError(f"{file} has no function {name!r}; {suggest(name, own) if own else f'define {name}(pool)'}")
    code = getattr(inspect.unwrap(function), "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else (file, 1)
    try:
        with suppress(ValueError):  # A compiled function may have no signature.
            inspect.signature(function).bind(None)
    except TypeError:
        raise UsageError(f"{file}, line {line}: a policy takes one argument; define {name}(pool)") from None
    return OwnPolicy(_without_folder(named), function, file, line)


def check_policy(job: Job, loaded: OwnPolicy | None) -> None:
    wanted = _without_folder(job.round.selection)
    if job.round.has_own_policy and not (loaded and loaded.name == wanted):
        copy = f"path/to/{wanted}" if ".py:" in wanted else wanted
        raise UsageError(
            f"round.selection is {job.round.selection!r}, and a gateway runs no code that a bundle or an order names"
            + (f"; it was started with {loaded.name}" if loaded else "")
            + f". Put the policy on the gateway, and start `tierfed broker` with --selection {copy}"
        )


def _without_folder(named: str) -> str:
    place, _, name = named.rpartition(":")
    return f"{PureWindowsPath(place).name}:{name}"  # That takes either kind of slash.


def _run(path: Path) -> ModuleType:
    """An import would use a cached file, which hides an edit made within the same second."""
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module
