"""A picture of a few samples: signals, images, a table's columns, or a text's commonest tokens."""

import warnings
from math import ceil
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tierfed.data import Dataset
from tierfed.data.scaling import by_channel, scaled_inputs
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Indices
from tierfed_emulator.preview.layout import shortened
from tierfed_emulator.preview.ranges import MOST_CHANNELS, channel_names
from tierfed_emulator.preview.sentences import label_names

MOST_CLASSES = 10
MOST_COLUMNS = 16
MOST_ROWS = 20_000
"""A histogram is of at most so many samples."""
MOST_TOKENS = 40
_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}

Groups = list[tuple[str, Indices]]
"""The name and the rows of each class that is shown."""


def save_plot(data: Dataset, schema: Schema, file: Path, is_labelled: bool) -> None:
    """Draw some samples of each class in the way that suits their shape."""
    groups = _groups(data, schema) if is_labelled else [("no label", np.arange(len(data)))]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if schema.has_tokens:
            figure = _tokens(data, schema)
        elif _is_table(schema):
            figure = _columns(data, schema, groups, with_target=is_labelled and schema.task == "regression")
        elif _is_image(schema):
            figure = _images(data, schema, groups)
        else:
            figure = _signals(data, schema, groups)
        figure.savefig(file, dpi=110)


def _is_table(schema: Schema) -> bool:
    return len(schema.input) == 1 and len(channel_names(schema)) == schema.input[0]


def _is_image(schema: Schema) -> bool:
    if schema.window or schema.rate or len(schema.input) == 1:
        return False
    return len(schema.input) > 2 or not schema.has_channel_axis or min(schema.input) > MOST_CHANNELS


def _groups(data: Dataset, schema: Schema) -> Groups:
    """Find the rows of the commonest classes. Samples without classes make one group."""
    names = label_names(schema)
    if schema.task == "multi-label":
        counts = (data.y > 0.5).sum(axis=0)
    else:
        counts = np.bincount(data.y) if names else np.zeros(0)
    groups = []
    for label in sorted(np.argsort(-counts, kind="stable")[:MOST_CLASSES].tolist()):
        if counts[label]:
            is_member = data.y[:, label] > 0.5 if data.y.ndim > 1 else data.y == label
            groups.append((shortened(names[label]), np.flatnonzero(is_member)))
    return groups or [("", np.arange(len(data)))]


def _some(rows: Indices, most: int) -> Indices:
    """Draw a few rows, the same ones each time."""
    return np.sort(np.random.default_rng(0).choice(rows, min(most, len(rows)), replace=False))


def _grid(figure: Figure, groups: Groups, across: int, share: bool) -> list[tuple[Axes, int]]:
    """Lay out a row of panels for each class, and return each panel with the sample that it is to show."""
    lines = [(name, _some(rows, across)) for name, rows in groups]
    if len(groups) == 1:
        name, rows = groups[0]
        rows = _some(rows, 3 * across)
        lines = [(name, rows[start : start + across]) for start in range(0, len(rows), across)]
    figure.set_size_inches(11, 0.7 + 1.3 * len(lines))
    grid = figure.subplots(len(lines), across, squeeze=False, sharex=share, sharey=share)
    panels: list[tuple[Axes, int]] = []
    for (name, rows), line in zip(lines, grid, strict=True):
        line[0].set_ylabel(name, rotation=0, ha="right", va="center")
        panels += zip(line, rows.tolist(), strict=False)
        for unused in line[len(rows) :]:
            unused.set_visible(False)
    return panels


