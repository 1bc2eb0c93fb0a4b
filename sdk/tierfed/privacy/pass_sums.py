"""What a `count`, `sum` or `gradient` task adds to a masked vector, as numbers that add up over devices.

    the census | the moments | each tier's features | the fit | the loss

The gateway cannot check what one device sent, so it refuses a sum that no devices' samples could give.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tierfed.card import Model, Tier
from tierfed.errors import ProtocolError
from tierfed.heads.census import Census
from tierfed.heads.features import FeatureSums
from tierfed.heads.fit import COLUMNS, LARGEST_LOSS, FitSums
from tierfed.heads.layout import HeadLayout
from tierfed.heads.sampling import FEWEST_SUMMED, most_rows
from tierfed.privacy.bands import Band
from tierfed.protocol.messages import MAX_SAMPLES, Task
from tierfed.training.norm_statistics import NormStatistics
from tierfed.util.arrays import Array

SLACK = 1e-3
"""Rounding may put a sum beyond what is possible by this share of its size."""


@dataclass
class PassSums:
    """The sums of one device, or of a band. Whatever is absent counts as zeros."""

    census: Census | None = None
    norms: dict[str, NormStatistics] = field(default_factory=dict)
    """The batch-norm statistics, by tier."""
    features: dict[str, FeatureSums] = field(default_factory=dict)
    fit: FitSums | None = None
    loss: float | None = None
    """The mean loss behind a gradient. Each device that has one counts alike."""


class PassLayout:
    """Where each of those sums lies among one band's numbers."""

    def __init__(self, model: Model, band: Band, task: Task, classes: int) -> None:
        """Work out the layout. A tier's sums lie in the band that holds its outermost weights."""
        in_band = model.tiers[::-1][band.below + 1 : band.level + 1]
        tiers = [tier for tier in in_band if tier.name in task.tiers and task.kind == "sum"]
        is_narrowest = band.below < 0
        self._classes = classes
        self._holders = len(band.holders)
        self._most_rows = self._holders * most_rows(task.samples, classes)
        self._normed: Sequence[Tier] = tiers if task.moments else ()
        self._heads = {tier.name: HeadLayout.of(model, tier) for tier in tiers if task.features}
        self._lengths = [
            classes + 2 if task.kind == "count" and is_narrowest else 0,
            *(1 + 2 * tier.norm_channels for tier in self._normed),
            *(FeatureSums.vector_length(head) for head in self._heads.values()),
            classes * COLUMNS if task.kind == "sum" and task.fit and is_narrowest else 0,
            2 if task.kind == "gradient" and is_narrowest else 0,
        ]
        self.length = sum(self._lengths)

    def vector(self, sums: PassSums) -> Array:
        """Return one device's numbers."""
        parts = [
            sums.census.vector() if sums.census else None,
            *(norm_vector(sums.norms[tier.name]) if tier.name in sums.norms else None for tier in self._normed),
            *(sums.features[name].vector() if name in sums.features else None for name in self._heads),
            sums.fit.vector() if sums.fit and sums.fit.samples >= FEWEST_SUMMED else None,
            None if sums.loss is None else np.array([1, sums.loss]),
        ]
        sized = zip(parts, self._lengths, strict=True)
        return np.concatenate([part if part is not None and length else np.zeros(length) for part, length in sized])

    def read(self, vector: Array) -> PassSums:
        """Read the sum of the holders' numbers, or raise ProtocolError."""
        _require(np.isfinite(vector).all(), "numbers")
        census, *by_tier, fit, loss = np.split(vector, np.cumsum(self._lengths)[:-1])
        sums = PassSums()
        if census.any():
            sums.census = self._census(census)
        for tier, part in zip(self._normed, by_tier, strict=False):
            if part.any():
                sums.norms[tier.name] = self._norm(part)
        for (name, head), part in zip(self._heads.items(), by_tier[len(self._normed) :], strict=True):
            if part.any():
                sums.features[name] = self._features(part, head)
        if fit.any():
            sums.fit = self._fit(fit)
        if loss.any():
            _require(_are_counts(loss[:1], self._holders) and loss[1] >= 0, "losses")
            sums.loss = float(loss[1] / loss[0])
        return sums

    def _census(self, vector: Array) -> Census:
        census = Census.from_vector(vector)
        _require(_are_counts(census.counts, self._holders * MAX_SAMPLES), "counts of the classes")
        _require(0 <= census.matches <= census.samples and 0 <= census.summable <= census.samples, "counts")
        return census

    def _norm(self, vector: Array) -> NormStatistics:
        _require(_are_counts(vector[:1], self._most_rows, FEWEST_SUMMED), "counts of the norm statistics")
        mean, squares = vector[1:].reshape(2, -1) / vector[0]
        _require((squares - mean**2 >= -SLACK * (1 + mean**2)).all(), "norm statistics")
        return norm_from_vector(vector)

    def _features(self, vector: Array, head: HeadLayout) -> FeatureSums:
        _require(_are_counts(vector[: self._classes], self._most_rows, FEWEST_SUMMED), "counts of the feature sums")
        sums = FeatureSums.from_vector(vector, head)
        spreads = np.sqrt(np.maximum(sums.scatter.diagonal(), 0))
        largest = np.outer(spreads, spreads)
        sizes = np.sqrt(1 + spreads**2 + sums.counts @ sums.means**2)
        is_scatter = (np.abs(sums.scatter) <= largest + SLACK * np.outer(sizes, sizes)).all()
        _require(is_scatter and not sums.means[sums.counts == 0].any(), "feature sums")
        return FeatureSums(sums.counts, sums.means, sums.scatter.clip(-largest, largest))

    def _fit(self, vector: Array) -> FitSums:
        fit = FitSums.from_vector(vector)
        _require(_are_counts(fit.counts, self._most_rows), "counts of the fit")
        is_within = (fit.rows >= 0).all() and (fit.rows <= LARGEST_LOSS * fit.counts[:, None]).all()
        _require(is_within and (fit.rows[:, 1] <= fit.counts).all(), "sums of the fit")
        return fit


def norm_vector(statistics: NormStatistics) -> Array:
    """Return batch-norm statistics as numbers that add up: the samples, and each channel's sum and sum of squares."""
    mean, variance = statistics.moments.astype(np.float64)
    vector: Array = statistics.samples * np.concatenate([[1], mean, variance + mean**2])
    return vector


def norm_from_vector(vector: Array) -> NormStatistics:
    mean, squares = vector[1:].reshape(2, -1) / vector[0]
    return NormStatistics(int(vector[0]), np.stack([mean, np.maximum(squares - mean**2, 0)]))


def _are_counts(counts: Array, most: int, least: int = 1) -> bool:
    """Say whether these are whole numbers that are zero or at least `least`, with a total from 1 to `most`."""
    present = counts[counts != 0]
    return bool((present >= least).all() and (present == np.rint(present)).all() and 0 < present.sum() <= most)


def _require(is_possible: bool | np.bool_, what: str) -> None:
    if not is_possible:
        raise ProtocolError(f"the masked {what} are not possible; a device sent wrong words")
