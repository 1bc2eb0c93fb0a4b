"""Tables as plain lines, which stay whole when they are piped or pasted."""

from collections.abc import Sequence

from rich.cells import cell_len

from tierfed.util.names import printable

LONGEST_NAME = 24


def shortened(name: str) -> str:
    """Return a user's name for something, cut to fit a heading."""
    return printable(name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 3] + "...")


def aligned(rows: Sequence[Sequence[str]], names: int = 1) -> list[str]:
    """Pad the cells into columns. The first few hold names and lie to the left, and the rest to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for place, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            cells.append(cell + padding if place < names else padding + cell)
        lines.append(("  " + "  ".join(cells)).rstrip())
    return lines
