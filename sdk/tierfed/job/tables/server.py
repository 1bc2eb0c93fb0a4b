"""The `[server]` table: how the gateway merges a round's updates."""

from typing import Annotated, Literal

from pydantic import Field

from tierfed.job.fields import BelowOne, Count, Number, Portion, Positive, Share, Table

FEWEST_HOLDERS = 5
"""For a median or a trimmed mean."""


class ServerTable(Table):
    rule: Literal["mean", "trimmed-mean", "median"] = "mean"
    """How the changes to one weight are combined."""
    trim: Annotated[float, Field(gt=0, lt=0.5), Number] = 0.25
    """The share of them that the trimmed mean drops at each end."""
    optimizer: Literal["sgd", "fedavgm", "fedadagrad", "fedadam", "fedyogi"] = "sgd"
    """What the gateway does with a round's average change."""
    lr: Annotated[Positive, Field(le=100)] | None = None
    """By default 1, or 0.01 for the three adaptive optimizers."""
    beta1: BelowOne | None = None
    """Momentum. By default 0.9, or 0 for FedAdagrad."""
    beta2: BelowOne = 0.99
    eps: Annotated[float, Field(ge=1e-12), Number] = 1e-3
    mode: Literal["sync", "buffered", "per-arrival"] = "sync"
    """Whether the gateway waits for a cohort, for a buffer of updates, or for nothing."""
    buffer: Count | None = None
    """The updates in a buffered merge. By default half of `round.devices`, rounded up."""
    staleness: Share = 0.5
    """An update that is `s` versions old is scaled by `(1 + s) ** -staleness`."""
    max_staleness: Count = 20
    """A task is called off once its weights are more versions old than this."""
    mixing: Portion = 0.6
    """The share of the way to a device's weights that a per-arrival merge goes."""
