"""The range of each activation of a TFLite model: measured on samples, or carried over from the devices."""

from collections.abc import Callable

import numpy as np

from tierfed.util.arrays import Floats
from tierfed_release.tflite.flatbuffer import extremes

Ranges = dict[int, Floats]
"""The least and greatest value, by tensor."""
Evaluate = Callable[[Floats], Floats]
"""The `ranges` output of a tier's `evaluate` graph for a batch."""

_SAME = 1e-3


def from_samples(contents: bytes, x: Floats) -> Ranges:
    """Measure each activation's range on these samples."""
    return {index: np.array([pairs[:, 0].min(), pairs[:, 1].max()]) for index, pairs in extremes(contents, x).items()}


def from_devices(contents: bytes, ranges: Floats, evaluate: Evaluate, probes: Floats) -> Ranges:
    """Carry the ranges that devices gathered in the ONNX graph over to the TFLite model's tensors.

    The two graphs share no names, but a tensor and its twin have the same extremes on every probe. A tensor with no
    twin may still be a multiple of one, as a sum is of a mean. Any other gets no range.
    """
    theirs = np.stack([_with_zero(evaluate(probe[None]).T) for probe in probes], axis=1).reshape(ranges.shape[1], -1)
    squared_l2_norms = np.square(theirs).sum(axis=1)
    found = {}
    for index, pairs in extremes(contents, probes).items():
        ours = _with_zero(pairs).ravel()
        with np.errstate(all="ignore"):
            for factors in (np.ones(len(theirs)), theirs @ ours / squared_l2_norms):
                twins = np.abs(theirs * factors[:, None] - ours).max(axis=1) <= _SAME * np.abs(ours).max()
                twins &= factors > 0
                if twins.any():
                    scaled = ranges[:, twins] * factors[twins]
                    found[index] = np.array([scaled[0].min(), scaled[1].max()], np.float32)
                    break
    return found


def _with_zero(pairs: Floats) -> Floats:
    """Widen ranges to hold zero, as an int8 range always does. A padded tensor then has the plain one's range."""
    return np.stack([np.minimum(pairs[:, 0], 0), np.maximum(pairs[:, 1], 0)], axis=1).astype(np.float64)


def likely_inputs(ranges: Floats, evaluate: Evaluate, probes: Floats) -> Floats:
    """Choose stand-ins for data: the random inputs whose activations stay best within the devices' ranges."""
    centre = np.nanmedian(probes, axis=0)
    low, high = ranges[:, 0]
    candidates = [centre + (probes - centre) * share for share in (1.0, 0.5, 0.25)]
    if np.isfinite(high - low):  # Data that the job does not scale may lie far from the probes.
        candidates.append(np.random.default_rng(0).uniform(low, high, probes.shape).astype(np.float32))
    x = np.concatenate(candidates, dtype=np.float32).clip(low, high)
    if np.array_equal(probes, probes.round()):
        x = x.round()
    with np.errstate(all="ignore"):
        seen = np.stack([evaluate(sample[None]) for sample in x])
        beyond = np.maximum(ranges[0] - seen[:, 0], seen[:, 1] - ranges[1]) / (ranges[1] - ranges[0])
    excess = np.nan_to_num(beyond, posinf=0).max(axis=1).clip(0)
    return x[np.argsort(excess, kind="stable")[: len(probes)]]
