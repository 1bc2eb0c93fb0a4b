"""Comparing names as people type them, and quoting them in messages."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from tierfed.util.names import printable

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))
# NFKC would do this too, but would also turn ten squared into 102.
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}


def tidy(text: str) -> str:
    """Drop the differences that nobody can see."""
    visible = text if text.isascii() else unicodedata.normalize("NFC", text).translate(_INVISIBLE)
    return " ".join(visible.split())


def fold(text: str) -> str:
    """Return the form in which two names are compared: tidy, in plain width, and without case."""
    return tidy(text if text.isascii() else text.translate(_FULL_WIDTH)).casefold()


def quote(text: str) -> str:
    """Quote text for a message, cut short if it is long."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


def listing(names: Sequence[str], most: int = 16) -> str:
    """List names for a message, up to `most` of them."""
    shown = ", ".join(printable(name[:40]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def nearest(word: str, known: Sequence[str], cutoff: float = 0.6) -> str | None:
    """Return the known name that a word is most likely meant for, or None."""
    spellings = {fold(name): name for name in known}
    close = get_close_matches(fold(word)[:100], spellings, n=1, cutoff=cutoff)
    return spellings[close[0]] if close else None


def toml_line(key: str, names: Iterable[str]) -> str:
    """Return a line that can be pasted into a job file."""
    return printable(f"{key} = {json.dumps(list(names), ensure_ascii=False)}")
