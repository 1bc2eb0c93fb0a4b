"""Inputs that a model looks up in a table, and what becomes of a code that is missing or has no row there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

UNBOUNDED = 3e38
SELECTS = (torch.index_select, Tensor.index_select)
_MOST_DRAWN = 1000


class CodeRange(NamedTuple):
    """The codes that one value of a sample may have, from `low` up to but without `high`."""

    low: float = -UNBOUNDED
    high: float = UNBOUNDED
    blank: float = 0.0
    """What the model gets in place of a missing value, or of any other code."""


@dataclass(frozen=True)
class Codes:
    """The values of a sample that are codes."""

    shape: tuple[int, ...]
    """The shape of one sample."""
    ranges: Mapping[int, CodeRange]
    """The range of each code, by its place in a flattened sample."""

    def cleaned(self, x: Tensor) -> Tensor:
        """Put the blank for each code that is out of its range or missing, and zero for any other missing value."""
        low, high, blank = self._columns()
        # TFLite Micro can choose only between a tensor and a number.
        return torch.where((x >= low) & (x < high), x - blank, 0.0) + blank

    def drawn(self, x: Tensor) -> Tensor:
        """Return the samples with random codes. A missing value stays missing."""
        flat = x.flatten(1).clone()
        for place, (low, high, _) in self.ranges.items():
            first = 0 if low == -UNBOUNDED else int(low)
            flat[:, place] = torch.randint(first, int(min(high, first + _MOST_DRAWN)), (len(x),))
        return torch.where(x.isnan(), x, flat.view(x.shape))

    def _columns(self) -> list[Tensor]:
        """Return each field of the ranges in the shape of a sample."""
        ranges = [self.ranges.get(place, CodeRange()) for place in range(prod(self.shape))]
        return [torch.tensor(field, dtype=torch.float32).view(self.shape) for field in zip(*ranges, strict=True)]


class GuardedLookups(TorchFunctionMode):
    """A forward pass in which an embedding or `one_hot` takes floats, and gives zeros for an index that has no row."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding:
            indices, table = args
            inside = indices.clamp(0, len(table) - 1)
            has_row = (inside == indices).float()
            return func(inside.long(), table, **kwargs) * has_row.unsqueeze(-1)
        if func in SELECTS and len(args) == 3 and args[1] == 0:
            return args[0][args[2]]  # Indexing takes the blank of -1 for the last row, and `index_select` fails on it.
        if func is functional.one_hot and (classes := count_classes(args, kwargs)) > 0:
            return (args[0].long().unsqueeze(-1) == torch.tensor(range(classes))).long()
        return func(*args, **kwargs)


def count_classes(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """Return the number of classes in a call of `one_hot`, which is -1 if it names none."""
    return int(args[1] if len(args) > 1 else kwargs.get("num_classes", -1))
