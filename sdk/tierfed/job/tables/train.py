"""The `[train]` table: local training on a device."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tierfed.job.fields import Count, Many, NonNegative, Number, Portion, Positive, Share, Table
from tierfed.protocol.messages import MAX_STEPS


class TrainTable(Table):
    """The `[train]` table sets a device's local steps, its optimizer and the learning-rate schedule."""

    epochs: Annotated[Count, Field(le=1000)] | None = None
    """Passes over a device's data in a round. One, unless `steps` is set."""
    steps: Annotated[Count, Field(le=MAX_STEPS)] | None = None
    """Batches in a round, in place of `epochs`."""
    batch: Annotated[Count, Field(le=65536)] = 32
    """Samples in a batch."""
    optimizer: Literal["sgd", "adam"] = "sgd"
    """How devices take their local steps. Adam needs one more copy of the weights."""
    lr: Positive = 0.05
    """The devices' learning rate. With none of `lr`, `schedule` and `milestones`, it follows the task and optimizer."""
    schedule: Literal["constant", "cosine", "linear", "step"] = "constant"
    """How `lr` falls over the rounds: not at all, along a cosine or a line toward zero, or to a tenth at half time."""
    lr_floor: Share = 0.0
    """The share of `lr` that `schedule` leaves alone."""
    warmup: Annotated[int, Field(ge=0), Number] = 0
    """Rounds over which `lr` first rises."""
    lr_scale: dict[str, Positive] = {}
    """Factors on `lr`, by tier or by device id."""
    lr_elastic: Share = 0.0
    """A device with 1/n of the full steps gets n to this power times `lr`, up to four times."""
    min_work: Portion = 1.0
    """A device keeps a tier if it can afford this share of the full steps."""
    max_work: Annotated[float, Field(ge=1, le=100), Number] = 1.0
    """A device with time and energy to spare does up to this many times the full steps."""
    proximal: NonNegative = 0.0
    """FedProx's mu, which pulls a device's weights toward those that it was sent."""
    milestones: Annotated[tuple[Count, ...], Many] = ()
    """After each of these rounds, `lr` falls to a tenth."""
    momentum: Annotated[float, Field(ge=0, lt=1), Number] = 0.9
    """SGD's momentum, or Adam's beta1. It starts from zero in each round."""
    weight_decay: NonNegative = 5e-4
    """The weight decay. Adam's is decoupled, as in AdamW."""
    clip: NonNegative = 1.0
    """The largest L2 norm of a gradient; 0 switches clipping off."""
    masked_loss: bool = True
    """Set the logits of labels that a device lacks to zero."""
    norm_samples: Annotated[int, Field(ge=2, le=MAX_STEPS), Number] = 512
    """The most samples that a device uses for batch-norm calibration, or for the sums of a solved head."""
    refit: bool = True
    """Give each finished tier exact batch-norm statistics, and a head solved from the fleet's sums where better."""
    gradient_rounds: bool = True
    """If the classes are skewed over the devices, each round takes one gradient in place of local steps."""

    @model_validator(mode="after")
    def _one_measure_of_work(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        return self
