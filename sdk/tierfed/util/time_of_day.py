"""Times of day. A clock counts local seconds from some midnight, and a window is text such as `22:00-06:00`."""

import re
from collections.abc import Iterable
from functools import cache
from math import inf

DAY = 86400.0
_TIME = re.compile(r"\s*(\d{1,2}):([0-5]\d)(?::([0-5]\d))?\s*")


def seconds_of(text: str) -> float:
    """Return the seconds from midnight to a time such as `06:30`, or raise ValueError."""
    found = _TIME.fullmatch(text)
    if found:
        seconds = 3600.0 * int(found[1]) + 60 * int(found[2]) + int(found[3] or 0)
        if seconds <= DAY:
            return seconds
    raise ValueError('write a time of day on the 24-hour clock, such as "06:30"')


@cache
def span(window: str) -> tuple[float, float]:
    """Return when a window opens and for how long, both in seconds."""
    times = re.split("[-\N{EN DASH}]", window)
    if len(times) != 2:
        raise ValueError('write it as two times of day, such as "22:00-06:00"')
    opens, closes = map(seconds_of, times)
    if opens == closes:
        raise ValueError('it closes when it opens; the whole day is "00:00-24:00"')
    return opens % DAY, (closes - opens) % DAY or DAY


def check_window(window: str) -> str:
    span(window)
    return window


def within(windows: Iterable[str], clock: float) -> bool:
    """Say whether any of the windows is open at this time."""
    return any((clock - opens) % DAY < length for opens, length in map(span, windows))


def until_change(windows: tuple[str, ...], clock: float) -> float:
    """Return the seconds until `within` next gives the other answer."""
    edges = [edge for opens, length in map(span, windows) for edge in (opens, opens + length)]
    waits = sorted((edge - clock) % DAY or DAY for edge in edges)
    return next((wait for wait in waits if within(windows, clock + wait + 0.5) != within(windows, clock)), inf)


def show(clock: float) -> str:
    """Return the time of day as `HH:MM`."""
    return f"{int(clock % DAY // 3600):02}:{int(clock % 3600 // 60):02}"
