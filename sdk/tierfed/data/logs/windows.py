"""A log's windows, as views of its readings."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tierfed.data.logs.stretches import Stretches
from tierfed.schema import Schema
from tierfed.util.arrays import BLOCK, Array, Floats, Indices


class Starts:
    """The row at which each window starts. It is worked out when asked for, so a short stride takes no memory."""

    def __init__(self, stretches: Stretches, schema: Schema) -> None:
        span = schema.window + schema.horizon
        counts = np.maximum(0, (stretches.ends - stretches.firsts - span) // schema.stride + 1)
        self._first_rows = stretches.firsts[counts > 0]
        self._first_windows = np.concatenate([[0], np.cumsum(counts[counts > 0])])
        self._stride = schema.stride

    def __len__(self) -> int:
        return int(self._first_windows[-1])

    def __getitem__(self, windows: Array | int) -> Indices:
        stretch = np.searchsorted(self._first_windows, windows, side="right") - 1
        rows: Indices = self._first_rows[stretch] + (windows - self._first_windows[stretch]) * self._stride
        return rows

    def blocks(self) -> Iterator[tuple[slice, Indices]]:
        """Yield some windows at a time, and their first rows."""
        count = max(1, BLOCK // 4 // self._stride)
        for first in range(0, len(self), count):
            end = min(first + count, len(self))
            yield slice(first, end), self[np.arange(first, end)]


class Windows:
    """A source of windows in the shape of the model's input. One window is a view, and a batch is a copy."""

    def __init__(self, readings: Floats, starts: Starts, schema: Schema) -> None:
        self.shape = (len(starts), *schema.input)
        self.dtype = readings.dtype
        self._readings = readings
        self._starts = starts
        self._window = schema.window
        self._channels_last = schema.channels_last

    def __getitem__(self, windows: Array | int) -> Floats:
        chosen = sliding_window_view(self._readings, self._window, axis=0)[self._starts[windows]]
        if self._channels_last:
            chosen = chosen.swapaxes(-1, -2)
        return chosen.reshape(*np.shape(windows), *self.shape[1:])


class WindowOwners:
    """A source of each window's owner, from the owners' names and each row's place among those."""

    def __init__(self, names: Array, codes: Array, starts: Starts) -> None:
        self.shape = (len(starts),)
        self.dtype = names.dtype
        self._names = names
        self._codes = codes
        self._starts = starts

    def __getitem__(self, windows: Array | int) -> Array:
        names: Array = self._names[self._codes[self._starts[windows]]]
        return names
