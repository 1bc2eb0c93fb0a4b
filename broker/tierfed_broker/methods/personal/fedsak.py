"""FedSAK (Liao et al., NeurIPS 2024). Nothing is averaged: each device keeps its own copy of the shared layers, and
a step on the trace norm of the stacked copies pulls them toward a common low-rank structure.

Only the round's devices move, though all that have trained are in the stack. Each tier is stacked apart, since the
shapes must match. The average is still kept, for a device to start from the first time that it trains.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from tierfed.card import Model, Tier
from tierfed.compression.quantization import quantize
from tierfed.job import Job
from tierfed.submodels import slices
from tierfed.submodels.extraction import Submodel
from tierfed.util.arrays import Array, Floats
from tierfed_broker.aggregation import Optimizer, Update
from tierfed_broker.aggregation.broadcast import BroadcastWeights
from tierfed_broker.aggregation.heterofl import PartitionedAverage
from tierfed_broker.selection.schedules import share_of_lr
from tierfed_broker.state.records import RunRecord


def trace_norm_step(stack: Array, sizes: Sequence[float]) -> Array:
    """Return the sum, over the stack's axes, of the gradient of that unfolding's nuclear norm times its step size.

    No singular value is taken below zero.
    """
    step = np.zeros_like(stack)
    for axis, size in enumerate(sizes):
        moved = np.moveaxis(stack, axis, 0)
        unfolding = moved.reshape(len(moved), -1).astype(np.float64)
        is_tall = unfolding.shape[0] > unfolding.shape[1]
        wide = unfolding.T if is_tall else unfolding  # Its Gram matrix is the smaller of the two.
        eigenvalues, vectors = np.linalg.eigh(wide @ wide.T)
        singular_values = np.sqrt(eigenvalues.clip(min=0))
        shares = size / np.maximum(singular_values, max(size, 1e-30))
        part = (vectors * shares) @ vectors.T @ wide
        if is_tall:
            part = part.T
        step += np.moveaxis(part.reshape(moved.shape), 0, axis)
    return step


class FedSAK(PartitionedAverage):
    """An aggregator that keeps a copy of the shared layers for each device, and couples the copies."""

    def __init__(self, model: Model, weights: Floats, job: Job, kept: dict[str, Floats], record: RunRecord) -> None:
        """Start a round from `kept`, each device's shared layers at the widest tier's size. `merge` updates it."""
        super().__init__(model, weights)
        self._job = job
        self._kept = kept
        self._devices = record.devices
        self._step_size = job.personal.coupling * share_of_lr(job, record.rounds)
        self._shared = slices.shared(model, model.tiers[0], job.personal.share)
        self._trained: dict[str, tuple[Floats, str]] = {}
        """For each of the round's devices, its new weights and its tier."""

    def start(self, device: str, submodel: Submodel) -> BroadcastWeights:
        sent = quantize(self._weights_of(device), self._model, self._job.compress.weight_bits)
        sizes = slices.sizes(self._model, self._model.tier(submodel.tier))
        return BroadcastWeights(self._placement(submodel).take(sent), sizes)

    def add(self, update: Update) -> None:
        super().add(update)
        weights = self._weights_of(update.device)
        self._placement(update.submodel).add(weights, update.change.dense())
        self._trained[update.device] = weights, update.submodel.tier

    def merge(self, optimizer: Optimizer | None = None) -> Floats:
        for name in {tier for _, tier in self._trained.values()}:
            present = sorted(device for device, (_, tier) in self._trained.items() if tier == name)
            known = (device for device, record in sorted(self._devices.items()) if record.tier == name)
            absent = [device for device in known if f"device/{device}" in self._kept and device not in self._trained]
            self._couple(self._model.tier(name), [self._trained[device][0] for device in present], absent)
        self._kept |= {f"device/{device}": weights[self._shared] for device, (weights, _) in self._trained.items()}
        return super().merge()

    def _couple(self, tier: Tier, present: list[Floats], absent: list[str]) -> None:
        """Take the trace-norm step on `present`, in place. As in the paper, biases and gains are not coupled."""
        coordinates = slices.prefix(self._model, tier)
        copies = [*present, *map(self._weights_of, absent)]
        shared = slices.shared_tensors(self._model, self._job.personal.share)
        start = 0
        for tensor in self._model.tensors:
            shape = slices.shape_in(tensor, tier)
            end = start + prod(shape)
            places = coordinates[start:end]
            start = end
            if tensor in shared and len(shape) > 1 and len(copies) > 1:
                inner_sizes = [self._step_size * self._job.personal.inner] * len(shape)
                stack = np.stack([weights[places].reshape(shape) for weights in copies])
                steps = trace_norm_step(stack, [self._step_size, *inner_sizes])
                for weights, step in zip(present, steps, strict=False):
                    weights[places] -= step.ravel()

    def _weights_of(self, device: str) -> Floats:
        """Return a copy of the whole model, with the device's own shared layers if it has any."""
        weights = self._weights.copy()
        own = self._kept.get(f"device/{device}")
        if own is not None:
            weights[self._shared] = own
        return weights
