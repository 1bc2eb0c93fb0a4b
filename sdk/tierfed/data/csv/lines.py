"""The lines of a table's file, a block at a time, so that its text is never in memory as a whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from tierfed.data.limits import MAX_LINE
from tierfed.errors import UsageError

SMALLEST_BLOCK = 1 << 15
LARGEST_BLOCK = 1 << 18
"""Blocks grow from the smallest number of characters to the largest, so that they stay small beside the data."""

Cleaning = Callable[[str], str]
"""A change to some whole lines of a file's text, which keeps their number."""


class Block(NamedTuple):
    """Some whole lines of a file."""

    text: str
    line: int
    """The number of its first line."""
    is_ended: bool = True
    """False for a last line with no line ending, which a logger may still be writing."""


@dataclass
class Bookmark:
    """Where reading goes on. It always stands at the start of a line."""

    line: int = 1
    position: int = 0


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open a user's text file, in the job's encoding."""
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        raise UsageError(not_text(path, "is", encoding)) from error


def not_text(path: Path, verb: str, encoding: str | None) -> str:
    """Return the message about a file that is not text in this encoding."""
    form = "CSV UTF-8" if path.suffix.lower() == ".csv" else "UTF-8"
    return (
        f"{path} {verb} not {encoding or 'UTF-8'} text; save it as {form}, or name its encoding under [data], "
        'such as encoding = "cp1252" or encoding = "utf-16"'
    )


@dataclass(frozen=True)
class Lines:
    """A text file, and the cleanings that make its lines plain rows."""

    path: Path
    encoding: str | None = None
    cleanings: tuple[Cleaning, ...] = ()

    def first(self, count: int) -> list[str]:
        """Return the first lines, with their endings."""
        with open_text(self.path, self.encoding) as file:
            lines = [self._line(file, number) for number in range(1, count + 1)]
        if "\0" in lines[0]:
            raise UsageError(not_text(self.path, "has zero bytes: it is damaged, or", self.encoding))
        return [self._cleaned(line) for line in lines if line]

    def blocks(self, first_line: int, bookmark: Bookmark | None = None) -> Iterator[Block]:
        """Yield the text from a line on, or from a bookmark beyond it. The bookmark moves past every ended line."""
        bookmark = bookmark or Bookmark()
        with open_text(self.path, self.encoding) as file:
            file.seek(bookmark.position)
            line = bookmark.line
            while line < first_line:
                self._line(file, line)
                line += 1
            characters = 0
            while True:
                start = file.tell()
                text = self._whole_rows(file, min(max(SMALLEST_BLOCK, characters // 32), LARGEST_BLOCK), line)
                unended = text[text.rfind("\n") + 1 :]
                if unended.count('"') % 2 and text.count('"') % 2 == 0:
                    unended = ""  # The last line closes a cell of several lines.
                if ended := text.removesuffix(unended):
                    yield Block(self._cleaned(ended), line)
                    line += text.count("\n")
                    characters += len(text)
                    if unended:
                        file.seek(start)
                        file.read(len(ended))
                    bookmark.line = line
                    bookmark.position = file.tell()
                if unended:
                    yield Block(self._cleaned(unended), line, is_ended=False)
                if not text.endswith("\n"):
                    return

    def _whole_rows(self, file: TextIO, characters: int, line: int) -> str:
        """Read about so many characters, and on to the end of a line that is not within quotes."""
        parts = [file.read(characters)]
        line += parts[0].count("\n")
        parts.append(self._line(file, line))
        quotes = sum(part.count('"') for part in parts)
        further = 0
        while quotes % 2 and parts[-1].endswith("\n") and further < LARGEST_BLOCK:
            line += 1
            parts.append(self._line(file, line))
            quotes += parts[-1].count('"')
            further += len(parts[-1])
        return "".join(parts)

    def _line(self, file: TextIO, number: int) -> str:
        line = file.readline(MAX_LINE + 1)
        if len(line) > MAX_LINE:
            raise UsageError(f"{self.path}, line {number} is over {MAX_LINE:,} characters; use an .npz")
        return line

    def _cleaned(self, text: str) -> str:
        for clean in self.cleanings:
            text = clean(text)
        return text
