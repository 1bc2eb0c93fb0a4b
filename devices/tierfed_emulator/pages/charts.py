"""Charts, each as base64 SVG."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from math import ceil
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tierfed.util.names import in_number_order
from tierfed_broker.status import Status
from tierfed_emulator.baselines.results import Baselines
from tierfed_emulator.formatting import time_unit
from tierfed_emulator.holdings import Holdings
from tierfed_emulator.runs.checkpoint import Curve

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#555555", "#8c6d31")
MOST_ROWS = 60
LONGEST_LABEL = 24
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
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
Arguments = ParamSpec("Arguments")


def _chart(draw: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    """Make a function that draws a figure return it as base64 SVG, in the pages' style."""

    @wraps(draw)
    def encode(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> str:
        with matplotlib.rc_context(_STYLE), io.BytesIO() as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, in its own fonts.
            draw(*arguments, **keywords).savefig(file, format="svg", metadata={"Date": None, "Creator": None})
            return base64.b64encode(file.getvalue()).decode()

    return encode


def _colours(names: Sequence[str]) -> dict[str, str]:
    return {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(names)}


def _legend(figure: Figure, colours: Mapping[str, str]) -> None:
    lines = [Line2D([], [], color=colour, linewidth=3) for colour in colours.values()]
    figure.legend(lines, list(colours), loc="outside upper center", ncols=min(len(colours), 4))


def _score_curve(
    run: Status, tier: str, in_percent: bool, unit_seconds: float
) -> tuple[list[tuple[float, float, float | None]], list[float]]:
    """List the costs so far (time, megabytes and joules) and the score, for each round that scored the tier."""
    costs = []
    values = []
    for entry in run.history:
        score = entry.merit(tier) if in_percent else entry.rmse[tier]
        if score is not None:
            costs.append((entry.seconds / unit_seconds, (entry.bytes_up + entry.bytes_down) / 1e6, entry.joules))
            values.append(100 * score if in_percent else score)
    return costs, values


@_chart
def scores(lines: Mapping[str, Sequence[tuple[Status, str]]], target: float | None) -> Figure:
    """Plot scores against time, bytes and joules. Each named line is entry tier of each of some runs."""
    runs = [run for members in lines.values() for run, _ in members]
    in_percent = any(accuracy is not None for run in runs for accuracy in run.accuracy.values())
    size, unit = time_unit(max(run.history[-1].seconds if run.history else 0 for run in runs))
    figure = Figure((11, 3.6))
    colours = _colours(list(lines))
    panels = figure.subplots(1, 3, sharey=True)
    for name, members in lines.items():
        for run, tier in members:
            costs, values = _score_curve(run, tier, in_percent, size)
            marker = "." if len(values) < 15 else ""
            alpha = 1 if len(members) == 1 else 0.7
            for index, panel in enumerate(panels):
                panel.plot([cost[index] for cost in costs], values, color=colours[name], marker=marker, alpha=alpha)
    for panel, label in zip(panels, (f"Time, {unit}", "Bytes up and down, MB", "Training and radio, J"), strict=True):
        panel.set_xlabel(label)
        panel.set_xlim(left=0)
        if target:
            panel.axhline(100 * target, color="#526071", linestyle=":")
    panels[0].set_ylabel(f"{runs[0].measure.heading}, %" if in_percent else "RMSE")
    _legend(figure, colours)
    return figure


@_chart
def batteries(curves: Mapping[str, Curve], reserve: float, seconds: float) -> Figure:
    """Plot each battery's charge over time, in a colour for its kind of board."""
    figure = Figure((11, 3.6))
    size, unit = time_unit(seconds)
    kinds = {name: name.rpartition("-")[0] for name in curves}
    panel = figure.subplots()
    colours = _colours(list(dict.fromkeys(kinds.values())))
    for name, curve in curves.items():
        times = [time / size for time, _ in curve.points]
        charges = [100 * charge for _, charge in curve.points]
        panel.plot(times, charges, color=colours[kinds[name]], linewidth=1.2)
    panel.axhline(100 * reserve, color="#c8372a", linestyle=":")
    panel.annotate(
        "reserve", (1, 100 * reserve), xycoords=("axes fraction", "data"), ha="right", va="bottom", color="#c8372a"
    )
    panel.set(xlabel=f"Time, {unit}", ylabel="Charge, %", ylim=(0, 103), xlim=(0, None))
    _legend(figure, colours)
    return figure


@_chart
def participation(status: Status) -> Figure:
    """Plot a row for each device, with a mark for each of its updates that was merged."""
    names = sorted(status.devices, key=in_number_order)
    rows = {name: row for row, name in enumerate(names)}
    figure = Figure((11, 1.3 + 0.17 * min(len(names), MOST_ROWS)))
    size, unit = time_unit(status.history[-1].seconds)
    panel = figure.subplots()
    colours = _colours(list(status.tiers))
    marks = [
        (entry.seconds / size, rows[name], colours[tier])
        for entry in status.history
        for name, tier in zip(entry.devices, entry.tiers, strict=True)
    ]
    times, places, shades = zip(*marks, strict=True)
    crowded = len(names) > MOST_ROWS
    panel.scatter(
        times, places, c=shades, s=2 if crowded else 70, marker="|", linewidths=2.5, rasterized=len(marks) > 3000
    )
    labelled = names[:: ceil(len(names) / MOST_ROWS)]
    panel.set_yticks([rows[name] for name in labelled], labelled)
    panel.set(xlabel=f"Time, {unit}", ylim=(len(names) - 0.3, -0.7), xlim=(0, None))
    _legend(figure, colours)
    return figure


@_chart
def shares(bars: Mapping[str, Mapping[str, float]]) -> Figure:
    """Plot bars that are each divided among the tiers."""
    figure = Figure((11, 1.1 + 0.4 * len(bars)))
    panel = figure.subplots()
    colours = _colours(list(next(iter(bars.values()))))
    for name, parts in bars.items():
        left = 0.0
        total = sum(parts.values()) or 1
        for tier, part in parts.items():
            width = 100 * part / total
            bar = panel.barh(name, width, left=left, color=colours[tier])
            label = f"{width:.0f}%" if width >= 3 else ""
            panel.bar_label(bar, [label], label_type="center", color="white", weight="bold")
            left += width
    panel.set(xlim=(0, 100), xlabel="Share, %")
    panel.invert_yaxis()
    panel.grid(False)
    _legend(figure, colours)
    return figure


@_chart
def baselines(measured: Baselines) -> Figure:
    """Plot a row for each tier, with the fleet's score beside those of its devices alone and of the pooled data."""
    figure = Figure((11, 1.2 + 0.6 * len(measured.tiers)))
    panel = figure.subplots()
    colours = {"Alone: mean and range": "#555555", "Fleet": "#d55e00", "Pooled": "#56b4e9"}
    alone_colour, fleet_colour, pooled_colour = colours.values()
    scale = 1 if measured.metric == "rmse" else 100
    for row, tier in enumerate(measured.tiers.values()):
        # Each of the three has a height of its own within the row, so that equal scores do not hide each other.
        if alone := tier.alone:
            panel.plot([scale * alone.min, scale * alone.max], [row - 0.2] * 2, color=alone_colour, marker="|")
            panel.plot(scale * alone.mean, row - 0.2, color=alone_colour, marker="o")
        if tier.fleet is not None:
            panel.plot(scale * tier.fleet, row, color=fleet_colour, marker="D")
        if tier.pooled is not None:
            panel.plot(scale * tier.pooled, row + 0.2, color=pooled_colour, marker="s")
    panel.set_yticks(range(len(measured.tiers)), list(measured.tiers))
    label = "RMSE, lower is better" if measured.metric == "rmse" else f"{measured.measure.heading}, %"
    panel.set(xlabel=_label(label, 60), ylim=(len(measured.tiers) - 0.5, -0.5))
    _legend(figure, colours)
    return figure


@_chart
def holdings(held: Holdings) -> Figure:
    """Plot a row for each device and a column for each class, with the number of samples in each cell."""
    classes = [_label(name) for name in held.classes]
    is_slanted = max(map(len, classes)) * len(classes) > 110
    figure = Figure((11, (2.2 if is_slanted else 1.1) + 0.2 * len(held.devices)))
    panel = figure.subplots()
    colours = _colours(held.all_tiers)
    hues = np.array([to_rgb(colours[tier]) for tier in held.tiers])
    # The root keeps a few samples visible beside many. No cell is so dark that its number cannot be read.
    depths = 0.75 * np.sqrt(held.counts / max(1, held.counts.max()))
    shades = 1 - depths[:, :, None] * (1 - hues[:, None, :])
    panel.pcolormesh(shades, edgecolors="white", linewidth=1)
    for row, column in np.argwhere(held.counts):
        panel.text(column + 0.5, row + 0.5, f"{held.counts[row, column]:,}", ha="center", va="center", size=7)
    rows = [f"{_label(name)}, {tier}" for name, tier in zip(held.devices, held.tiers, strict=True)]
    slant: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_slanted else {}
    panel.set_xticks(np.arange(len(classes)) + 0.5, classes, **slant)
    panel.set_yticks(np.arange(len(rows)) + 0.5, rows)
    panel.set_xlabel("Class")
    panel.invert_yaxis()
    panel.grid(False)
    _legend(figure, colours)
    return figure


def _label(text: str, longest: int = LONGEST_LABEL) -> str:
    """Shorten a user's text in its middle, and drop the control characters, which SVG does not allow."""
    text = "".join(character if character.isprintable() else " " for character in text)
    if len(text) <= longest:
        return text
    kept = (longest - 1) // 2
    return f"{text[:kept]}…{text[-kept:]}"
