"""Samples that passed every check, in the form that the graphs take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from tierfed.data.lazy import LazyArray, Rows, concatenate, select
from tierfed.schema import Schema
from tierfed.util.arrays import Array

ENOUGH_FOR_STATISTICS = 2000


class Remark(NamedTuple):
    """Something that a reader found in a file and dealt with, and that the user may want to know."""

    file: Path
    kind: Literal["gaps", "skipped rows", "skipped file"]
    number: int
    text: str
    """A whole sentence, which names the file."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """A dataset holds checked samples, as the arrays `x`, `y` and `owners`."""

    x: Rows
    """float32 `[N, *input]`, unscaled, with NaN for a missing value.

    A log's windows, clips, images and large arrays of small integers are gathered only when they are indexed, so take
    them a batch at a time.
    """
    y: Array
    """int64 `[N]` for classification, and int64 `[N, *input]` for tokens.

    For a regression and for multi-label, float32 `[N, outputs]`. A forecast's rows lie end to end in that.
    For an autoencoder, int64 `[N]`: 1 if a label marks the sample as an anomaly, and otherwise 0.
    """
    owners: Rows | None = None
    """Whose each row is, if the data says."""
    unlabelled: "Dataset | None" = None
    """The further samples that have no label, if there are any. Their `y` means nothing."""
    remarks: tuple[Remark, ...] = ()
    reach: int = 0
    """For a log's windows, with how many of the following samples each shares readings."""

    def __len__(self) -> int:
        return len(self.x)

    def count_unlabelled(self) -> int:
        """Count the samples that are kept aside because they have no label."""
        return 0 if self.unlabelled is None else len(self.unlabelled)

    def take(self, indices: Array | Sequence[int] | slice) -> "Dataset":
        """Return the given rows alone. A slice shares its memory with this dataset."""
        rows = indices if isinstance(indices, np.ndarray | slice) else np.asarray(indices, np.int64)
        owners = None if self.owners is None else select(self.owners, rows)
        return Dataset(select(self.x, rows), self.y[rows], owners, reach=self.reach)

    def view(self, indices: Array) -> "Dataset":
        """Return the given rows alone, without a copy of their inputs. Those are gathered as they are indexed."""
        return replace(self, x=self.x if isinstance(self.x, LazyArray) else LazyArray([self.x])).take(indices)

    def thinned(self) -> "Dataset":
        """Return enough of a log's windows for statistics: each reading about once, or in a short log more often."""
        step = min(self.reach + 1, len(self) // ENOUGH_FOR_STATISTICS)
        return replace(self.take(slice(None, None, step)), reach=0) if step > 1 else self

    @staticmethod
    def empty(schema: Schema) -> "Dataset":
        """Return a dataset with no rows, in the schema's shapes."""
        x = np.empty((0, *schema.input), np.float32)
        if schema.has_targets:
            return Dataset(x, np.empty((0, schema.outputs), np.float32))
        return Dataset(x, np.empty(x.shape if schema.has_tokens else 0, np.int64))

    @staticmethod
    def join(parts: Iterable["Dataset"]) -> "Dataset":
        """Join the rows of one or more parts, in order. Owners are kept if every row has one."""
        parts = list(parts)
        unlabelled = [part.unlabelled for part in parts if part.unlabelled is not None]
        filled = [part for part in parts if len(part)] or [parts[0]]
        joined = filled[0]
        if len(filled) > 1:
            owners = [part.owners for part in filled if part.owners is not None]
            joined = Dataset(
                concatenate([part.x for part in filled]),
                np.concatenate([part.y for part in filled]),
                concatenate(owners) if len(owners) == len(filled) else None,
                reach=max(part.reach for part in filled),
            )
        remarks = tuple(remark for part in parts for remark in part.remarks)
        if not (unlabelled or remarks):
            return joined
        return replace(joined, unlabelled=Dataset.join(unlabelled) if unlabelled else None, remarks=remarks)
