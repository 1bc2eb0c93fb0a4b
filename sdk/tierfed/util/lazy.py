"""Loading a role's code only when it is used, so that `tierfed --help` needs none of the extras."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from tierfed.errors import UsageError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the `pip install` line that mends it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(install_line(error.name, extra)) from error


@contextmanager
def collector_paused() -> Iterator[None]:
    """Import a large package without searching its objects for garbage, which takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # Together these make every object an old one, and those are seldom searched.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def install_line(package: str | None, extra: str) -> str:
    """Return the message that tells how to install the extra which has this package."""
    return (
        f"this needs {package}, which is not installed. From your tierfed checkout, run: "
        f"pip install '.[{extra}]' (the extra is tierfed[{extra}])"
    )


def exports(package: str, modules: Mapping[str, str], extra: str) -> Callable[[str], Any]:
    """Make a package's `__getattr__`, which imports each public name from its module on first use."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with needs_extra(extra):
            return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find
