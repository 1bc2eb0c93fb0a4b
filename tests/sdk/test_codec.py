import contextlib
import json
import re
import struct
import tracemalloc
import zlib
from math import ceil, comb, log2
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from support import specification
from tierfed import ProtocolError
from tierfed.compression import bitstream, codec, topk, weight_delta
from tierfed.compression.codec import Coding
from tierfed.compression.deflate import deflate, inflate
from tierfed.digests import digest
from tierfed.protocol import upload
from tierfed.training.norm_statistics import NormStatistics

vectors = arrays(np.float32, st.integers(1, 700), elements=st.floats(-1024, 1024, width=32))
densities = st.floats(0.001, 1)
widths = st.sampled_from([*range(1, 9), 32])
codings = st.builds(Coding, densities, widths, st.sampled_from(list(codec.ENCODINGS)))
PROTOCOL = (Path(__file__).parents[2] / "docs/protocol.md").read_text(encoding="utf-8")


def normal(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def thirds(vector):
    return [len(part) for part in np.array_split(vector, 3)]


def gridded(vector, step):
    return np.rint(vector / step) * np.float32(step) + 0


def decoded(blob, length, held=None):
    return weight_delta.decode(blob, length, held) if blob[:1] == b"\4" else codec.decode(blob, length).dense()


def test_the_vectors_in_the_protocol():
    examples = [json.loads(line) for line in re.search(r"```json\n(.*?)```", PROTOCOL, re.S)[1].splitlines()]
    assert {bytes.fromhex(example["hex"])[0] for example in examples} == {1, 2, 3, 4}
    for example in examples:
        blob = bytes.fromhex(example["hex"])
        expected = np.zeros(example["length"], np.float32)
        expected[example.get("at", slice(None))] = example["values"]
        held = np.float32(example["held"]) if "held" in example else None
        assert decoded(blob, len(expected), held).tolist() == specification.decode(blob, held).tolist()
        assert decoded(blob, len(expected), held).tolist() == expected.tolist()
        assert example.get("check") in (None, digest(expected.tobytes()))


@given(vectors, codings)
def test_every_codec_writes_what_the_protocol_says(vector, coding):
    blob = coding.encode(vector, thirds(vector))
    assert np.array_equal(decoded(blob, len(vector)), specification.decode(blob))
    assert len(blob) <= coding.largest_size(len(vector), 3)


@given(vectors, densities, widths)
def test_the_largest_entries_arrive_within_half_a_level(vector, density, bits):
    found = decoded(codec.encode(vector, density, bits), len(vector))
    count = max(1, int(len(vector) * density))
    top = [i for i in sorted(range(len(vector)), key=lambda i: -abs(vector[i]))[:count] if vector[i]]
    assert not np.delete(found, top).any()
    if top and bits == 1:
        np.testing.assert_allclose(found[top], np.sign(vector[top]) * np.abs(vector[top]).mean(), 1e-5, 1e-30)
    elif top and bits > 3:
        half_level = np.ptp(np.abs(vector[top])) / (2**bits - 2) if bits < 32 else 0
        np.testing.assert_allclose(found[top], vector[top], 1e-5 * (bits < 32), half_level * 1.001 + 1e-30)


@pytest.mark.parametrize("bits", [2, 3])
def test_few_levels_are_the_best_line_through_the_magnitudes(bits):
    sizes = np.abs(vector := normal(999) ** 3)
    edges = sizes.min() + (sizes.mean() - sizes.min()) * np.arange(1, 2 ** (bits - 1))
    levels = np.digitize(sizes, edges)
    expected = np.sign(vector) * np.polyval(np.polyfit(levels, sizes, 1), levels)
    np.testing.assert_allclose(decoded(codec.encode(vector, 1, bits), 999), expected, atol=1e-5)


@pytest.mark.parametrize("density", [0.02, 0.3])
def test_each_of_the_first_bits_lowers_the_error(density):
    vector = np.random.default_rng(0).laplace(size=50_000).astype(np.float32)
    errors = [((decoded(codec.encode(vector, density, bits), 50_000) - vector) ** 2).sum() for bits in (1, 2, 3, 8)]
    assert errors == sorted(errors, reverse=True)


def test_ranks_decide_in_place_of_magnitudes():
    blob = Coding(0.5).encode(np.float32([9, 1, 8, 2]), ranks=np.float32([0, 5, 6, 1]))
    assert decoded(blob, 4).tolist() == [0, 1, 8, 0]


def test_ternary_keeps_each_tensors_largest_at_their_mean():
    tensors = [100 * normal(50), normal(7, 1), np.zeros(9, np.float32), normal(200, 2)]
    blob = Coding(0.1, codec="ternary").encode(np.concatenate(tensors), list(map(len, tensors)))
    expected = []
    for tensor in tensors:
        kept = np.abs(tensor) >= np.sort(np.abs(tensor))[-ceil(0.1 * len(tensor))]
        expected += list(np.sign(tensor) * kept * np.abs(tensor[kept]).mean())
    np.testing.assert_allclose(decoded(blob, 266), expected, 1e-6)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_qsgd_is_unbiased_within_its_variance_bound_and_contracts_for_error_feedback(bits):
    vector = normal(1024)
    coding = Coding(bits=bits, codec="qsgd")
    levels = 2 ** (bits - 1) - 1
    bound = min(512 / levels**2, 512**0.5 / levels)
    energy = vector @ vector
    errors = np.array([decoded(coding.encode(vector, seed=seed), 1024) - vector for seed in range(300)])
    variance = (errors**2).sum(axis=1).mean()
    assert variance <= bound * energy
    assert (errors.mean(axis=0) ** 2).sum() == pytest.approx(variance / 300, 0.2)
    assert ((decoded(coding.encode(vector, shrink=True), 1024) - vector) ** 2).sum() < energy


@given(vectors, st.integers(-30, 8), st.integers(-2, 2), st.sampled_from([0, 0.01, 1]), st.booleans())
def test_weights_arrive_bit_for_bit_whatever_is_held(vector, exponent, shift, change, on_a_grid):
    held = gridded(vector + change * normal(len(vector)), 2.0 ** (exponent + shift))
    vector = gridded(vector, 2.0**exponent) if on_a_grid else vector
    for base in (None, held):
        blob = weight_delta.encode(vector, thirds(vector), base)
        assert decoded(blob, len(vector), base).tobytes() == vector.tobytes()
        assert specification.decode(blob, base).tobytes() == vector.tobytes()
        assert len(blob) <= weight_delta.largest_size(len(vector), 3)


@given(arrays(np.float32, (2, 40), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)))
def test_so_do_extreme_weights(pair):
    assert decoded(weight_delta.encode(pair[0], [20, 20], pair[1]), 40, pair[1]).tobytes() == pair[0].tobytes()


