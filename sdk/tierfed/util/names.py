"""Names that end up in topics and file names, and so are kept to safe characters."""

import re
from collections.abc import Iterable

MAX_ID = 64
MAX_TIER_NAME = 16


def name_pattern(longest: int) -> str:
    """Return the regular expression for a safe name of up to so many characters."""
    return rf"^[A-Za-z0-9][A-Za-z0-9_.-]{{0,{longest - 1}}}\Z"


def _checked(name: str, longest: int) -> str:
    if not re.match(name_pattern(longest), name):
        raise ValueError(
            f"use 1 to {longest} ASCII letters, digits, '-', '_' or '.', starting with a letter or a digit"
        )
    return name


def check_id(name: str) -> str:
    """Return a device's id, or raise ValueError if it is not a safe name."""
    return _checked(name, MAX_ID)


def check_tier_name(name: str) -> str:
    """Return a tier's name, or raise ValueError if it is not a safe name."""
    return _checked(name, MAX_TIER_NAME)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the nearest known one, or else all of them."""
    names = list(known)
    from difflib import get_close_matches

    if close := get_close_matches(word.lower(), names, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(names)}"


def in_number_order(name: str) -> tuple[str, int, str]:
    """Return a sort key that puts `pi-2` before `pi-10`."""
    return name.rstrip("0123456789"), len(name), name


def printable(text: str) -> str:
    """Keep a peer's text from steering the terminal that shows it."""
    return "".join(character if character.isprintable() else " " for character in text)
