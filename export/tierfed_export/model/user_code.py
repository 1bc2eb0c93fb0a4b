"""Finding the user's `build`, and turning what goes wrong in their code into a short message."""

import importlib
import logging
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from inspect import signature
from math import prod
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import torch

from tierfed.errors import TierfedError, UsageError
from tierfed.job import Job
from tierfed.job.given import Given, was_given
from tierfed.schema import Schema
from tierfed.util.names import suggest
from tierfed_export.model.given import as_build
from tierfed_export.model.places import place_of, summary

_MODULE = "_tierfed_model"
_LIBRARIES = (Path(__file__).parents[1], Path(torch.__file__).parent, Path(sysconfig.get_path("stdlib")))
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """The user's functions for building the model and for its loss, and the files that they came from, by name."""

    build: Callable[..., object]
    files: dict[str, bytes]
    loss: Callable[..., Any] | None = None


@contextmanager
def load(job: Job, schema: Schema) -> Iterator[Source]:
    """Import the user's code. Inside this context it can import its siblings, and what it prints goes to stderr."""
    with redirect_stdout(sys.stderr), ExitStack() as imports:
        files: dict[str, bytes] = {}
        build = _find_build(job, schema, imports, files)
        loss = _find(job, "loss", "output, target", imports, files) if job.model.loss else None
        yield Source(_with_job_facts(build, schema), files, loss)


def _find_build(job: Job, schema: Schema, imports: ExitStack, files: dict[str, bytes]) -> Callable[..., object]:
    """Return the function that builds the model, wherever `model.build` says that it is."""
    named = job.model.build
    if job.model.is_onnx:
        return _from_onnx_file(job, schema, files)
    if not isinstance(named, Given):
        return _find(job, "build", "width", imports, files)
    if job.model.args and isinstance(named.value, torch.nn.Module):
        raise UsageError(f"model.build is {named}, a module that is already built; remove model.args")
    with users_code(f"cannot copy {named}", "Make it a module that copy.deepcopy takes"):
        return as_build(named.value)


def _from_onnx_file(job: Job, schema: Schema, files: dict[str, bytes]) -> Callable[..., object]:
    """Convert the ONNX file that `model.build` names. It joins `files`."""
    from tierfed_export.model.from_onnx.conversion import convert  # Other models are spared the time to load it.

    path = job.locate(job.model.build)
    if not path.is_file():
        raise UsageError(f"model.build: there is no file {path}; its path is relative to the job file")
    if job.model.args:
        raise UsageError(f"{path} is an ONNX file, which takes no arguments; remove model.args")
    converted = convert(path, schema.input, schema.outputs, schema.task)
    files[path.name] = converted.contents
    if converted.note:
        warn_once(f"{path} {converted.note}")
    return converted.build


@cache
def warn_once(note: str) -> None:
    """Log a note, though a model is loaded several times for one export and its run."""
    log.warning("%s.", note)


def _find(job: Job, key: str, arguments: str, imports: ExitStack, files: dict[str, bytes]) -> Callable[..., Any]:
    """Import the function that a key of `[model]` names. Its file joins `files`."""
    named = getattr(job.model, key)
    if isinstance(named, Given):
        return cast(Callable[..., Any], named.value)
    if was_given(named):
        raise UsageError(f"model.{key} was given in Python as {named}, and this job has only its name; give it again")
    place, _, name = named.rpartition(":")
    if not place or not name:
        forms = f'"model.py:{key}" or "package.module:{key}"'
        if key == "build":
            forms += ", or name an .onnx file, which Keras and torch can export"
        raise UsageError(f"model.{key} is {named!r}; write it as {forms}")
    path = job.locate(place) if place.endswith(".py") else None
    if path and not path.is_file():
        raise UsageError(f"model.{key}: there is no file {path}; its path is relative to the job file")
    imports.enter_context(_importable((path.parent if path else job.folder).resolve(), files))
    with users_code(f"cannot load {place}", f"Mend that, or correct model.{key}"):
        module = _run(path) if path else importlib.import_module(place)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        offered = getattr(module, "__all__", None)
        fix = suggest(name, offered) if offered else f"define {name}({arguments}), or correct model.{key}"
        raise UsageError(f"{place} has no function {name!r}; {fix}")
    if module.__file__ and (path or not _in_library(Path(module.__file__))):
        file = Path(module.__file__).name
        contents = Path(module.__file__).read_bytes()
        if files.get(file, contents) != contents:  # Another file has that name.
            file = f"{key}_{file}"
        files[file] = contents
    return function


def _with_job_facts(build: Callable[..., object], schema: Schema) -> Callable[..., object]:
    """Bind the facts of the job that `build` asks for by keyword-only parameters."""
    facts: dict[str, object] = {"input": schema.input, "outputs": schema.outputs, "task": schema.task}
    facts["channels_last"] = schema.channels_last
    if schema.rate is not None:
        facts["rate"] = schema.rate
    if schema.categories:
        facts["categories"] = _count_codes(schema)
    asked = {
        parameter.name for parameter in signature(build).parameters.values() if parameter.kind is parameter.KEYWORD_ONLY
    }
    return partial(build, **{name: facts[name] for name in asked & facts.keys()})


def _count_codes(schema: Schema) -> tuple[int, ...]:
    """Count the codes of each value of a flattened sample, with that of unseen words. A number has none."""
    counts = [0] * prod(schema.input)
    for column, places in schema.category_places().items():
        for place in places:
            counts[place] = len(schema.categories[column]) + 1
    return tuple(counts)


def _in_library(path: Path) -> bool:
    """Say whether a file belongs to this package, torch or the standard library, and so not to the user."""
    return any(path.is_relative_to(folder) for folder in _LIBRARIES)


def _run(path: Path) -> ModuleType:
    """Run a Python file as a new module."""
    module = ModuleType(_MODULE)
    sys.modules[_MODULE] = module
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


@contextmanager
def _importable(folder: Path, files: dict[str, bytes]) -> Iterator[None]:
    """Let code import from a folder.

    Afterwards the folder's modules join `files` and are forgotten, since the next job may reuse their names.
    """
    known = set(sys.modules)
    no_bytecode = sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True  # A cached file would hide an edit made within the same second.
    importlib.invalidate_caches()
    try:
        yield
    finally:
        new = set(sys.modules) - known
        local = {_MODULE} | {name for name in new if "." not in name and _lies_in(folder, sys.modules[name])}
        for name in new:
            if name.partition(".")[0] in local:
                file = Path(getattr(sys.modules.pop(name), "__file__", None) or "")
                if name != _MODULE and file.suffix == ".py" and file.is_relative_to(folder):
                    files.setdefault(file.relative_to(folder).as_posix(), file.read_bytes())
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = no_bytecode


def _lies_in(folder: Path, module: ModuleType) -> bool:
    spec = getattr(module, "__spec__", None)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(Path(place).parent == folder for place in places if place)


@contextmanager
def users_code(what: str, fix: str) -> Iterator[None]:
    """Turn whatever the user's code raises into a `UsageError` that says what failed and how to fix it."""
    try:
        yield
    except TierfedError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{what}: {describe(error)}. {fix}") from error


def describe(error: BaseException) -> str:
    """Put an error in one line, with the last place in the user's code that it passed."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    return f"{place_of(error).prefix}{summary(error)}"