def test_a_tensor_of_several_runs_arrives_whole_and_with_little_more_memory():
    length = 30 * weight_delta.LONGEST_RUN + 5
    held = gridded(normal(length), 1 / 4)
    weights = gridded(held + normal(length, 1) / 10, 1 / 4)
    weights[:1000] = normal(1000)  # One run has to go as floats.
    for base in (None, held):
        tracemalloc.start()
        blob = weight_delta.encode(weights, [length], base)
        decoded = weight_delta.decode(blob, length, base)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert decoded.tobytes() == weights.tobytes()
        assert len(blob) < length
        assert peak < 7 * length


def test_runs_of_floats_take_no_more_than_their_tensor_would():
    weights = normal(3 * weight_delta.LONGEST_RUN)
    assert len(weight_delta.encode(weights, [len(weights)])) == weight_delta.largest_size(len(weights), 1)


@pytest.mark.parametrize("kind", ["even", "ties", "mostly zeros", "large only where it samples"])
@pytest.mark.parametrize("count", [1, 700, 20_000])
def test_a_sampled_floor_finds_the_same_entries_as_a_full_sort(kind, count):
    vector = normal(150_000)
    if kind == "ties":
        vector = gridded(vector, 1)
    elif kind == "mostly zeros":
        vector[500:] = 0
    elif kind == "large only where it samples":
        vector[::61] *= 1000
    largest = np.sort(np.argsort(-np.abs(vector), kind="stable")[:count])
    np.testing.assert_array_equal(topk.top_positions(vector, count), largest[vector[largest] != 0])


def test_a_patch_costs_what_has_changed():
    held = gridded(normal(100_000), 1 / 4)
    moved = held + np.float32(0.25) * (np.random.default_rng(1).random(100_000) < 0.01)
    assert len(weight_delta.encode(held, [100_000])) < 100_000 * 4.5 / 8
    assert len(weight_delta.encode(moved, [100_000], held)) < 1000 * 10 / 8


@given(vectors, codings, st.data())
def test_a_cut_or_padded_blob_is_refused(vector, coding, data):
    for blob in (coding.encode(vector), weight_delta.encode(gridded(vector, 0.5), thirds(vector))):
        for broken in (blob[: data.draw(st.integers(0, len(blob) - 1))], blob + b"\0", blob + b"\xff"):
            with pytest.raises(ProtocolError):
                decoded(broken, len(vector))


