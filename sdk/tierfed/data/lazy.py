"""An array whose rows are gathered only when they are asked for, such as a log's windows or a folder's images."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tierfed.util.arrays import BLOCK, Array


class Source(Protocol):
    """Something that gives rows by their numbers. A plain array is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: Any, /) -> Any:
        """Return one row for a number, or a stack of rows for an array of numbers."""


class LazyArray(NDArrayOperatorsMixin):
    """Rows of some sources that lie end to end. Indexing gives a plain array, and `select` another lazy one."""

    def __init__(self, sources: Sequence[Source], rows: Array | None = None) -> None:
        """`rows` counts through all the sources. By default every row is taken, in order."""
        self._sources = tuple(sources)
        self._firsts = np.cumsum([0, *(source.shape[0] for source in sources)])
        self._rows = rows
        self.shape = (int(self._firsts[-1]) if rows is None else len(rows), *sources[0].shape[1:])
        self.dtype = np.result_type(*(source.dtype for source in sources))
        self.ndim = len(self.shape)
        self.size = prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (row for block in blocks(self) for row in block)

    def __getitem__(self, index: Any) -> Any:
        first, *others = index if isinstance(index, tuple) else (index,)
        if first is None or first is Ellipsis:
            return np.asarray(self)[index]
        rows = self._source_rows(first)
        if rows.ndim:
            return self._gather(rows)[:, *others]
        place = self._places(rows)
        return np.asarray(self._sources[place][int(rows - self._firsts[place])])[*others,]

    def select(self, index: Array | slice) -> "LazyArray":
        """Return some rows without gathering them. Sources that hold none of them are let go."""
        rows = self._source_rows(index)
        if len(self._sources) > 1 and len(rows):
            places = self._places(rows)
            used, new_places = np.unique(places, return_inverse=True)
            sources = [self._sources[place] for place in used]
            new_firsts = np.cumsum([0, *(source.shape[0] for source in sources)])
            return LazyArray(sources, rows - self._firsts[places] + new_firsts[new_places])
        return LazyArray(self._sources, rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        gathered = [np.asarray(value) if isinstance(value, LazyArray) else value for value in inputs]
        return getattr(ufunc, method)(*gathered, **options)

    if not TYPE_CHECKING:  # A user's script may treat it as any array. Our own code must go block by block.

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or not hasattr(np.ndarray, name):
                raise AttributeError(name)
            return getattr(np.asarray(self), name)

    def _source_rows(self, index: Any) -> Array:
        """Turn an index into this array into numbers that count through the sources."""
        if self._rows is not None:
            return np.asarray(self._rows[index], np.int64)
        if isinstance(index, slice):
            return np.arange(*index.indices(len(self)))
        rows = np.asarray(index)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64)
        if rows.size and not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"there are only {len(self)} rows")
        return np.where(rows < 0, rows + len(self), rows)

    def _places(self, rows: Array) -> Any:
        """Return which source holds each row."""
        return np.searchsorted(self._firsts, rows, side="right") - 1

    def _gather(self, rows: Array) -> Array:
        gathered = np.empty((*rows.shape, *self.shape[1:]), self.dtype)
        places = self._places(rows)
        for place in np.unique(places):
            is_here = places == place
            gathered[is_here] = self._sources[place][rows[is_here] - self._firsts[place]]
        return gathered


Rows = Array | LazyArray
"""An array of either kind. Both have a length and a shape, and give a plain array when they are indexed."""


def blocks(values: Rows) -> Iterator[Array]:
    """Yield the rows in order, in plain arrays that are small enough to work on."""
    step = max(1, BLOCK // max(1, prod(values.shape[1:])))
    return (values[start : start + step] for start in range(0, len(values), step))


def select(values: Rows, index: Array | slice) -> Rows:
    """Return some rows, which stay lazy if the array is."""
    return values.select(index) if isinstance(values, LazyArray) else values[index]


def concatenate(parts: Sequence[Rows]) -> Rows:
    """Join arrays end to end. The result is lazy if any of them is."""
    plain = [part for part in parts if isinstance(part, np.ndarray)]
    return np.concatenate(plain) if len(plain) == len(parts) else LazyArray(parts)
