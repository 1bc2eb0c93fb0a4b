"""The `[slicing]` table: which units a narrow tier holds, and how it is trained."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tierfed.job.fields import Count, Number, Positive, Table


class SlicingTable(Table):
    """The `[slicing]` table says which units a narrow tier holds, and how narrow tiers are trained."""

    units: Literal["prefix", "rolling", "random"] = "prefix"
    """Which units a narrow tier trains: the first, a window that moves each round, or a random choice."""
    stride: Count = 1
    """Units by which a rolling window moves each round."""
    assignment: Literal["fixed", "per-round"] = "fixed"
    """A device trains its widest tier, or one drawn each round from those up to it."""
    ordered_dropout: bool = False
    """Each batch also trains a narrower tier, drawn at random."""
    distil: bool = True
    """With ordered dropout, the narrower tier learns from the device's widest, and not from the labels."""
    finish: Annotated[float, Field(ge=0, le=10), Number] = 0.25
    """Further rounds in which each narrow tier is fine-tuned alone, as a share of `rounds`."""
    finish_lr: Positive = 0.5
    """The share of `train.lr` at which fine-tuning starts. It falls along a cosine."""
    heads: Literal["shared", "per-tier"] = "shared"
    """The last layer is sliced like the others, or each tier has its own."""

    @model_validator(mode="after")
    def _can_combine(self) -> Self:
        if self.ordered_dropout and self.units != "prefix":
            raise ValueError(
                f'ordered dropout trains the first units to stand alone, and units = "{self.units}" keeps changing '
                "them; set ordered_dropout = false"
            )
        return self
