"""Noting all that a computation reads, and whether it does anything that a kept result could not stand for."""

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

from tierfed_export.cache import facts, libraries
from tierfed_export.cache.probes import probing

_BEYOND_SIGHT = {
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"), "starts a program"),
    **dict.fromkeys(("os.fork", "os.forkpty", "_winapi.CreateProcess"), "starts a process"),
    **dict.fromkeys(("socket.connect", "socket.getaddrinfo", "socket.sendto"), "uses the network"),
    **dict.fromkeys(("os.remove", "os.rename", "os.truncate", "os.link", "os.symlink"), "writes a file"),
    "ctypes.dlopen": "loads compiled code",
    "sqlite3.connect": "opens a database",
    "builtins.input": "asks for input",
    "load in onnxruntime": "loads a file in onnxruntime",
}
_NEW_SCRATCH = "tempfile.mkdtemp"
_WITH_A_PATH = {"open", "os.listdir", "os.scandir", "os.remove", "read", "stat"}
_EVENTS = {*_BEYOND_SIGHT, *_WITH_A_PATH, _NEW_SCRATCH, "import", "variable", "search"}
_ASKING_THE_KIND = {"exists", "lexists", "is_dir", "isdir", "islink", "is_symlink", "resolve", "realpath", "mkdir"}
"""Through these functions, code learns only what kind of thing a path is."""
_watches: list["Watch"] = []


class Watch:
    """Gathers facts while it is on. It keeps them from one time to the next, as modules keep what they have read."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        """`environment` has the variables with which the process began."""
        self.facts = facts.Facts()
        self.doubt: str | None = None
        """What the code has done that cannot be followed, such as `starts a program`."""
        self._environment = environment
        self._other_threads: set[int | None] = set()
        self._scratch: tuple[str, ...] = ()
        self._noting = threading.local()

    @contextmanager
    def on(self) -> Iterator[None]:
        """Inside this context, follow this thread and those that it starts."""
        _add_audit_hook()
        self._other_threads = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        _watches.append(self)
        try:
            with probing(_dispatch):
                yield
        finally:
            _watches.remove(self)

    def see(self, event: str, args: tuple[Any, ...]) -> None:
        """Take an event. It never raises, since that would stop the code that is being watched."""
        if getattr(self._noting, "now", False) or threading.get_ident() in self._other_threads:
            return
        self._noting.now = True
        try:
            callers = list(_callers())
            if event == _NEW_SCRATCH:
                self._scratch += (_absolute(args[0]),)
            elif event == "search" or not (_is_loading_a_library(callers) or self._is_scratch(event, args, callers)):
                self._note(event, args, callers)
        except Exception as error:
            self.doubt = self.doubt or f"reads something that cannot be followed ({error})"
        finally:
            self._noting.now = False

    def _is_scratch(self, event: str, args: tuple[Any, ...], callers: list[FrameType]) -> bool:
        """Say whether an event only concerns a temporary folder, which holds nothing from before and leaves nothing."""
        if any(frame.f_globals.get("__name__") == "tempfile" for frame in callers):
            return True
        return bool(self._scratch) and event in _WITH_A_PATH and _absolute(args[0]).startswith(self._scratch)

    def _note(self, event: str, args: tuple[Any, ...], callers: list[FrameType]) -> None:
        found = self.facts
        is_importing = callers[0].f_code.co_filename.startswith("<frozen importlib._bootstrap")
        if event == "search":
            search = (args[0].rpartition(".")[2], tuple(map(_absolute, args[1])))
            found.modules.setdefault(search, facts.origin(*search))
        elif event == "import":
            name, compiled = args[:2]
            if compiled and not libraries.is_known(name, compiled):
                self.doubt = self.doubt or f"imports {name.partition('.')[0]}, whose compiled code may read any file"
        elif event == "open":
            self._note_opening(args[0], args[2], is_importing)
        elif is_importing:
            return  # Python lists folders and writes bytecode. The search and the source say all that matters.
        elif event == "variable":
            name = args[0].upper() if sys.platform == "win32" else args[0]
            found.variables[name] = facts.variable(name, self._environment)
        elif event == "os.listdir":
            found.names.setdefault(_absolute(args[0]), facts.names_in(_absolute(args[0])))
        elif event == "os.scandir":
            found.entries.setdefault(_absolute(args[0]), facts.entries_in(_absolute(args[0])))
        elif event == "read":
            found.note_file(_absolute(args[0]))
        elif event == "stat":
            self._note_status(_absolute(args[0]), {args[1], *(frame.f_code.co_name for frame in callers[:3])})
        else:
            self.doubt = self.doubt or _BEYOND_SIGHT[event]

    def _note_opening(self, file: Any, flags: int, is_importing: bool) -> None:
        is_written = flags & (os.O_WRONLY | os.O_RDWR)
        if is_importing and is_written:
            return
        path = _absolute(file)
        if is_importing:
            with suppress(ValueError):  # It is no file of bytecode.
                path = source_from_cache(path)
        if path == os.devnull:
            return
        if is_written:
            self.doubt = self.doubt or "writes a file"
        elif Path(path).exists() and not (Path(path).is_file() or Path(path).is_dir()):
            self.doubt = self.doubt or f"reads {path}, which is no plain file"
        else:
            self.facts.note_file(path)

    def _note_status(self, path: str, functions: set[str]) -> None:
        """Note a look at a path's status. A file counts as read, since compiled code may go on to read it unseen."""
        self.facts.places.setdefault(path, facts.place(path))
        if Path(path).is_file() or _ASKING_THE_KIND.isdisjoint(functions):
            self.facts.note_file(path)


@cache
def _add_audit_hook() -> None:
    sys.addaudithook(_dispatch)  # Python lets none be removed.


def _dispatch(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS and _watches:
        _watches[-1].see(event, args)


def _callers() -> Iterator[FrameType]:
    """Yield the frames that led to an event, innermost first, as far as the module that is being loaded."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    while frame:
        yield frame
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back


def _is_loading_a_library(callers: list[FrameType]) -> bool:
    outermost = callers[-1]
    name = outermost.f_globals.get("__name__", "")
    return outermost.f_code.co_name == "<module>" and libraries.is_known(name, outermost.f_code.co_filename)


def _absolute(path: Any) -> str:
    """Spell a path in full, but with its links. Only Linux can tell that of a descriptor."""
    if isinstance(path, int):
        return str(Path(f"/proc/self/fd/{path}").readlink())
    return str(Path(os.fsdecode(path or ".")).absolute())
