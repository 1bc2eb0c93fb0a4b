"""The range of each input and target, before any scaling."""

from collections.abc import Sequence
from math import ceil, prod

import numpy as np

from tierfed.data import Dataset
from tierfed.data.lazy import Rows, blocks, select
from tierfed.data.scaling import Moments, by_channel
from tierfed.schema import Schema
from tierfed_emulator.preview.layout import aligned, shortened

MOST_ROWS = 40
MOST_CHANNELS = 16
"""A sample with more unnamed channels than this is taken as a whole, as a grey image or a clip is."""
MOST_VALUES = 200_000_000
"""Windows that overlap are thinned out if they hold more values than this."""


def channel_names(schema: Schema) -> tuple[str, ...]:
    """Name each channel of a sample, or give one name to them all."""
    if schema.columns and len(schema.columns) == schema.channels:
        return schema.columns
    if 1 < schema.channels <= MOST_CHANNELS:
        return tuple(f"x[{channel}]" for channel in range(schema.channels))
    return ("x",)


def range_table(data: Dataset, schema: Schema) -> list[str]:
    """Tabulate the least, mean and greatest value of each input and target, and how many are missing."""
    shown = data if len(data) else data.unlabelled
    if not shown or schema.has_tokens:
        return []
    overlap = schema.window // (schema.stride or schema.window or 1)
    step = max(1, min(overlap, ceil(shown.x.size / MOST_VALUES)))
    inputs = _rows(select(shown.x, slice(None, None, step)), channel_names(schema), schema.channels_last)
    inputs = [row for row in inputs if row[0] not in schema.categories]
    targets = []
    if schema.task == "regression" and shown is data:
        count = schema.targets
        names = [f"{name} (target)" for name in schema.label or (f"y[{place}]" for place in range(count))]
        targets = _rows(data.y.reshape(len(data), -1, count), names, channels_last=True)
    rows = [[shortened(name), *cells] for name, *cells in (*inputs[:MOST_ROWS], *targets[:MOST_ROWS])]
    lines = aligned([["Values", "Least", "Mean", "Greatest", "Std", "Missing"], *rows]) if rows else []
    if len(inputs) > MOST_ROWS:
        lines.append(f"  There are {len(inputs) - MOST_ROWS:,} more inputs.")
    if step > 1:
        lines.append(f"  These are of one window in {step:,}.")
    return lines


def _rows(values: Rows, names: Sequence[str], channels_last: bool) -> list[list[str]]:
    moments = Moments(len(names))
    least = np.full(len(names), np.nan)
    greatest = np.full(len(names), np.nan)
    for block in blocks(values):
        channels = by_channel(block, len(names), channels_last)
        moments.add(channels)
        least = np.fmin(least, np.fmin.reduce(channels, axis=(0, 2)))
        greatest = np.fmax(greatest, np.fmax.reduce(channels, axis=(0, 2)))
    missing = 1 - moments.counts / (prod(values.shape) // len(names))
    figures = np.column_stack([least, moments.means, greatest, np.sqrt(moments.variances)])
    return [
        [name, *(_figure(figure) if share < 1 else "" for figure in row), _percent(share)]
        for name, row, share in zip(names, figures, missing, strict=True)
    ]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def _percent(share: float) -> str:
    return "0" if not share else "<0.1%" if share < 0.001 else f"{share:.1%}"
