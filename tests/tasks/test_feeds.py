from itertools import product

import numpy as np
import pytest

from tierfed.data import Dataset, as_dataset
from tierfed.schema import Schema
from tierfed.training.feeds import batch_inputs, labels_held


def feed(schema, x, seed=0):
    data = Dataset(x.astype(np.float32), np.zeros(len(x), np.int64))
    inputs = batch_inputs(schema, data, np.arange(len(x)), np.random.default_rng(seed))
    assert inputs["x"].dtype == np.float32
    np.testing.assert_array_equal(data.x, x)
    return inputs


@pytest.mark.parametrize("shape", [(2, 5), (2, 3, 4)])
def test_crop_and_flip_give_every_shift_and_nothing_else(shape):
    sample = 1 + np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    padded = np.pad(sample, [(0, 0)] + [(1, 1)] * (len(shape) - 1))
    expected = set()
    for corner in product(range(3), repeat=len(shape) - 1):
        crop = padded[:, *(slice(start, start + size) for start, size in zip(corner, shape[1:], strict=True))]
        expected |= {crop.tobytes(), np.flip(crop, -1).tobytes()}
    schema = Schema(task="autoencoder", input=shape, outputs=1, crop=1, flip=True)
    inputs = feed(schema, np.stack([sample] * 300))
    assert {sample.tobytes() for sample in inputs["x"]} == expected
    np.testing.assert_array_equal(inputs["y"], inputs["x"])


def test_noise_follows_each_channel_and_the_seed():
    schema = Schema(task="autoencoder", input=(2, 50), outputs=1, std=(1.0, 30.0), noise=0.1)
    x = np.zeros((200, 2, 50))
    inputs = feed(schema, x)
    np.testing.assert_allclose(inputs["x"].std(axis=(0, 2)), [0.1, 3.0], rtol=0.03)
    assert not inputs["y"].any()
    assert (inputs["x"] == feed(schema, x)["x"]).all() and (inputs["x"] != feed(schema, x, 1)["x"]).all()


@pytest.mark.parametrize(("rate", "share"), [(0.15, 0.15), (1e-9, 1 / 64)])
def test_masks_hide_their_share_and_at_least_one(rate, share):
    hidden = feed(Schema(task="masked-token", input=(64,), outputs=5, mask_rate=rate), np.ones((300, 64)))["x"] == 4
    assert hidden.mean() == pytest.approx(share, abs=0.01) and hidden.any(axis=1).all()


@pytest.mark.parametrize(("task", "held"), [("next-token", [0, 1, 3]), ("masked-token", [0, 3, 5])])
def test_a_device_holds_the_tokens_that_it_reads_or_predicts(task, held):
    schema = Schema(task=task, input=(2,), outputs=6)
    assert np.flatnonzero(labels_held(schema, as_dataset([0, 3, 1], None, schema, "x"))).tolist() == held
