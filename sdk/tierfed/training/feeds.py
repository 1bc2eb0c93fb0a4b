"""Making a training graph's inputs, other than its weights, from a device's samples."""

import numpy as np

from tierfed.card import Tier
from tierfed.data import Dataset
from tierfed.data.keyed import batch_of
from tierfed.data.lazy import Rows, blocks
from tierfed.schema import Schema
from tierfed.training.augment import add_noise, crop_and_flip
from tierfed.util.arrays import Array, Floats, Indices, Mask


def labels_held(schema: Schema, data: Dataset) -> Mask | None:
    """Mark the classes or tokens that the samples have. Return None if the task has no classes."""
    if not schema.has_classes:
        return None
    held = np.zeros(schema.outputs, bool)
    held[data.y] = True
    if schema.task == "next-token":
        for block in blocks(data.x):
            held[block[:, 0].astype(np.int64)] = True
    elif schema.task == "masked-token":
        held[schema.mask_token] = True
    return held


def changes_samples(schema: Schema) -> bool:
    """Say whether training alters each sample anew, so that no two steps see the same one."""
    return bool(schema.crop or schema.flip or schema.noise or schema.task == "masked-token")


def batch_inputs(schema: Schema, data: Dataset, rows: Indices, rng: np.random.Generator) -> dict[str, Rows]:
    """Return the augmented `x` and the `y` for the `train` graph.

    `distil` takes the same, with `teacher` and no `y`.
    """
    if not changes_samples(schema):
        plain = batch_of(data.x, rows)
        return {"x": plain, "y": plain if schema.task == "autoencoder" else data.y[rows]}
    x = crop_and_flip(schema, data.x[rows], rng)
    y = x if schema.task == "autoencoder" else data.y[rows]
    if schema.task == "masked-token":
        return {"x": hide_tokens(schema, x, rng), "y": y}
    return {"x": add_noise(schema, x, rng), "y": y}


def hide_tokens(schema: Schema, x: Floats, rng: np.random.Generator) -> Floats:
    """Replace tokens at random by the mask token.

    Every window loses at least one, so that it has something to predict.
    """
    draws = rng.random(x.shape)
    hidden = (draws < schema.mask_rate) | (draws == draws.min(axis=1, keepdims=True))
    return np.where(hidden, np.float32(schema.mask_token), x)


def dropout_masks(tier: Tier, batch: int, rng: np.random.Generator) -> dict[str, Array]:
    """Draw the input of each of the tier's dropouts: 0 for a dropped value, and otherwise `1 / (1 - p)`."""
    return {
        dropout.input: (rng.random((batch, *dropout.shape), np.float32) >= dropout.p) / np.float32(1 - dropout.p)
        for dropout in tier.dropouts
    }
