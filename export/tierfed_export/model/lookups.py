"""Finding which inputs a module looks up in a table, by changing one input at a time and watching the indices.

The module runs with all its weights at zero. An index that it computes with them, as a codebook's is, then never moves.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tierfed_export.model.attention import unfused
from tierfed_export.model.codes import SELECTS, GuardedLookups, count_classes
from tierfed_export.model.modes import Pass

_TRIED_CODES = (1, 2, 100_003)


@dataclass(frozen=True)
class Lookup:
    """How one input is looked up."""

    table: Tensor | None
    """The weights whose rows it picks, or None if it is made one-hot."""
    rows: int
    offset: int | None
    """The row of code 0. It is None if the module makes more of a code than add to it, as by hashing or clamping."""


class _Call(NamedTuple):
    """One call that looks indices up."""

    table: Tensor | None
    indices: Tensor
    rows: Tensor
    """For each index, the rows that there are."""


class _SeenEnough(Exception):
    """The forward pass has made every call that depends on the input."""


class _WatchLookups(TorchFunctionMode):
    """A watcher that lists the calls that look indices up, and ends the pass after so many."""

    def __init__(self, module: nn.Module, most: int | None) -> None:
        super().__init__()
        self._tables = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        self.calls: list[_Call] = []
        self._most = most

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in SELECTS and len(args) == 3 and args[1] == 0 and id(args[0]) in self._tables:
            func = Tensor.__getitem__
            args = (args[0], args[2])
        if func is functional.embedding:
            self._note(args[1], args[0], len(args[1]))
        elif func is functional.one_hot:
            self._note(None, args[0], count_classes(args, kwargs))
        elif getattr(func, "__name__", "") == "one_hot_places":  # The zoo's, which this folder may not import.
            x, sizes = args
            self._note(None, torch.where(torch.tensor(sizes) > 0, x, 0), sizes)
        elif func is Tensor.__getitem__ and id(args[0]) in self._tables and _are_indices(args[1]):
            table, indices = args
            self._note(table, indices, len(table))
            return table[torch.zeros_like(indices)]
        return func(*args, **kwargs)

    def _note(self, table: Tensor | None, indices: Tensor, rows: int | Sequence[int]) -> None:
        self.calls.append(_Call(table, indices.long().flatten(), torch.tensor(rows).expand(indices.shape).flatten()))
        if len(self.calls) == self._most:
            raise _SeenEnough


def find_lookups(module: nn.Module, shape: tuple[int, ...]) -> dict[int, list[Lookup]]:
    """Return the look-ups of each input that has any, by its place in a flattened sample of this shape."""
    size = prod(shape)

    def calls(places: int | slice, code: int, most: int | None = None) -> list[_Call]:
        x = torch.zeros(2, size)
        x[0, places] = code
        with suppress(_SeenEnough), Pass(), unfused(), GuardedLookups(), _WatchLookups(module, most) as watcher:
            module(x.view(2, *shape))
        return list(watcher.calls)

    with torch.no_grad(), _zeroed(module):
        at_zero = calls(slice(None), 0)
        if not at_zero:
            return {}
        moving = [
            number
            for code in _TRIED_CODES
            for number, (still, call) in enumerate(zip(at_zero, calls(slice(None), code), strict=True))
            if not still.indices.equal(call.indices)
        ]
        if not moving:
            return {}
        found = {}
        for place in range(size):
            tried = [calls(place, code, max(moving) + 1) for code in _TRIED_CODES]
            found[place] = [lookup for each in zip(at_zero, *tried, strict=False) for lookup in _lookups_in(*each)]
    return {place: lookups for place, lookups in found.items() if lookups}


def _lookups_in(at_zero: _Call, *tried: _Call) -> Iterator[Lookup]:
    """Yield a look-up for each different index of one call that moved with the input."""
    steps = torch.stack([call.indices - at_zero.indices for call in tried], 1)
    follows = (steps == torch.tensor(_TRIED_CODES)).all(1)
    moved = torch.stack([at_zero.rows, at_zero.indices, follows], 1)[steps.any(1)]
    for rows, offset, is_plain in dict.fromkeys(map(tuple, moved.tolist())):
        yield Lookup(at_zero.table, rows, offset if is_plain else None)


def _are_indices(key: object) -> bool:
    return isinstance(key, Tensor) and key.dtype in (torch.int32, torch.int64)


@contextmanager
def _zeroed(module: nn.Module) -> Iterator[None]:
    """Inside this context, all the module's weights are zero."""
    saved = [(tensor, tensor.data) for tensor in module.parameters()]
    for tensor, values in saved:
        tensor.data = torch.zeros_like(values)
    try:
        yield
    finally:
        for tensor, values in saved:
            tensor.data = values
