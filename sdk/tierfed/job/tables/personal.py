"""The `[personal]` table: which layers stay on each device."""

from typing import Literal, Self

from pydantic import model_validator

from tierfed.card import Shared
from tierfed.job.fields import NonNegative, Positive, Share, Table


class PersonalTable(Table):
    """The `[personal]` table says which layers devices share, and how the gateway merges those."""

    share: Shared = "all"
    """The layers that leave a device. It keeps the others as its own."""
    merge: Literal["average", "fedsak", "fedgh"] = "average"
    """What the gateway does with the shared layers."""
    coupling: NonNegative = 1.0
    """FedSAK's step on the trace norm, which follows `train.schedule`: the paper's lambda times its rate."""
    inner: Share = 0.01
    """The weight in FedSAK's trace norm of a layer's own axes, against 1 for the devices' axis. The paper has 1."""
    head_lr: Positive = 0.1
    """The rate at which FedGH's gateway trains the head."""

    @model_validator(mode="after")
    def _has_something_to_merge(self) -> Self:
        if self.merge == "fedgh" and self.share != "head":
            raise ValueError('FedGH trains a common head; set share = "head"')
        if self.merge == "fedsak" and self.share == "none":
            raise ValueError('FedSAK couples the shared layers, and share = "none" has none')
        return self
