"""What a computation says as it runs, kept so that it can be said again."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, Literal, TextIO

import msgspec

from tierfed_export.progress import Progress, Step


class Said(msgspec.Struct, array_like=True):
    """One thing that was said, and by which way."""

    way: Literal["printed", "logged", "progress"]
    text: str
    logger: str = ""
    level: int = 0


def repeat(transcript: list[Said], progress: Progress) -> None:
    for said in transcript:
        if said.way == "logged":
            logging.getLogger(said.logger).log(said.level, "%s", said.text)
        elif said.way == "progress":
            progress(said.text)
        else:
            sys.stderr.write(said.text)


@contextmanager
def transcribing(transcript: list[Said], progress: Progress) -> Iterator[Progress]:
    """Inside this context, add to a transcript all warnings, what goes to standard error, and the progress."""
    stream = sys.stderr

    def report(line: str) -> None:
        if not isinstance(line, Step):
            transcript.append(Said("progress", line))
        with redirect_stderr(stream):
            progress(line)

    handler = _Handler(transcript)
    logging.getLogger().addHandler(handler)
    try:
        # A fresh context shows again the warnings that Python would give only once in a process.
        with warnings.catch_warnings(), redirect_stderr(_Tee(stream, transcript)):
            yield report
    finally:
        logging.getLogger().removeHandler(handler)


class _Handler(logging.Handler):
    """Adds logged warnings to a transcript."""

    def __init__(self, transcript: list[Said]) -> None:
        super().__init__(logging.WARNING)
        self._transcript = transcript

    def emit(self, record: logging.LogRecord) -> None:
        self._transcript.append(Said("logged", record.getMessage(), record.name, record.levelno))


class _Tee:
    """A stream that also adds what is written to a transcript."""

    def __init__(self, stream: TextIO, transcript: list[Said]) -> None:
        self._stream = stream
        self._transcript = transcript

    def write(self, text: str) -> int:
        self._transcript.append(Said("printed", text))
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
