"""The coordinate-wise trimmed mean and median (Yin et al., ICML 2018), over the devices that hold each coordinate.

Each device has one voice, whatever it says of its samples. All of a round's updates are kept until it closes.

A flipped update is no outlier in any one coordinate, so trimming alone is slowed by it. Its direction gives it away:
a device that keeps opposing a fleet that agrees has no voice.
"""

from collections.abc import Mapping
from statistics import median

import numpy as np

from tierfed.card import Model
from tierfed.job.tables.server import FEWEST_HOLDERS, ServerTable
from tierfed.submodels import slices
from tierfed.util.arrays import Array, Floats
from tierfed_broker.aggregation import Update
from tierfed_broker.aggregation.heterofl import PartitionedAverage
from tierfed_broker.state.records import DeviceRecord

BLOCK = 1 << 14
CONSENSUS = 0.15
"""The least median cosine that tells anything. Near a minimum, honest updates cancel each other."""
OPPOSED = -0.1


class TrimmedMean(PartitionedAverage):
    def __init__(
        self, model: Model, weights: Floats, sent: Floats, settings: ServerTable, devices: Mapping[str, DeviceRecord]
    ) -> None:
        super().__init__(model, weights, sent=sent)
        self._devices = devices
        self._trim = 0.5 if settings.rule == "median" else settings.trim
        self._rows: dict[str, Floats] = {}
        """NaN where the device does not hold the coordinate."""
        self._rejected: list[str] = []

    def add(self, update: Update) -> None:
        super().add(update)
        values = update.change.dense()
        if update.labels is not None:
            values[~slices.held(self._model, self._model.tier(update.submodel.tier), update.labels)] = np.nan
        self._rows[update.device] = np.full(len(self._weights), np.nan, np.float32)
        self._rows[update.device][self._coordinates(update.submodel)] = values

    def close(self) -> Mapping[str, str]:
        return dict.fromkeys(self._reject_by_cosine(self._devices), "it opposes the fleet's")

    def _reject_by_cosine(self, devices: Mapping[str, DeviceRecord]) -> list[str]:
        """Move each device's `agreement` toward its cosine with the others, by as much as those agree."""
        if len(self._rows) < FEWEST_HOLDERS:
            return []
        total = sum(map(_direction, self._rows.values()))
        cosines = {
            name: float((own := _direction(row)) @ _direction((total - own) * np.isfinite(row)))
            for name, row in self._rows.items()
        }
        if (consensus := median(cosines.values())) >= CONSENSUS:
            for name, cosine in cosines.items():
                devices[name].agreement += consensus * (cosine - devices[name].agreement)
        opposed = [name for name in self._rows if devices[name].agreement < OPPOSED]
        self._rejected = opposed if 2 * len(opposed) < len(self._rows) else []
        return self._rejected

    def partials(self) -> dict[str, tuple[Array, Array]]:
        """A coordinate with too few holders has none."""
        mean, holders = np.zeros((2, len(self._weights)), np.float32)
        voices = [row for name, row in self._rows.items() if name not in self._rejected]
        ranks = np.arange(len(voices))[:, None]
        for start in range(0, len(mean), BLOCK):
            block = slice(start, start + BLOCK)
            ordered = np.sort([row[block] for row in voices], axis=0)  # NaN goes last.
            count = np.isfinite(ordered).sum(axis=0)
            enough = count + sum(np.isfinite(self._rows[name][block]) for name in self._rejected) >= FEWEST_HOLDERS
            dropped = np.minimum(np.ceil(np.round(self._trim * count, 6)), (count - 1) // 2)
            middle = (ranks >= dropped) & (ranks < count - dropped) & enough & (count > 0)
            mean[block] = np.where(middle, ordered, 0).sum(axis=0) / np.maximum(middle.sum(axis=0), 1)
            holders[block] = count * enough
        return {"": (mean, holders)}


def _direction(row: Array) -> Array:
    row = np.nan_to_num(row)
    return row / (float(np.linalg.norm(row)) or 1.0)
