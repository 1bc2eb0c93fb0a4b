"""The `[compress]` table: how updates and weights are compressed."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tierfed.compression.codec import FLOAT_BITS, Codec, Coding
from tierfed.job.fields import Bits, Count, NonNegative, Number, Portion, Positive, Table

DOWNLOAD_BITS = 4


class CompressTable(Table):
    """The `[compress]` table says how updates and weights are compressed."""

    codec: Codec = "top-k"
    """How an update is compressed."""
    density: Portion = 0.05
    """The share of its weights for which a device sends a change."""
    bits: Bits = 2
    """Bits for each value sent: 1 to 8, or 32."""
    min_values: Count = 256
    """A small tier's density is raised to send this many, which take fewer bytes than a task's messages."""
    error_feedback: bool = True
    """Keep what was not sent, and add it to the next update."""
    retain: Portion = 1.0
    """The share of the error-feedback residual that is kept."""
    adaptive_retain: bool = False
    """Multiply `retain` by 0.85 to 0.97, and by more the sparser the round."""
    schedule: Literal["constant", "cosine"] = "constant"
    """The cosine sends round 1 whole, and then falls from 1.4 to 0.6 times `density`."""
    curvature: Annotated[int, Field(ge=0, le=16), Number] = 0
    """Layers, drawn for each task, whose entries rank by their square over the loss's curvature."""
    adapt: bool = True
    """A device that is short of time or data sends fewer bits, and then fewer entries."""
    min_density: Portion = 0.005
    """No link, cap or score takes the density below this."""
    cap: Literal["none", "hetero-select", "fedcg"] = "none"
    """A paper's own limit on each device's density, from its link."""
    seconds: Positive | None = None
    """FedCG's time for a task. By default the eligible devices' median."""
    download_bits: Annotated[int, Field(ge=2, le=32), Number] | None = None
    """The precision of the weights that devices are sent: 2 to 16, or 32 for no compression."""
    history: NonNegative = 64.0
    """Megabytes of past weights that the gateway keeps, to send differences from."""

    @property
    def coding(self) -> Coding:
        return Coding(self.density, self.bits, self.codec)

    @property
    def weight_bits(self) -> int:
        """The bits for each downloaded weight. By default, downloads are exact only if updates are."""
        return self.download_bits or (FLOAT_BITS if self.coding.lossless else DOWNLOAD_BITS)

    @model_validator(mode="after")
    def _can_combine(self) -> Self:
        if 16 < (self.download_bits or 0) < FLOAT_BITS:
            raise ValueError("download_bits must be 2 to 16, or 32 for unquantized weights")
        if self.codec == "qsgd" and not 2 <= self.bits <= 8:
            raise ValueError("QSGD takes bits from 2 to 8")
        if self.codec == "qsgd" and (self.curvature or self.cap != "none" or self.schedule != "constant"):
            raise ValueError('QSGD has no density for curvature, cap or schedule to set; drop them, or use "top-k"')
        return self
