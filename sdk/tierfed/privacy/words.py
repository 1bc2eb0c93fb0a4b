"""What one band sums, as 32-bit words that cannot overflow.

    the update at the shared positions | each tier's norm sums | the vote on clipping | counts by class | a check

The check is linear in the other words, so it still holds for their sum, unless a mask was left in it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tierfed.card import Model
from tierfed.errors import ProtocolError
from tierfed.privacy.bands import MOST_MEMBERS, Band
from tierfed.protocol.messages import Task
from tierfed.scoring.classes import ClassCounts, bins_to_send
from tierfed.submodels import slices
from tierfed.submodels.extraction import frozen, mix
from tierfed.training.norm_statistics import NormStatistics
from tierfed.util.arrays import Array, Floats

RANGE = 8.0
"""The most that an update may move a weight."""
_LEVELS = (2**31 - 1) // MOST_MEMBERS
STEP = RANGE / _LEVELS
_LIMBS = 2.0 ** np.array([22, -1, -24])
"""A norm sum takes three words of 23 bits and a sign, with these units."""


@dataclass(frozen=True)
class Sums:
    values: Array
    """At the layout's `coordinates`."""
    norms: dict[str, NormStatistics]
    within: float
    classes: ClassCounts | None = None


class Layout:
    def __init__(self, model: Model, band: Band, task: Task, classes: int = 0) -> None:
        """Every holder's task gives the same one."""
        tiers = model.tiers[::-1]
        self.tier = tiers[band.level]
        own = slices.prefix(model, self.tier)
        self.held = own[np.isin(own, slices.prefix(model, tiers[band.below]), invert=True)] if band.below >= 0 else own
        self.coordinates = np.intersect1d(self.held, own[self._is_sent(model, task, own)], assume_unique=True)
        self._norms = [tier for tier in tiers[band.below + 1 : band.level + 1] if tier.name in task.measured_tiers]
        self._votes = bool(task.bound) and band.below < 0
        wide = sum(1 + 2 * tier.norm_channels for tier in self._norms) + self._votes
        self._classes = classes if task.classes and band.below < 0 else 0
        self._counts = self._classes * (classes + 2 * bins_to_send(classes)) if self._classes else 0
        self.length = len(self.coordinates) + len(_LIMBS) * wide + self._counts + 1

    def encode(
        self, values: Floats, norms: Mapping[str, NormStatistics], within: float, classes: ClassCounts | None = None
    ) -> Array:
        """Values round toward zero, so that a clipped update stays within its bound."""
        wide: list[Array] = [np.zeros(0)]
        for tier in self._norms:
            samples = norms[tier.name].samples
            (mean, variance) = norms[tier.name].moments.astype(np.float64)
            wide.append(samples * np.concatenate([[1], mean, variance + mean**2]))
        rest = np.concatenate([*wide, [within] * self._votes]).clip(-(2.0**44), 2.0**44)
        parts = [np.trunc(values.astype(np.float64) / STEP).clip(-_LEVELS, _LEVELS)]
        for unit in _LIMBS:
            parts.append(np.trunc(rest / unit))
            rest = rest - unit * parts[-1]
        if self._classes and classes:
            parts.append(classes.coarsened(bins_to_send(self._classes)).rows().ravel())
        else:
            parts.append(np.zeros(self._counts))
        words = np.concatenate(parts).astype(np.int32).view(np.uint32)
        return np.append(words, _check(words))

    def decode(self, words: Array) -> Sums:
        if _check(words[:-1]) != words[-1]:
            raise ProtocolError("the masks did not cancel; a device sent wrong shares or words")
        ends = [len(self.coordinates), self.length - 1 - self._counts]
        values, limbs, counts = np.split(words[:-1].view(np.int32), ends)
        wide = _LIMBS @ limbs.reshape(len(_LIMBS), -1)
        norms = {}
        for tier in self._norms:
            (samples,), sums, wide = np.split(wide, [1, 1 + 2 * tier.norm_channels])
            if samples < 1:
                continue  # Every device withheld its statistics.
            mean, squares = sums.reshape(2, -1) / samples
            norms[tier.name] = NormStatistics(int(samples), np.stack([mean, np.maximum(squares - mean**2, 0)]))
        if (counts < 0).any():
            raise ProtocolError("the counts by class are negative")
        classes = ClassCounts.from_rows(counts.reshape(self._classes, -1)) if self._classes else None
        return Sums(STEP * values, norms, float(wide.sum()), classes)

    def _is_sent(self, model: Model, task: Task, own: Array) -> Array:
        """Each weight has its turn once in a period of rounds, which is shorter in a small tensor."""
        sizes = np.array(slices.sizes(model, self.tier))
        periods = np.maximum(1, np.rint(np.minimum(1 / task.density, sizes / max(task.least, 1)))).astype(np.int64)
        sent: Array = (mix(own.astype(np.uint32)).astype(np.int64) + task.version + task.key) % np.repeat(
            periods, sizes
        ) == 0
        if (fixed := frozen(model, self.tier)) is not None:
            sent &= ~fixed
        return sent & (slices.shared(model, self.tier, task.share or "all") if task.kind == "train" else False)


def _check(words: Array) -> np.uint32:
    factors = mix(np.arange(len(words), dtype=np.uint32)) | np.uint32(1)
    return np.uint32((words * factors).sum(dtype=np.uint32))
