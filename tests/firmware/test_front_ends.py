"""Fixed front ends in the C client against torch, and the ones that export names as beyond it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.fft import rfft
from torch.nn import functional

from support.probe import probe
from support.scripted_board import ScriptedBoard, only
from support.tables import BATCH, CLASSES, NOISE, Tabulated, Written, compare, tabulated
from tierfed_export.layer_table import NoTable
from tierfed_export.zoo import LogMel, Spectrum

HANN = torch.hann_window(32)
BANK = torch.linspace(0.1, 1, 17 * 6).view(6, 17).triu(1).tril(9)
SQUARE_BANK = torch.linspace(0.1, 1, 17 * 17).view(17, 17).triu()
GAINS = torch.linspace(1, 2, 17)
LABELS = torch.tensor([0, 1, 3, 3, 0])


def stft(x, size=32, hop=12, window=HANN, **options):
    """The spectra of each channel, as `[N, channels, bins, frames]`."""
    spectra = torch.stft(x.flatten(0, 1), size, hop, window=window, return_complex=True, **options)
    return spectra.unflatten(0, x.shape[:2])


def squared(spectra):
    return spectra.real**2 + spectra.imag * spectra.imag


def standardized(x, axes):
    return (x - x.mean(axes, keepdim=True)) / (x.std(axes, keepdim=True) + 1e-3)


def decibels(x):
    levels = 10 * torch.log10((BANK @ stft(x).abs().pow(2)[..., :-1]).clamp(min=1e-10))
    return (torch.maximum(levels, levels.amax((1, 2, 3), keepdim=True) - 12) + 4) / 4


def cepstrum(x):
    mels = torch.log(stft(x, center=False).abs().mT @ BANK.T + 1e-3)
    return functional.linear(mels, torch.cos(torch.arange(4.0)[:, None] * (torch.arange(6) + 0.5) * torch.pi / 6))


def by_hand(x):
    frames = functional.pad(x, (5, 20)).unfold(-1, 20, 8) * torch.hamming_window(20, device=x.device)
    return torch.view_as_real(rfft(frames, 32, norm="ortho")).pow(2).sum(-1).add_(1).log_()


def as_torchaudio(x):
    spectra = torch.stft(x.reshape(-1, 100), 32, 16, 24, torch.hann_window(24), True, "reflect", False, True, True)
    power = spectra.reshape(len(x), 2, *spectra.shape[1:]).abs().pow(2.0)
    return torch.matmul(power.transpose(-1, -2), BANK.T).transpose(-1, -2).clamp(min=1e-5).log2()


def peak_normalized(x):
    x = x / x.abs().amax(-1, keepdim=True).clamp(min=1e-6)
    return stft(x, pad_mode="constant", normalized=True).abs() ** 0.3


# fmt: off
FRONT_ENDS = {
    "log-mel": ((2, 300), LogMel(1000, 8, frame=64)),
    "log-mel of 400": ((1, 1000), LogMel(16000, 20, frame=400, hop=160, relative=False)),
    "spectrum": ((3, 90), Spectrum(90)),
    "flat spectrum": ((64,), Spectrum(64)),
    "decibels": ((2, 100), decibels),
    "cepstrum": ((1, 100), cepstrum),
    "by hand": ((2, 60), by_hand),
    "as torchaudio": ((2, 100), as_torchaudio),
    "peak normalized": ((2, 50), peak_normalized),
    "standardized": ((2, 100), lambda x: standardized(torch.log1p(squared(stft(x))), (1, 2, 3))),
    "each band standardized": ((1, 100), lambda x: standardized(stft(x).abs(), -1)),
    "welch": ((3, 100), lambda x: squared(stft(x)).mean(-1).log()),
    "detrended": ((3, 40), lambda x: (rfft(x - x.mean(-1, keepdim=True)) / 40).abs()[..., 1:15]),
    "one channel": ((3, 100), lambda x: torch.einsum("nbt,bm->ntm", stft(x[:, 1:2, 10:70])[:, 0].abs(), SQUARE_BANK)),
    "time first": ((32, 3), lambda x: 1 - (rfft(x * HANN[:, None], dim=1).abs() * GAINS[:, None]).sqrt()),
    "pooled bands": ((2, 64), lambda x: functional.avg_pool1d((rfft(x) * rfft(x).conj()).real, 4).log()),
    "summed bands": ((2, 100), lambda x: stft(x).abs()[:, :, 1:].unflatten(2, (4, 4)).mean(3).log()),
    "frames first": ((2, 64), lambda x: rfft(x.view(-1, 2, 4, 16)).abs().permute(0, 2, 1, 3)),
}
# fmt: on


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_head(front_end, shape, **keys):
    front_end = front_end if isinstance(front_end, nn.Module) else Written(front_end)
    features = front_end(torch.zeros(1, *shape)).numel()
    return tabulated([front_end, nn.Flatten(), nn.Linear(features, CLASSES)], input=shape, **keys)


def features_of(parts, x):
    network, _, contents, measured = parts
    *_, sizes, features = probe("learn", (contents, network.first_weights(), x, LABELS, b"", NOISE))
    assert tuple(np.frombuffer(sizes, "<u4")) == (measured.fixed, measured.each, measured.forward)
    return np.frombuffer(features, "<f4")


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_the_features_match_torch(name):
    shape, front_end = FRONT_ENDS[name]
    x = 1 + 2 * torch.randn(BATCH, *shape)
    found = features_of(with_head(front_end, shape, mean=(0.5,), std=(2.0,)), x)
    np.testing.assert_allclose(found, front_end((x - 0.5) / 2).flatten(), rtol=2e-4, atol=5e-5)


@pytest.mark.parametrize("size", [1, 2, 3, 15, 98, 257, 400, 1001, 2042, 8000])
def test_a_transform_of_any_size_matches_numpys(size):
    x = torch.randn(BATCH, 1, size)
    found = features_of(with_head(lambda x: rfft(x).abs(), (1, size)), x)
    np.testing.assert_allclose(found, np.abs(np.fft.rfft(x.double())).ravel(), atol=5e-6 * size**0.5)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Flatten(1, 2), nn.Conv1d(16, 5, 3), nn.GroupNorm(1, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1)],
        lambda: [nn.BatchNorm2d(2), nn.Conv2d(2, 5, 3), nn.ReLU(), Written(lambda x: x.amax((2, 3)))],
        lambda: [nn.AvgPool2d(2), nn.Conv2d(2, 5, 4)],
    ],
)
def test_the_gradients_behind_a_front_end_match_torch(layers):
    parts = tabulated([LogMel(1000, 8, frame=64), *layers(), nn.Flatten(), nn.Linear(5, CLASSES)], input=(2, 300))
    x = torch.randn(BATCH, 2, 300)
    x[0, 0, 7] = torch.nan
    x[1] = 0
    compare(*parts, x, LABELS)


def test_a_filter_bank_is_stored_without_its_zeros():
    front_end = LogMel(8000)
    contents = with_head(front_end, (1, 8000))[2]
    assert len(contents) < 4 * (len(front_end.window) + front_end.filters.count_nonzero()) + 600


@pytest.fixture
def listener():
    """A model, and sixteen clips with their labels."""
    model = Tabulated([LogMel(8000, 4), nn.Flatten(), nn.Linear(4 * 14, CLASSES)], input=(1, 2000))
    return model, torch.randn(16, 1, 2000).numpy(), np.arange(16) % CLASSES


def test_features_are_computed_once_where_there_is_room_and_training_is_the_same(listener):
    model, x, y = listener
    least = model.tier.arena(8, accumulates=False)
    updates = []
    steps = []
    for arena in (least, least + 8 * 4 * 57, least + 16 * 4 * 57):
        board = ScriptedBoard(x, y, arena)
        updates.append([model.update(board, lr=0.1, epochs=epochs) for epochs in (3, 1)])
        steps.append(board.client.world.steps)
    np.testing.assert_array_equal(updates[1:], [updates[0]] * 2)
    # Of 64 passes through the front end, room for half of the clips saves 24, and room for all of them 48.
    assert steps[0] - steps[2] == pytest.approx(2 * (steps[0] - steps[1]), rel=0.1)
    assert steps[0] - steps[2] >= 48 * 14 / 4  # A step does at most four of a clip's 14 frames.
    board = ScriptedBoard(x, y, model.tier.arena(8) - 4)
    assert only(board.send(board.task(model, "train")), "decline")[0].reason == "the task does not fit its arena"


def test_kept_features_serve_neither_a_replaced_sample_nor_after_a_prediction_has_taken_their_room(listener):
    model, x, y = listener
    board = ScriptedBoard(x, y)
    board.offer(model)
    first = model.update(board, lr=0.1)
    np.testing.assert_allclose(board.client.predict(x[0]), model.outputs(x[:1])[0], atol=1e-5)
    np.testing.assert_array_equal(model.update(board, lr=0.1), first)
    x[3] = np.sin(np.arange(2000))
    second = model.update(board, lr=0.1)
    assert (second != first).any()
    np.testing.assert_array_equal(second, model.update(ScriptedBoard(x, y), lr=0.1))


def test_a_window_that_is_a_parameter_is_named():
    holder = nn.ParameterList([nn.Parameter(HANN, requires_grad=False)])
    with pytest.raises(NoTable, match="hold it by register_buffer"):
        with_head(Written(lambda x, windows: stft(x, window=windows[0]).abs(), holder), (2, 32))


def changed_through_a_view(x):
    levels = rfft(x).abs()
    levels[:, 0].log1p_()
    return levels


@pytest.mark.parametrize(
    ("front_end", "message"),
    [
        (lambda x: rfft(x).real, "complex numbers"),
        (lambda x: rfft(x).angle(), "uses angle"),
        (lambda x: rfft(x).real ** 2 + rfft(2 * x).imag ** 2, "something other than its power"),
        (lambda x: rfft(functional.relu(x)).abs(), "comes before the Fourier transform"),
        (lambda x: rfft(rfft(x).abs()).abs(), "no longer the input's signal"),
        (lambda x: rfft(x[..., ::2]).abs(), "not evenly spaced"),
        (lambda x: rfft(x).abs()[..., ::2], "with gaps"),
        (lambda x: rfft(x).abs() / rfft(x).abs().max(), "over several samples"),
        (lambda x: rfft(x).abs() / x.amax(-1, keepdim=True), "other values than it was taken of"),
        (lambda x: rfft(x).abs() * torch.rand(1), "uses rand"),
        (lambda x: rfft(x, 2 * 1031).abs(), "no prime factor over 1,021"),
        (changed_through_a_view, "changed in place"),
    ],
)
def test_a_front_end_that_the_c_client_lacks_is_named(front_end, message):
    with pytest.raises(NoTable, match=message):
        with_head(front_end, (2, 32))


@pytest.mark.parametrize("name", ["decibels", "welch", "detrended"])
def test_a_damaged_front_end_is_refused_or_stays_within_its_memory(name):
    shape, front_end = FRONT_ENDS[name]
    (accepted,) = probe("fuzz-table", (with_head(front_end, shape)[2], 1000))
    assert 100 < int.from_bytes(accepted, "little") < 900
