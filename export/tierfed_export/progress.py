"""The lines by which export tells how it is getting on."""

from collections.abc import Callable

Progress = Callable[[str], None]


class Step(str):
    """A line of progress that only names the work in hand. Where a kept result spares that work, it is left out."""
