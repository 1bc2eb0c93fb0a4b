"""The C codec, JSON reader, digest and ring, against Python's."""

import hashlib

import numpy as np
import pytest

from support.probe import probe
from tierfed.compression import codec, weight_delta
from tierfed.protocol.messages import Task
from tierfed_broker.aggregation.broadcast import BroadcastWeights

SIZES = [700, 3, 40, 1500]


def vectors():
    rng = np.random.default_rng(0)
    for length in (1, 2, 33, 1000, 5000):
        plain = rng.standard_normal(length)
        yield from (plain, np.round(plain), plain * (np.arange(length) < 60), plain**5 * 1e-6, 0 * plain, 1 + 0 * plain)


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 8, 32])
def test_the_encoders_give_the_same_bytes_and_leave_the_same_residual(bits):
    calls = [
        (vector.astype(np.float32), density, bits) for vector in vectors() for density in (0.001, 0.02, 0.29, 0.8, 1.0)
    ]
    found = probe("encode", *calls)
    for (vector, density, _), blob, rest in zip(calls, found[::2], found[1::2], strict=True):
        assert blob == codec.encode(vector, density, bits)
        np.testing.assert_array_equal(np.frombuffer(rest, "<f4"), vector - codec.decode(blob, len(vector)).dense())


def test_wide_arithmetic_rounds_as_doubles_do():
    rng = np.random.default_rng(0)
    spread = rng.standard_normal((4000, 2)) * 2.0 ** rng.integers(-60, 60, (4000, 2))
    close = 1 + rng.integers(0, 9, (1000, 2)) * 2.0 ** rng.choice([-52, -27, -24], (1000, 2))
    halves = close * 2.0 ** rng.choice([0, -1, -53, -54], (1000, 2))
    pairs = np.concatenate([spread, close, halves, rng.integers(1, 9, (200, 2)) - [4, 0]])
    pairs[:, 1] = np.abs(pairs[:, 1])
    a, b = pairs.T
    found = np.frombuffer(b"".join(probe("wide", (pairs.tobytes(),))), "<f8").reshape(-1, 5)
    np.testing.assert_array_equal(found.T, [a + b, a - b, a * b, a / b, a.astype(np.float32)])


def test_numbers_are_read_as_python_reads_them():
    short = ["0", "1", "1.0", "0.29", "0.05", "1e-5", "2.5E+3", "0.0001234", "123456.789", "1e-22"]
    long = ["0.33333333333333331", "0.123456789012345678901234567", "1234567890123456789012", "1e-999"]
    refused = ["-1", "1e31", "1e999", "1.2.3", "e5", "1x"]
    found = probe("numbers", *((f'{{"density":{text},"lr":{text}}}'.encode(),) for text in short + long + refused))
    for text, numbers in zip(short + long, found, strict=False):
        density, rate = np.frombuffer(numbers)
        assert rate == np.float32(text)
        assert density == (float(text) if text in short else pytest.approx(float(text), rel=1e-15, abs=1e-90))
    assert found[len(short + long) :] == [b""] * len(refused)


def on_a_grid(seed, step=2.0**-6):
    values = np.random.default_rng(seed).standard_normal(sum(SIZES)) * np.repeat([1, 1, 0.003, 30], SIZES)
    return (np.rint(values / step) * step + 0.0).astype(np.float32)


def blobs():
    """Each with the weights that it gives, and those that it builds on."""
    held = on_a_grid(0)
    fine = np.random.default_rng(2).standard_normal(sum(SIZES)).astype(np.float32)
    moved = held + on_a_grid(1) * (np.arange(len(held)) % 9 == 0) * (np.arange(len(held)) > 703)
    for values in (held, fine, np.where(np.arange(len(held)) < 900, held, fine)):
        yield BroadcastWeights(values, SIZES).in_short_runs[1], values, None
    yield codec.encode(fine), fine, None
    for values in (moved, on_a_grid(0, 2.0**-3), fine):
        yield weight_delta.encode(values, SIZES, held), values, held


def test_downloads_decode_in_place_to_the_gateways_bits():
    slack = 1024 + sum(SIZES) // 32 + 32
    for blob, values, held in blobs():
        call = (blob, 0 * values, 0, slack) if held is None else (blob, held, 1, slack + len(blob))
        assert probe("decode", call) == [values.tobytes()]


def test_a_run_that_would_overwrite_its_own_bytes_is_refused():
    values = on_a_grid(0)
    assert probe("decode", (weight_delta.encode(values, [len(values)]), values, 0, 1024)) == [b""]


def test_damaged_blobs_stay_within_their_memory():
    for accepted in probe("fuzz-blob", *((blob, 400) for blob, _, _ in blobs())):
        assert 0 < int.from_bytes(accepted, "little") < 400


def test_damaged_messages_read_the_same_however_they_are_cut():
    names = {"id": "1.7", "kind": "train", "model": "main", "tier": "small", "weights": "0123456789abcdef"}
    task = Task(**names, version=3, size=9, seconds=1.5, seed=2**32 - 1, batch=8, reserve=0.2, lr=1e-5, alone=True)
    (accepted,) = probe("fuzz-json", (task.encode(), 30_000))
    assert 1000 < int.from_bytes(accepted, "little") < 20_000


def test_the_digest_is_sha_256():
    texts = [bytes(range(size % 7, 200))[:size] for size in (0, 1, 55, 56, 63, 64, 65, 119, 120, 190)]
    assert probe("digest", *((text,) for text in texts)) == [hashlib.sha256(text).digest()[:8] for text in texts]


def test_a_ring_keeps_the_newest_samples_that_fit():
    samples = np.arange(15, dtype=np.float32).reshape(5, 3)
    assert set(probe("ring", (samples,))) == {samples[3].tobytes(), samples[4].tobytes()}
