"""Random changes to a training batch. Each sample gets its own draw."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tierfed.data.scaling import per_channel
from tierfed.schema import Schema
from tierfed.util.arrays import Floats


def crop_and_flip(schema: Schema, x: Floats, rng: np.random.Generator) -> Floats:
    """Return the batch with each sample cropped and then flipped at random, as far as the schema asks for it."""
    if not (schema.crop or schema.flip):
        return x
    if schema.channels_last:
        return np.ascontiguousarray(np.moveaxis(_moved(schema, np.moveaxis(x, -1, 1), rng), 1, -1))
    return _moved(schema, x, rng)


def _moved(schema: Schema, x: Floats, rng: np.random.Generator) -> Floats:
    """Crop and flip a batch whose channels come first."""
    if margin := schema.crop:
        axes = tuple(range(2, x.ndim))
        padded = np.pad(x, [(0, 0), (0, 0), *[(margin, margin)] * len(axes)])
        corners = rng.integers(2 * margin + 1, size=(len(axes), len(x)))
        windows: Any = sliding_window_view(padded, x.shape[2:], axes)
        x = np.ascontiguousarray(windows[np.arange(len(x)), :, *corners])
    if schema.flip:
        x = np.where(rng.random((len(x), *[1] * (x.ndim - 1))) < 0.5, x[..., ::-1], x)
    return x


def add_noise(schema: Schema, x: Floats, rng: np.random.Generator) -> Floats:
    """Return the batch with the Gaussian noise that the schema asks for. Codes and categories get none."""
    if not schema.noise:
        return x
    stds = np.array(np.broadcast_to(schema.std, schema.channels))
    stds[list(schema.codes)] = 0
    spread = np.full(schema.input, schema.noise * per_channel(stds.tolist(), schema), np.float32)
    for places in schema.category_places().values():
        spread.flat[places] = 0
    return x + spread * rng.standard_normal(x.shape, np.float32)
