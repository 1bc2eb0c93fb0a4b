"""From a device's samples to the inputs of a training graph, beside its weights."""

import numpy as np

from tierfed.card import Tier
from tierfed.data import Dataset
from tierfed.schema import Schema
from tierfed.training.augment import moved, noisy
from tierfed.util.arrays import Array, Floats, Indices, Mask


def labels_held(schema: Schema, data: Dataset) -> Mask | None:
    """Which classes or tokens the samples have. None if the task has no classes."""
    if not schema.has_classes:
        return None
    held = np.zeros(schema.outputs, bool)
    held[data.y] = True
    if schema.task == "next-token":
        held[data.x[:, 0].astype(np.int64)] = True
    elif schema.task == "masked-token":
        held[schema.mask_token] = True
    return held


def batch_inputs(schema: Schema, data: Dataset, rows: Indices, rng: np.random.Generator) -> dict[str, Array]:
    """What `train` takes from the samples. `distil` takes the same, with `teacher` and no `y`."""
    x = moved(schema, data.x[rows], rng)
    y = x if schema.task == "autoencoder" else data.y[rows]
    return {"x": hide_tokens(schema, x, rng) if schema.task == "masked-token" else noisy(schema, x, rng), "y": y}


def hide_tokens(schema: Schema, x: Floats, rng: np.random.Generator) -> Floats:
    """Every window loses at least one, so that it has something to predict."""
    draws = rng.random(x.shape)
    hidden = (draws < schema.mask_rate) | (draws == draws.min(axis=1, keepdims=True))
    return np.where(hidden, np.float32(schema.mask_token), x)


def dropout_masks(tier: Tier, batch: int, rng: np.random.Generator) -> dict[str, Array]:
    return {
        one.input: (rng.random((batch, *one.shape), np.float32) >= one.p) / np.float32(1 - one.p)
        for one in tier.dropouts
    }
