"""The `[server]` table: how the gateway merges a round's updates."""

from typing import Annotated, Literal

from pydantic import Field

from tierfed.job.fields import BelowOne, Count, Number, Portion, Positive, Share, Table

FEWEST_HOLDERS = 5
"""The fewest devices that must hold a weight for a median or a trimmed mean of its changes."""


class ServerTable(Table):
    """The `[server]` table sets the aggregation rule, the server optimizer and asynchronous merging."""

    rule: Literal["mean", "trimmed-mean", "median"] = "mean"
    """How the changes to one weight are combined."""
    trim: Annotated[float, Field(gt=0, lt=0.5), Number] = 0.25
    """The share of a weight's changes that the trimmed mean drops at each end."""
    optimizer: Literal["sgd", "fedavgm", "fedadagrad", "fedadam", "fedyogi"] = "sgd"
    """What the gateway does with a round's average change."""
    lr: Annotated[Positive, Field(le=100)] | None = None
    """The server optimizer's learning rate. By default 1, or 0.01 for the three adaptive optimizers."""
    beta1: BelowOne | None = None
    """Momentum. By default 0.9, or 0 for FedAdagrad."""
    beta2: BelowOne = 0.99
    """The decay of the second moment in FedAdam and FedYogi."""
    eps: Annotated[float, Field(ge=1e-12), Number] = 1e-3
    """What an adaptive optimizer adds to the root of its second moment."""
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
