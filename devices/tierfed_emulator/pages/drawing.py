"""What all charts share: their style, their colours, and being drawn once for a desk and once for a phone."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from tierfed_emulator.pages.page import Chart

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#555555", "#8c6d31")
WIDE = 11.0
NARROW = 4.0
"""The inches at which a chart's text has about the size of the page's, on a phone."""
_RASTER_DPI = 100
"""The resolution of marks that are too many to be drawn as shapes."""
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "tierfed",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebf0",
    "figure.dpi": 72,  # SVG's own.
}
Arguments = ParamSpec("Arguments")
Drawing = tuple[Figure, Mapping[str, str]]
"""A figure, and the colour of each name in its legend."""


def chart(draw: Callable[Concatenate[float, Arguments], Drawing]) -> Callable[Arguments, Chart]:
    """Turn a function that draws at a given width into one that returns the chart at both widths."""

    @wraps(draw)
    def at_both_widths(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Chart:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, in its own fonts.
            wide, legend = draw(WIDE, *arguments, **keywords)
            narrow, _ = draw(NARROW, *arguments, **keywords)
            return Chart(_encode(wide), _encode(narrow), legend)

    return at_both_widths


def colours_of(names: Sequence[str]) -> dict[str, str]:
    return {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(names)}


def _encode(figure: Figure) -> str:
    """Lay the figure out and draw it. If it had a layout engine of its own, `savefig` would draw it twice."""
    FigureCanvasSVG(figure)
    ConstrainedLayoutEngine().execute(figure)
    with io.BytesIO() as file:
        figure.savefig(file, format="svg", dpi=_RASTER_DPI, metadata={"Date": None, "Creator": None})
        return base64.b64encode(file.getvalue()).decode()
