"""Results that are kept from one command to the next, for as long as nothing that went into them has changed.

Only a command may use them. Its process is new, whereas a Python program may have changed anything that a model sees.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from tierfed_export.cache import facts, libraries, store
from tierfed_export.cache.transcript import Said, repeat, transcribing
from tierfed_export.cache.watch import Watch
from tierfed_export.progress import Progress

_T = TypeVar("_T")
_SETTINGS = ("TORCH", "PYTORCH", "ATEN_", "ONEDNN_", "DNNL_", "MKL_")
"""Variables that begin so are read by torch as it loads, or by its compiled code."""
_SCRIPTS = "_tierfed_"
"""A user's file that is run afresh each time, and not imported, is a module whose name begins so."""


class _Entry(msgspec.Struct):
    """A kept result, with what it rests on and what was said as it was made."""

    facts: facts.Facts
    transcript: list[Said]
    result: msgspec.Raw


@dataclass(frozen=True)
class Found(Generic[_T]):
    """A result that is still current."""

    result: _T
    transcript: list[Said]

    def repeat(self, progress: Progress) -> _T:
        """Say again what was said as the result was made, and return it."""
        repeat(self.transcript, progress)
        return self.result


class Results:
    """The kept results, as one process sees them."""

    def __init__(self) -> None:
        self._began_ns = time.time_ns() - time.process_time_ns()
        self._environment = dict(os.environ)
        self._first_modules = set(libraries.module_files())
        self._users_code = Watch(self._environment)
        self._scripts: dict[str, str] = {}
        self._told: set[str] = set()

    def tell(self, line: str) -> None:
        """Print a line about the cache, once for all the exports of a command."""
        if line not in self._told:
            self._told.add(line)
            print(line, file=sys.stderr)

    def find(self, key: object, kind: type[_T]) -> Found[_T] | None:
        """Return the result that is kept under a key, if all that it rests on still holds."""
        try:
            entry = msgspec.msgpack.decode(store.read(self._name(key)) or b"", type=_Entry)
            if entry.facts.hold(self._environment):
                return Found(msgspec.msgpack.decode(entry.result, type=kind), entry.transcript)
        except (msgspec.DecodeError, OSError):
            pass
        return None

    def make(
        self, key: object, compute: Callable[[Progress], _T], progress: Progress, runs_users_code: bool = True
    ) -> tuple[_T, str | None]:
        """Compute a result and keep it. Return it, with the reason if it could not be kept."""
        watch = self._users_code if runs_users_code else Watch(self._environment)
        name = self._name(key)
        transcript: list[Said] = []
        with transcribing(transcript, progress) as report, watch.on():
            result = compute(report)
        if watch.doubt:
            return result, f"your code {watch.doubt}"
        if not watch.facts.hold(self._environment):
            return result, "a file changed meanwhile"
        seen = msgspec.structs.replace(watch.facts, files=dict(watch.facts.files), modules=dict(watch.facts.modules))
        if doubt := self._add_modules(seen):
            return result, doubt
        try:
            encoded = msgspec.Raw(msgspec.msgpack.encode(result))
            store.write(name, msgspec.msgpack.encode(_Entry(seen, transcript, encoded)))
        except (OSError, UnicodeEncodeError) as error:
            return result, f"the cache cannot take it ({error})"
        return result, None

    @contextmanager
    def running(self, script: Path) -> Iterator[None]:
        """Follow other code of the user's, such as a policy, since a model may share the modules that it imports.

        A change to the script itself costs an export only if it imports such modules, or sets variables.
        """
        seen = self._users_code.facts
        path = str(script.absolute())
        is_new = path not in seen.files
        before = (_users_modules(), dict(os.environ))
        with self._users_code.on():
            yield
        if (_users_modules(), dict(os.environ)) != before:
            self._scripts[path] = facts.contents_of(path)
        if is_new:
            seen.files.pop(path, None)
            seen.contents.pop(path, None)

    def _add_modules(self, seen: facts.Facts) -> str | None:
        """Add to the facts every module that is loaded. Say so if one of them cannot be vouched for."""
        search_path = tuple(str(Path(folder).absolute()) for folder in sys.path)
        for name, file in libraries.module_files().items():
            if name.startswith(_SCRIPTS) or file in seen.files:
                continue
            if not (libraries.is_installed(file) or libraries.is_own(name) or name in self._first_modules):
                return f"{name} was imported earlier"
            seen.files[file] = facts.signature(file)
            if facts.changed_at(seen.files[file]) >= self._began_ns:
                return f"{file} changed meanwhile"
            if "." not in name and name not in sys.stdlib_module_names:
                seen.modules.setdefault((name, search_path), facts.origin(name, search_path))
        return None

    def _name(self, key: object) -> str:
        """Digest a key, with the interpreter, its packages and its settings."""
        folders = [str(Path(folder).absolute()) for folder in sys.path]
        packages = [facts.names_in(folder) for folder in folders if libraries.is_installed(folder)]
        interpreter = (sys.version, sys.flags.optimize, sys.warnoptions, str(Path.cwd()), folders, packages)
        settings = sorted(setting for setting in self._environment.items() if setting[0].startswith(_SETTINGS))
        return facts.digest_of((key, interpreter, settings, self._scripts))


_in_use: list[Results] = []


@contextmanager
def keeping_results(is_wanted: bool) -> Iterator[None]:
    """Inside this context, exports are kept and used again. A command enters it before any code of the user's runs."""
    if is_wanted:
        _in_use.append(Results())
    try:
        yield
    finally:
        _in_use.clear()


def kept_results() -> Results | None:
    """Return the kept results, if the running command uses them."""
    return _in_use[-1] if _in_use else None


def _users_modules() -> set[str]:
    files = libraries.module_files()
    others = (name for name in files if not (libraries.is_own(name) or name.startswith(_SCRIPTS)))
    return {name for name in others if not libraries.is_known(name, files[name])}
