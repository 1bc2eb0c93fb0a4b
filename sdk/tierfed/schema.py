"""A job's task and samples, as its card states them."""

from typing import Literal

from tierfed.screening.usual import Usual
from tierfed.util.record import Record

Problem = Literal["classification", "regression", "next-token", "masked-token", "autoencoder"]
TOKEN_TASKS = ("next-token", "masked-token")


class Schema(Record, frozen=True, kw_only=True):
    """A schema says what a sample is, so that every device reads its data alike."""

    task: Problem
    input: tuple[int, ...]
    """The shape of one sample."""
    outputs: int
    """Classes, the vocabulary, the values that a regression predicts, or an autoencoder's one score."""
    label: tuple[str, ...] | None = None
    """A CSV's label columns."""
    labels: tuple[str, ...] | None = None
    """The classes' names. Without them, labels are the numbers from 0."""
    columns: tuple[str, ...] | None = None
    """A CSV's input columns."""
    missing: tuple[str, ...] = ()
    """Further spellings of a missing value in a CSV."""
    mean: tuple[float, ...] = (0.0,)
    """The input's mean: one value, or one for each entry of a sample's first axis."""
    std: tuple[float, ...] = (1.0,)
    target_mean: tuple[float, ...] = (0.0,)
    """The mean of a regression's targets: one value, or one for each output."""
    target_std: tuple[float, ...] = (1.0,)
    crop: int = 0
    """Training shifts a sample by up to this much along each axis but the first, and fills the gap with zeros."""
    flip: bool = False
    """Training reverses the last axis of half the samples."""
    noise: float = 0.0
    """Training adds Gaussian noise of this many times `std`."""
    characters: str | None = None
    """What the tokens of a text stand for, from 0. The next token stands for every other character."""
    mask_rate: float = 0.15
    positions: Literal["masked", "all"] = "masked"
    """Where masked-token prediction is trained and scored."""
    normal: tuple[str, ...] = ("0", "normal")
    """The labels that do not mark an anomaly."""
    quantile: float = 0.99
    """The share of normal samples that score at most an autoencoder's threshold."""
    usual: Usual | None = None
    """How the inputs read in the data that export had, if it had any."""

    @property
    def has_tokens(self) -> bool:
        return self.task in TOKEN_TASKS

    @property
    def has_classes(self) -> bool:
        """Whether the model gives a logit for each of `outputs`, and its training graphs take a `label_mask`."""
        return self.task == "classification" or self.has_tokens

    @property
    def needs_labels(self) -> bool:
        return self.task in ("classification", "regression")

    @property
    def mask_token(self) -> int:
        return self.outputs - 1

    @property
    def masked_only(self) -> bool:
        """Whether only the hidden tokens are trained on and scored."""
        return self.task == "masked-token" and self.positions == "masked"
