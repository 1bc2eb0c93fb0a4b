"""DP-FedAvg (McMahan et al., 2018) over nested tiers, with the adaptive bound of Andrew et al. (2021).

Each device's whole slice is clipped, so the sum's sensitivity is the bound at any width. Every weight that someone
could have held gets noise, and is divided by a public count.
"""

from dataclasses import replace
from math import exp

import numpy as np

from tierfed.card import Model
from tierfed.job import Job
from tierfed.privacy import gaussian
from tierfed.submodels import slices
from tierfed.submodels.extraction import Submodel
from tierfed.util.arrays import Array, Floats, Mask
from tierfed_broker.aggregation import Partial, Update
from tierfed_broker.aggregation.heterofl import PartitionedAverage, combined
from tierfed_broker.methods.dp.budget import DPRoundParams

CLIP_RATE = 0.2
"""The learning rate of the adaptive bound's geometric update."""


class DPFedAvg(PartitionedAverage):
    """An aggregator for differential privacy. It clips and adds noise, unless the devices have done so themselves."""

    def __init__(self, model: Model, weights: Floats, sent: Floats, job: Job, params: DPRoundParams) -> None:
        super().__init__(model, weights, sent=sent)
        self._job = job
        self._params = params
        self._adds_noise = job.privacy.noise_on == "gateway"
        self._votes = 0.0

    def add(self, update: Update) -> None:
        if self._adds_noise:  # After decoding, since compression can raise an update's L2 norm.
            values, within = gaussian.clipped(update.change.values, self._params.clip)
            update = replace(update, change=update.change.with_values(values), within=within)
        self._votes += update.within
        super().add(update)

    def add_partial(self, partial: Partial, weight: float, scale: float) -> None:
        self._votes += partial.within
        super().add_partial(partial, weight, scale)

    def partials(self) -> dict[str, tuple[Array, Array]]:
        """Return the noisy mean change and its public divisors. Each call draws the gateway's noise afresh."""
        params = self._params
        holders = np.zeros(len(self._weights))
        for tier, count in params.holders.items():
            self._placement(Submodel(tier)).add(holders, count)
        shared = slices.shared(self._model, self._model.tiers[0], self._job.personal.share)
        holders = np.where(shared, holders, 0.0)
        total = self._groups[""].changes.astype(np.float64)
        if self._adds_noise:
            total += params.update_noise * params.clip * gaussian.noise(len(total))
        mean = (total / np.maximum(holders, 1)).astype(np.float32)
        return {"": (mean, holders)}

    def _mean_change(self) -> tuple[Floats, Mask]:
        return combined(self.partials(), {})

    def influence(self) -> dict[str, float]:
        """Return nothing, since no noise covers the updates' L2 norms."""
        return {}

    def next_clip(self) -> float:
        """Return the next round's bound, moved so that the share of unclipped updates nears `privacy.quantile`."""
        params = self._params
        if not params.count_noise:
            return params.clip
        votes = self._votes
        if self._adds_noise:
            votes += params.count_noise * float(gaussian.noise(1)[0])
        voters = max(1.0, sum(params.holders.values()))
        unclipped = min(max(0.5 + votes / voters, 0.0), 1.0)
        clip = params.clip * exp(CLIP_RATE * (self._job.privacy.quantile - unclipped))
        return float(f"{clip:.4g}")
