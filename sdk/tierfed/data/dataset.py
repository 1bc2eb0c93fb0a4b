"""Samples that passed every check, in the form that the graphs take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats


@dataclass(frozen=True, eq=False)
class Dataset:
    """A dataset holds checked samples, as the arrays `x`, `y` and `owners`."""

    x: Floats
    """`[N, *input]`, unscaled, with NaN for a missing value."""
    y: Array
    """int64 `[N]` for classification, float32 `[N, outputs]` for regression, and int64 `[N, *input]` for tokens.

    For an autoencoder, int64 `[N]`: 1 if a label marks the sample as an anomaly, and otherwise 0.
    """
    owners: Array | None = None
    """Whose each row is, if the data says."""

    def __len__(self) -> int:
        return len(self.x)

    def take(self, indices: Array | Sequence[int] | slice) -> "Dataset":
        """Return the given rows. A slice shares its memory with this dataset."""
        rows = indices if isinstance(indices, np.ndarray | slice) else np.asarray(indices, np.int64)
        return Dataset(self.x[rows], self.y[rows], None if self.owners is None else self.owners[rows])

    @staticmethod
    def empty(schema: Schema) -> "Dataset":
        """Return a dataset with no rows, in the schema's shapes."""
        x = np.empty((0, *schema.input), np.float32)
        if schema.task == "regression":
            return Dataset(x, np.empty((0, schema.outputs), np.float32))
        return Dataset(x, np.empty(x.shape if schema.has_tokens else 0, np.int64))

    @staticmethod
    def join(parts: Iterable["Dataset"]) -> "Dataset":
        """Join the rows of one or more parts, in order. Owners are kept if every row has one."""
        parts = list(parts)
        filled = [part for part in parts if len(part)] or [parts[0]]
        if len(filled) == 1:
            return filled[0]
        owners = [part.owners for part in filled if part.owners is not None]
        return Dataset(
            np.concatenate([part.x for part in filled]),
            np.concatenate([part.y for part in filled]),
            np.concatenate(owners) if len(owners) == len(filled) else None,
        )