def _signals(data: Dataset, schema: Schema, groups: Groups) -> Figure:
    """Draw each channel as a line. Channels that are scaled apart are drawn so, since their units may differ."""
    figure = Figure()
    names = channel_names(schema)[:MOST_CLASSES]
    is_scaled = len(schema.std) > 1
    for axes, row in _grid(figure, groups, across=4, share=True):
        sample = data.x[row : row + 1]
        values = (
            scaled_inputs(sample, schema) if is_scaled else by_channel(sample, schema.channels, schema.channels_last)
        )
        channels = values.reshape(1, -1) if len(schema.input) == 1 else values[0, :MOST_CLASSES]
        lines = axes.plot(np.arange(channels.shape[1]) / (schema.rate or 1), channels.T, linewidth=0.8)
    if len(names) > 1:
        figure.legend(lines, list(map(shortened, names)), loc="outside upper center", ncols=min(len(names), 6))
    along = "Seconds" if schema.rate else "Readings"
    figure.supxlabel(f"{along}. Values are scaled by mean and std" if is_scaled else along, fontsize=9)
    return figure


def _images(data: Dataset, schema: Schema, groups: Groups) -> Figure:
    figure = Figure()
    panels = _grid(figure, groups, across=8, share=False)
    pictures = np.stack([_picture(data.x[row], schema) for _, row in panels])
    least = np.fmin.reduce(pictures, axis=None)
    span = np.fmax.reduce(pictures, axis=None) - least
    for (axes, _), picture in zip(panels, np.nan_to_num((pictures - least) / (span or 1)), strict=True):
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set(xticks=[], yticks=[], frame_on=False)
    return figure


def _picture(sample: Array, schema: Schema) -> Array:
    """Return a sample's three colours, or else its first plane."""
    planes = np.moveaxis(sample, -1, 0) if schema.channels_last and sample.ndim > 2 else sample
    planes = planes.reshape(-1, *planes.shape[-2:])
    return np.moveaxis(planes[:3], 0, -1) if len(planes) in (3, 4) else np.asarray(planes[0])


def _columns(data: Dataset, schema: Schema, groups: Groups, with_target: bool) -> Figure:
    """Draw each column's histogram by class, or for a regression the first target against it."""
    names = channel_names(schema)[:MOST_COLUMNS]
    across = min(4, len(names))
    down = ceil(len(names) / across)
    figure = Figure(figsize=(max(5, 2.8 * across), 0.6 + 2.1 * down))
    chosen = [_some(rows, ceil(MOST_ROWS * len(rows) / len(data))) for _, rows in groups]
    samples = [data.x[rows] for rows in chosen]
    for place, name in enumerate(names):
        axes = figure.add_subplot(down, across, place + 1, title=shortened(name))
        values = [rows[:, place].astype(np.float64) for rows in samples]
        words = schema.categories.get(name, ())
        if with_target:
            axes.plot(values[0], data.y[chosen[0], 0], ".", markersize=3, alpha=0.4)
        else:
            bins: Any = np.arange(len(words) + 1) - 0.5 if words else 24
            present = [column[~np.isnan(column)] for column in values]
            axes.hist(present, bins, stacked=True, rwidth=0.9)
        if 0 < len(words) <= MOST_COLUMNS:
            axes.set_xticks(range(len(words)), list(map(shortened, words)), rotation=30, ha="right")
    figure.supylabel(shortened((schema.label or ["y"])[0]) if with_target else "Samples", fontsize=9)
    if len(groups) > 1:
        keys = [Patch(color=f"C{place}") for place in range(len(groups))]
        figure.legend(keys, [name for name, _ in groups], loc="outside upper center", ncols=min(len(groups), 5))
    return figure


def _tokens(data: Dataset, schema: Schema) -> Figure:
    tokens, counts = np.unique(data.x[_some(np.arange(len(data)), MOST_ROWS)].astype(np.int64), return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:MOST_TOKENS]
    characters = schema.characters or ""
    names = [repr(characters[token]) if token < len(characters) else str(token) for token in tokens[commonest]]
    figure = Figure(figsize=(11, 3.5))
    axes = figure.add_subplot(title="The commonest tokens", ylabel="% of tokens")
    axes.bar(range(len(names)), 100 * counts[commonest] / counts.sum(), tick_label=names)
    return figure
