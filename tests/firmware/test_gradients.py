"""The C trainer against torch, and the models that export names as beyond it."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from support.probe import KERNELS, probe
from support.tables import BATCH, CLASSES, NOISE, Written, compare, head, tabulated
from tierfed.submodels import layer_table
from tierfed_export.layer_table import NoTable
from tierfed_export.zoo import keywords


def frozen(layer):
    return layer.requires_grad_(False)


def used(norm):
    """The batch norm, with stored statistics that are far from those of any batch here."""
    norm.running_mean.uniform_(-1, 1)
    norm.running_var.uniform_(0.5, 3)
    return norm


def by_hand(x, first, second):
    x = functional.relu(functional.max_pool2d(first(x), 2))
    return second(torch.tanh(x).mean((2, 3)).view(x.size(0), -1))


# fmt: off
MODELS = {
    "dense": ((7,), lambda: [nn.Linear(7, 9), nn.ReLU(), nn.Linear(9, 6, bias=False), nn.Linear(6, CLASSES)]),
    "dense norms": ((7,), lambda: [
        nn.BatchNorm1d(7), nn.Linear(7, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 8), nn.LayerNorm(8),
        nn.Sigmoid(), nn.Dropout(0.3), nn.Linear(8, CLASSES)]),
    "pooled front": ((3, 24), lambda: [nn.AvgPool1d(4), nn.Flatten(), nn.Linear(18, 5), nn.LeakyReLU(0.1), *head(5)]),
    "signal": ((3, 37), lambda: [
        nn.Conv1d(3, 6, 5, padding=2), nn.BatchNorm1d(6), nn.ReLU(True), nn.MaxPool1d(2),
        nn.Conv1d(6, 4, 4, padding="same"), nn.BatchNorm1d(4, affine=False), nn.ReLU6(), nn.MaxPool1d(3, 2, 1),
        nn.AdaptiveAvgPool1d(1), *head(4)]),
    "strided": ((2, 61), lambda: [
        nn.Conv1d(2, 6, 7, 3, 4, 2), nn.SiLU(), nn.MaxPool1d(2, ceil_mode=True), nn.Dropout1d(0.4),
        nn.Conv1d(6, 4, 3, 2, groups=2), nn.GroupNorm(2, 4), nn.Hardswish(), nn.AdaptiveMaxPool1d(3), *head(12)]),
    "keywords": ((1, 256), lambda: list(keywords(0.125, input=(1, 256), outputs=CLASSES, hop=4))),
    "wide taps": ((2, 3), lambda: [nn.Conv1d(2, 9, 9, padding=4), nn.Conv1d(9, 2, 3, padding=5), *head(22)]),
    "image": ((3, 9, 11), lambda: [
        nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout2d(0.25),
        nn.Conv2d(4, 8, 3, padding=1, groups=4), nn.InstanceNorm2d(8, affine=True), nn.Conv2d(8, 3, 1), nn.ReLU(),
        nn.AvgPool2d(3, 2, 1), *head(18)]),
    "uneven": ((2, 12, 10), lambda: [
        nn.Conv2d(2, 3, (3, 2), (2, 1), (1, 2), (1, 2)), nn.AvgPool2d(2, padding=1, count_include_pad=False),
        nn.Conv2d(3, 3, (2, 3), (1, 2)), nn.AdaptiveAvgPool2d((2, 2)), nn.Conv2d(3, CLASSES, 2), nn.Flatten()]),
    "frozen": ((2, 8), lambda: [
        frozen(nn.Conv1d(2, 3, 3)), nn.ReLU(), nn.Conv1d(3, 3, 3), frozen(nn.BatchNorm1d(3)), nn.ReLU(),
        frozen(nn.Conv1d(3, 2, 1)), *head(8)]),
    "frozen norms": ((2, 8), lambda: [
        nn.Conv1d(2, 3, 3), frozen(used(nn.BatchNorm1d(3))), nn.Tanh(), nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4),
        nn.ReLU(), frozen(nn.Conv1d(4, 2, 1)), used(nn.BatchNorm1d(2, affine=False)), nn.Dropout(0.5),
        frozen(nn.Conv1d(2, 2, 1)), *head(8)]),
    "by hand": ((1, 8, 8), lambda: [Written(by_hand, nn.Conv2d(1, 5, 3), nn.Linear(5, CLASSES))]),
}
# fmt: on


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("rate", "labels"), [(1.0, None), (0.25, [True, True, False, True])])
def test_gradients_statistics_and_outputs_match_torch(name, rate, labels):
    shape, layers = MODELS[name]
    mean = tuple(np.linspace(1, 2, shape[0]))
    std = (2.0,)
    x = 1.5 + 2 * torch.randn(BATCH, *shape)
    x.view(-1)[3] = torch.nan
    compare(*tabulated(layers(), rate, input=shape, mean=mean, std=std), x, torch.tensor([0, 1, 3, 3, 0]), labels)


def test_frozen_norms_match_torchs_eval_even_far_into_the_weights():
    norms = [frozen(used(nn.BatchNorm1d(300))), frozen(used(nn.BatchNorm1d(5)))]
    layers = [nn.Linear(230, 300), norms[0], nn.Tanh(), nn.Linear(300, 5), norms[1], *head(5)]
    plain = copy.deepcopy(nn.Sequential(*layers)).eval()
    network, stages, contents, _ = tabulated(layers, input=(230,))
    assert stages[0].statistics > 1 << 16
    x = torch.randn(BATCH, 230)
    y = torch.tensor([0, 1, 3, 3, 0])
    arrays = probe("learn", (contents, network.first_weights(), x, y, b"", NOISE))
    _, gradient, moments, outputs = (torch.tensor(np.frombuffer(array, "<f4")) for array in arrays[:4])
    assert not len(moments)
    np.testing.assert_allclose(outputs, plain(x).detach().ravel(), atol=1e-5)
    functional.cross_entropy(plain(x), y).backward()
    for name, tensor in plain.named_parameters():
        wanted = tensor.grad if tensor.requires_grad else torch.zeros_like(tensor)
        np.testing.assert_allclose(network.unpack(gradient)[name], wanted, atol=1e-5)


@pytest.mark.parametrize("damage", ["a later kind of norm", "statistics beyond the weights"])
def test_a_norm_that_the_c_client_cannot_follow_is_refused(damage):
    network, stages, contents, _ = tabulated([nn.Linear(7, CLASSES), frozen(nn.BatchNorm1d(CLASSES))], input=(7,))
    (stage,) = stages
    assert stage.statistics + 2 * CLASSES == network.parameters
    changes = {"norm": max(layer_table.Norm) + 1} if "kind" in damage else {"statistics": stage.statistics + 1}
    damaged = contents.replace(stage.encode(), replace(stage, **changes).encode())
    batch = (network.first_weights(), torch.randn(BATCH, 7), np.zeros(BATCH), b"", NOISE)
    probe("learn", (contents, *batch))
    with pytest.raises(AssertionError, match="tf_table_open"):
        probe("learn", (damaged, *batch))


def test_a_regression_learns_from_scaled_targets_and_predicts_unscaled_ones():
    scales = {"target_mean": (5.0, 0.0, -3.0, 100.0), "target_std": (2.0, 1.0, 0.5, 10.0)}
    parts = tabulated(MODELS["dense"][1](), input=(7,), task="regression", **scales)
    y = torch.randn(BATCH, CLASSES) * torch.tensor(scales["target_std"]) + torch.tensor(scales["target_mean"])
    compare(*parts, torch.randn(BATCH, 7), y)


def seen_in_training(x, **keys):
    network, _, contents, _ = tabulated(head(x[0].size), input=x.shape[1:], **keys)
    inputs = probe("learn", (contents, network.first_weights(), x, np.zeros(len(x)), b"", NOISE))[-1]
    return np.frombuffer(inputs, "<f4").reshape(x.shape)


def test_training_sees_every_crop_and_flip_and_nothing_else():
    image = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4)
    padded = np.pad(image, [(0, 0), (1, 1), (1, 1)])
    wanted = {
        padded[:, y : y + 3, x : x + 4][..., ::way].tobytes() for y in range(3) for x in range(3) for way in (1, -1)
    }
    assert {sample.tobytes() for sample in seen_in_training(np.stack([image] * 200), crop=1, flip=True)} == wanted


def test_noise_has_the_jobs_deviation():
    seen = seen_in_training(np.full((100, 1, 100), 8.0), mean=(8.0,), std=(4.0,), noise=0.5)
    assert (seen.mean(), seen.std()) == pytest.approx((0, 0.5), abs=0.015)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.GELU(), r"layer '0' \(GELU\) uses gelu"),
        (nn.Linear(8, 8), r"layer '0' \(Linear\) runs at each position"),
        (nn.Conv1d(2, 2, 3, padding=1, padding_mode="circular"), r"\(Conv1d\) uses pad"),
        (Written(lambda x, layer: layer(layer(x)), nn.Conv1d(2, 2, 1)), "weights that are shared"),
        (Written(lambda x, layer: layer(x)[0], nn.GRU(8, 8, batch_first=True)), r"\(GRU\) uses"),
    ],
)
def test_a_layer_that_the_c_client_lacks_is_named(layer, message):
    with pytest.raises(NoTable, match=message):
        tabulated([layer, *head(16)], input=(2, 8))


@pytest.mark.parametrize(
    "name", ["signal", "image", "keywords", "strided", "uneven", "dense norms", "pooled front", "frozen norms"]
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_damaged_table_is_refused_or_stays_within_its_memory(name):
    shape, layers = MODELS[name]
    table = tabulated(layers(), input=shape)[2]
    for flags in KERNELS.values():
        (accepted,) = probe("fuzz-table", (table, 2000), flags=flags)
        assert 200 < int.from_bytes(accepted, "little") < 1800
