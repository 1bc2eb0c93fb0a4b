"""Reporting the ways of looking at the world for which Python raises no audit event."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from tierfed_export.cache.facts import EVERY_NAME

Report = Callable[[str, tuple[Any, ...]], None]
"""Takes an event's name and its arguments, as an audit hook does."""

_FUNCTIONS = {
    "stat": [
        *(("os", name) for name in ("stat", "lstat", "access", "readlink")),
        *(("os.path", name) for name in ("exists", "lexists", "isfile", "isdir", "islink")),
    ],
    "read": [
        *((module, "safe_open") for module in ("safetensors", "safetensors.numpy", "safetensors.torch")),
        ("torch", "from_file"),
        ("torch.UntypedStorage", "from_file"),
    ],
    "load in onnxruntime": [("onnxruntime.InferenceSession", "__init__")],
}
"""The functions whose calls are reported as each event."""


@contextmanager
def probing(report: Report) -> Iterator[None]:
    """Inside this context, report each look at a file's status, at the environment, and for a module."""
    with ExitStack() as undo:
        for event, functions in _FUNCTIONS.items():
            for owner_name, name in functions:
                if owner := _loaded(owner_name):
                    _replace(undo, owner, name, _reporting(getattr(owner, name), event, report))
        for environment in (os.environ, getattr(os, "environb", None)):
            if environment is not None:
                _replace(undo, environment, "__class__", _reporting_environment(type(environment), report))
        finder = _ReportingFinder(report)
        sys.meta_path.insert(0, finder)
        undo.callback(sys.meta_path.remove, finder)
        yield


def _loaded(name: str) -> object:
    """Return a module that is loaded, or a class of one."""
    module, _, member = name.rpartition(".")
    return sys.modules.get(name) or getattr(sys.modules.get(module), member, None)


def _replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _reporting(function: Callable[..., Any], event: str, report: Report) -> Callable[..., Any]:
    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        paths = (value for value in (*args, *kwargs.values()) if isinstance(value, str | os.PathLike))
        if path := next(paths, None):
            report(event, (path, function.__name__))
        return function(*args, **kwargs)

    return call


def _reporting_environment(kind: Any, report: Report) -> type:
    class Environment(kind):  # type: ignore[misc]
        """The environment, which reports each variable that is read."""

        def __getitem__(self, name: Any) -> Any:
            if isinstance(name, str | bytes):
                report("variable", (os.fsdecode(name),))
            return super().__getitem__(name)

        def __iter__(self) -> Any:
            report("variable", (EVERY_NAME,))
            return super().__iter__()

    return Environment


class _ReportingFinder:
    """Reports each search for a module, and leaves the finding to the others."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        self._report("search", (name, sys.path if path is None else path))