def test_a_corrupt_blob_is_refused_or_decodes_within_bounds():
    vector = normal(2000) * np.repeat(np.float32([9, 1]), [100, 1900])
    held = gridded(vector, 1)
    refused = 0
    blobs = [
        Coding(*coding).encode(vector) for coding in ((0.06, 4), (0.005, 32), (0.02, 1, "ternary"), (1, 2, "qsgd"))
    ]
    for blob in (*blobs, weight_delta.encode(gridded(vector * 1.01, 1), [500, 1500], held)):
        for bit in range(8 * len(blob)):
            broken = bytearray(blob)
            refused = refused + 1
            broken[bit // 8] ^= 1 << bit % 8
            with contextlib.suppress(ProtocolError):
                found = decoded(bytes(broken), 2000, held)
                assert (len(found), np.isfinite(found).all()) == (2000, True)
                refused -= 1
    assert refused > 500


HUGE = 10**9


@pytest.mark.parametrize(
    "blob",
    [
        struct.pack("<BII", 1, 2**32 - 1, 1),
        struct.pack("<BIIBff", 1, HUGE, HUGE, 32, 0, 0),
        struct.pack("<BIIBff", 1, HUGE, HUGE, 1, 0, 0),
        struct.pack("<BIIB", 1, HUGE, HUGE // 2, 0) + b"\xff" * 99,
        struct.pack("<BIIB", 1, HUGE, HUGE // 2, 32) + b"\xff" * 99,
        struct.pack("<BIIB", 1, HUGE, HUGE - 1, 0) + b"\x80",
        struct.pack("<BIIIIf", 2, HUGE, HUGE, 1, HUGE, 1),
        struct.pack("<BIII", 2, HUGE, HUGE, 2**32 - 1),
        struct.pack("<BII", 3, HUGE, HUGE),
        struct.pack("<BIIBb", 4, HUGE, HUGE, 0, 0),
        struct.pack("<BIIBbIB", 4, HUGE, HUGE, 1, 0, HUGE, 0),
    ],
)
def test_a_short_blob_that_claims_much_is_refused_before_any_large_allocation(blob):
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            decoded(blob, HUGE)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


def test_a_deflated_blob_unpacks_only_to_its_limit():
    assert inflate(deflate(b"abc" * 9), 27) == b"abc" * 9
    for blob in (zlib.compress(bytes(10**7)), deflate(b"abc")[:-1], deflate(b"abc") + b"!", b"abc"):
        with pytest.raises(ProtocolError):
            inflate(blob, 1000)


@pytest.mark.parametrize("density", [0.005, 0.01, 0.1, 0.2, 0.38, 0.9])
@pytest.mark.parametrize("clustered", [False, True])
def test_positions_cost_within_a_twentieth_of_their_entropy(density, clustered):
    ranks = np.abs(normal(50_000) * (np.repeat(normal(100, 1), 500) if clustered else 1))
    chosen = ranks > np.quantile(ranks, 1 - density)
    blob = bitstream.position_set(chosen)
    assert 8 * len(blob) <= 1.05 * log2(comb(50_000, int(chosen.sum())))
    if density < 0.5:
        assert specification.Blob(blob).position_set(50_000) == np.flatnonzero(chosen).tolist()
    assert np.array_equal(bitstream.Reader(blob + bytes(6250)).position_set(50_000)[1], np.flatnonzero(chosen))


@pytest.mark.parametrize(
    "coding",
    [(0.001, 1), (0.01, 4), (0.2, 8), (0.9, 2), (1, 8), (1, 32), (0.01, 1, "ternary")]
    + [(1, bits, "qsgd") for bits in (2, 4, 8)],
)
def test_the_size_that_plans_expect_is_the_real_one(coding):
    coding = Coding(*coding)
    expected = pytest.approx(coding.expected_size(200_000), 0.15 if coding.codec == "qsgd" else 0.02)
    assert len(coding.encode(normal(200_000))) == expected


def test_brief_norm_statistics_are_bfloat16():
    import torch

    moments = np.abs(normal(200)).reshape(2, 100) * np.logspace(-20, 20, 100, dtype=np.float32)
    found = upload.decode_norm(upload.encode_norm(NormStatistics(5, moments), brief=True), 100, 5)
    assert np.array_equal(found.moments, torch.tensor(moments).bfloat16().float().numpy())
