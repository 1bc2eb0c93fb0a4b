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
"""The module name under which a policy's file is run."""


def load_policy(named: str, locate: Callable[[str], Path] = Path) -> OwnPolicy:
    """Load the function named as `file.py:name` or `package.module:name`. `locate` gives the path of such a file."""
    if not names_a_function(named):
        raise UsageError(f"the policy {named!r} names no function; write it as policy.py:name or package.module:name")
    module, file = _load_module(named, locate)
    name = named.rpartition(":")[2]
    function = getattr(module, name, None)
    if not callable(function):
        defined = _functions_defined_in(module)
        advice = suggest(name, defined) if defined else f"define {name}(pool)"
        raise UsageError(f"{file} has no function {name!r}; {advice}")
    line = 1
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code:
        file = code.co_filename
        line = code.co_firstlineno
    try:
        with suppress(ValueError):  # A compiled function may have no signature.
            inspect.signature(function).bind(None)
    except TypeError:
        raise UsageError(f"{file}, line {line}: a policy takes one argument; define {name}(pool)") from None
    return OwnPolicy(_without_folder(named), function, file, line)


def check_policy(job: Job, loaded: OwnPolicy | None) -> None:
    """Refuse a job that names a user's policy, unless the gateway was started with that policy."""
    if not job.round.has_own_policy:
        return
    wanted = _without_folder(job.round.selection)
    if loaded and loaded.name == wanted:
        return
    problem = f"round.selection is {job.round.selection!r}, and a gateway runs no code that a bundle or an order names"
    if loaded:
        problem += f"; it was started with {loaded.name}"
    example = f"path/to/{wanted}" if ".py:" in wanted else wanted
    raise UsageError(f"{problem}. Put the policy on the gateway, and start `tierfed broker` with --selection {example}")


def _load_module(named: str, locate: Callable[[str], Path]) -> tuple[ModuleType, str]:
    """Run the policy's file or import its module. Return the module, and the file to name in error messages."""
    source = named.rpartition(":")[0]
    path = locate(source) if source.endswith(".py") else None
    if path and not path.is_file():
        raise UsageError(f"cannot load the policy {named}: there is no file {path}")
    file = str(path) if path else source
    try:
        with redirect_stdout(sys.stderr):
            if path:
                return _run_file(path), file
            spec = importlib.util.find_spec(source)
            if spec and spec.origin:
                file = spec.origin
            return importlib.import_module(source), file
    except (Exception, SystemExit) as error:
        line = last_line(error, file)
        where = f"{file}, line {line}: " if line else ""
        raise UsageError(f"{where}cannot load the policy {named}: {summary(error)}") from error


def _functions_defined_in(module: ModuleType) -> list[str]:
    """Return the names of a module's own functions, without those that it imports."""
    return [
        name
        for name, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__
    ]


def _without_folder(named: str) -> str:
    source, _, name = named.rpartition(":")
    return f"{PureWindowsPath(source).name}:{name}"  # A Windows path takes either kind of slash.


def _run_file(path: Path) -> ModuleType:
    """Run a file as a fresh module. An import would use cached bytecode, which hides an edit within the same second."""
    module = ModuleType(_MODULE)
    sys.modules[_MODULE] = module
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module
