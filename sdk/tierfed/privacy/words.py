"""The masked vector of secure aggregation: what one band sums, as 32-bit words that cannot overflow.

    the update at the shared positions | each tier's norm sums | the vote on clipping | a pass's sums |
    counts by class | a check

The check is linear in the other words, so it still holds for their sum, unless a mask was left in it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tierfed.card import Model
from tierfed.errors import ProtocolError
from tierfed.privacy.bands import MOST_MEMBERS, Band
from tierfed.privacy.pass_sums import PassLayout, PassSums, norm_from_vector, norm_vector
from tierfed.protocol.messages import Task
from tierfed.scoring.classes import ClassCounts, bins_to_send
from tierfed.submodels import slices
from tierfed.submodels.extraction import frozen, mix
from tierfed.training.norm_statistics import NormStatistics
from tierfed.util.arrays import Array, Floats, blocks

RANGE = 8.0
"""The most that an update may move a weight."""
_LARGEST_WORD = 2**31 - 1
_LIMBS = 2.0 ** np.array([22, -1, -24])
"""A sum of batch-norm statistics, or of a pass, takes three words of 23 bits and a sign, with these units."""


@dataclass(frozen=True)
class Sums:
    """What the gateway learns from the sum of one band's masked vectors."""

    values: Array
    """The summed update, at the layout's `coordinates`."""
    norms: dict[str, NormStatistics]
    """The pooled batch-norm statistics, by tier."""
    within: float
    """The sum of the votes on the clipping bound."""
    passes: PassSums
    classes: ClassCounts | None = None


class Layout:
    """Where each part lies in one band's masked vector."""

    def __init__(self, model: Model, band: Band, task: Task, classes: int = 0) -> None:
        """Work out the layout. Every holder's task gives the same one."""
        tiers = model.tiers[::-1]
        self.tier = tiers[band.level]
        own = slices.prefix(model, self.tier)
        is_narrowest = band.below < 0
        is_below = np.zeros(len(own), bool)
        if not is_narrowest:
            is_below = slices.placement(model, tiers[band.below], self.tier).mask()
        self.held = own if is_narrowest else own[~is_below]
        """The band's coordinates in the whole model."""
        self.coordinates = own[self._is_sent(model, task, own) & ~is_below]
        """Those of the band's coordinates that are sent in this round."""
        self._levels = _LARGEST_WORD // (len(band.holders) if task.kind == "gradient" else MOST_MEMBERS)
        """A gradient's size is not known beforehand, so it takes all the precision that its holders leave room for."""
        self._step = RANGE / self._levels
        self._norms = [tier for tier in tiers[band.below + 1 : band.level + 1] if tier.name in task.measured_tiers]
        self._votes = bool(task.bound) and is_narrowest
        wide = sum(1 + 2 * tier.norm_channels for tier in self._norms)  # The numbers that take three words each.
        if self._votes:
            wide += 1
        self._passes = PassLayout(model, band, task, classes)
        wide += self._passes.length
        self._classes = classes if task.classes and is_narrowest else 0
        self._counts = self._classes * (classes + 2 * bins_to_send(classes)) if self._classes else 0
        self.length = len(self.coordinates) + len(_LIMBS) * wide + self._counts + 1

    def encode(
        self,
        values: Floats,
        norms: Mapping[str, NormStatistics],
        within: float,
        classes: ClassCounts | None = None,
        passes: PassSums | None = None,
    ) -> Array:
        """Return one device's vector, before it is masked.

        Values round toward zero, so that a clipped update stays within its bound.
        """
        wide = [norm_vector(norms[tier.name]) for tier in self._norms]
        if self._votes:
            wide.append(np.array([within]))
        wide.append(self._passes.vector(passes or PassSums()))
        rest = np.concatenate(wide).clip(-(2.0**44), 2.0**44)
        parts = [np.trunc(values.astype(np.float64) / self._step).clip(-self._levels, self._levels)]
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
        """Read the sum of the vectors once their masks are removed, or raise ProtocolError if it cannot be right."""
        if _check(words[:-1]) != words[-1]:
            raise ProtocolError("the masks did not cancel; a device sent wrong shares or words")
        ends = [len(self.coordinates), self.length - 1 - self._counts]
        values, limbs, counts = np.split(words[:-1].view(np.int32), ends)
        wide = _LIMBS @ limbs.reshape(len(_LIMBS), -1)
        wide, passes = np.split(wide, [len(wide) - self._passes.length])
        norms = {}
        for tier in self._norms:
            sums, wide = np.split(wide, [1 + 2 * tier.norm_channels])
            if sums[0] >= 1:  # Otherwise every device withheld its statistics.
                norms[tier.name] = norm_from_vector(sums)
        if (counts < 0).any():
            raise ProtocolError("the counts by class are negative")
        classes = ClassCounts.from_rows(counts.reshape(self._classes, -1)) if self._classes else None
        return Sums(self._step * values, norms, float(wide.sum()), self._passes.read(passes), classes)

    def _is_sent(self, model: Model, task: Task, own: Array) -> Array:
        """Mark the tier's weights that are sent in this round.

        Each weight has its turn once in a period of rounds, which is shorter in a small tensor.
        """
        sent = np.zeros(len(own), bool)
        if task.kind not in ("train", "gradient"):
            return sent
        for place in slices.tensor_places(model, self.tier).values():
            size = place.stop - place.start
            period = max(1, round(min(1 / task.density, size / max(task.least, 1))))
            for block in blocks(size):
                turns = mix(own[place][block].astype(np.uint32)).astype(np.int64) + task.version + task.key
                sent[place][block] = turns % period == 0
        fixed = frozen(model, self.tier)
        if fixed is not None:
            sent &= ~fixed
        return sent & slices.shared(model, self.tier, task.share or "all")


def _check(words: Array) -> np.uint32:
    """Return a checksum that is linear in the words, modulo `2 ** 32`."""
    factors = mix(np.arange(len(words), dtype=np.uint32)) | np.uint32(1)
    return np.uint32((words * factors).sum(dtype=np.uint32))
