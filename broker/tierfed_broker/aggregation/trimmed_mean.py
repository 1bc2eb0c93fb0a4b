"""The coordinate-wise trimmed mean and median (Yin et al., ICML 2018), over the devices that hold each coordinate.

Each device counts once, whatever it says of its samples. All of a round's updates are kept until it closes.

A flipped update is no outlier in any one coordinate, so trimming alone is slowed by it. Its direction gives it away:
a device that keeps opposing a fleet that agrees is left out.
"""

from collections.abc import Mapping
from statistics import median

import numpy as np

from tierfed.card import Model
from tierfed.job.tables.server import FEWEST_HOLDERS, ServerTable
from tierfed.submodels import slices
from tierfed.util.arrays import Array, Floats, Mask
from tierfed_broker.aggregation import Update
from tierfed_broker.aggregation.heterofl import PartitionedAverage, combined
from tierfed_broker.state.records import DeviceRecord

BLOCK = 1 << 14
"""The number of coordinates that are sorted at a time."""
CONSENSUS = 0.15
"""The least median cosine that tells anything. Near a minimum, honest updates cancel each other."""
OPPOSED = -0.1
"""The `agreement` below which a device's update is rejected."""


class TrimmedMean(PartitionedAverage):
    """A robust aggregator, which drops each coordinate's highest and lowest values and averages the rest."""

    def __init__(
        self, model: Model, weights: Floats, sent: Floats, settings: ServerTable, devices: Mapping[str, DeviceRecord]
    ) -> None:
        super().__init__(model, weights, sent=sent)
        self._devices = devices
        self._trim = 0.5 if settings.rule == "median" else settings.trim
        self._rows: dict[str, Floats] = {}
        """Each device's change to the whole model, with NaN where it does not hold the coordinate."""
        self._rejected: list[str] = []

    def add(self, update: Update) -> None:
        super().add(update)
        values = update.change.dense()
        if update.labels is not None:
            values[~slices.held(self._model, self._model.tier(update.submodel.tier), update.labels)] = np.nan
        self._rows[update.device] = np.full(len(self._weights), np.nan, np.float32)
        self._placement(update.submodel).put(self._rows[update.device], values)

    def close(self) -> Mapping[str, str]:
        return dict.fromkeys(self._reject_by_cosine(self._devices), "it opposes the fleet's")

    def _reject_by_cosine(self, devices: Mapping[str, DeviceRecord]) -> list[str]:
        """Return the devices that keep opposing the others, if they are a minority.

        Each device's `agreement` first moves toward its cosine with the others, by as much as those agree.
        """
        if len(self._rows) < FEWEST_HOLDERS:
            return []
        total = sum(map(_direction, self._rows.values()))
        cosines = {}
        for name, row in self._rows.items():
            own = _direction(row)
            held = np.isfinite(row)
            others = _direction((total - own) * held)
            cosines[name] = float(own @ others)
        consensus = median(cosines.values())
        if consensus >= CONSENSUS:
            for name, cosine in cosines.items():
                devices[name].agreement += consensus * (cosine - devices[name].agreement)
        opposed = [name for name in self._rows if devices[name].agreement < OPPOSED]
        is_minority = 2 * len(opposed) < len(self._rows)
        self._rejected = opposed if is_minority else []
        return self._rejected

    def partials(self) -> dict[str, tuple[Array, Array]]:
        """Return each coordinate's trimmed mean and number of holders. One with too few holders counts as unheld."""
        mean = np.zeros(len(self._weights), np.float32)
        holders = np.zeros_like(mean)
        accepted = [row for name, row in self._rows.items() if name not in self._rejected]
        ranks = np.arange(len(accepted))[:, None]
        for start in range(0, len(mean), BLOCK):
            block = slice(start, start + BLOCK)
            ordered = np.sort([row[block] for row in accepted], axis=0)  # NaN goes last.
            count = np.isfinite(ordered).sum(axis=0)
            rejected_count = sum(np.isfinite(self._rows[name][block]) for name in self._rejected)
            enough = count + rejected_count >= FEWEST_HOLDERS
            dropped_at_each_end = np.minimum(np.ceil(np.round(self._trim * count, 6)), (count - 1) // 2)
            middle = (ranks >= dropped_at_each_end) & (ranks < count - dropped_at_each_end) & enough & (count > 0)
            mean[block] = np.where(middle, ordered, 0).sum(axis=0) / np.maximum(middle.sum(axis=0), 1)
            holders[block] = np.where(enough, count, 0)
        return {"": (mean, holders)}

    def _mean_change(self) -> tuple[Floats, Mask]:
        return combined(self.partials(), {})


def _direction(row: Array) -> Array:
    """Scale a row to an L2 norm of 1, with zeros in place of NaN. A row of zeros stays as it is."""
    row = np.nan_to_num(row)
    return row / (float(np.linalg.norm(row)) or 1.0)
