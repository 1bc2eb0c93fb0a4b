"""Fixed front ends, which turn a signal into its frequencies. They have nothing to learn, and fit any model."""

from math import ceil, log1p, log2

import torch
from torch import Tensor, nn

from tierfed.errors import UsageError

_SILENCE = 1e-10
"""The power below which a clip counts as silent, and is not made louder."""


class LogMel(nn.Module):
    """A log-mel spectrogram, from `[N, ..., samples]` to `[N, ..., mels, frames]`.

    Each `frame` of samples gives one column, and starts `hop` samples after the last. By default a frame is the power
    of two that covers 25 ms, and a hop is half of it. Levels run from 0 for silence to 1 for the clip's loudest, which
    lies `decibels` above, so a clip's loudness does not matter. Unless they are `relative`, 1 stands for a power of 1.
    """

    window: Tensor
    filters: Tensor

    def __init__(
        self,
        rate: float,
        mels: int = 40,
        *,
        frame: int | None = None,
        hop: int | None = None,
        decibels: float = 60.0,
        relative: bool = True,
    ) -> None:
        super().__init__()
        if rate <= 0 or mels < 1 or decibels <= 0:
            raise UsageError("LogMel needs a rate, mels and decibels above 0")
        self.frame = frame or max(2 ** ceil(log2(0.025 * rate)), 2 ** ceil(log2(4 * mels)))
        self.hop = hop or self.frame // 2
        self.gain = 10 ** (decibels / 10)
        self.relative = relative
        self.register_buffer("window", _hann(self.frame), persistent=False)
        self.register_buffer("filters", _mel_filters(rate, mels, self.frame), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        samples = x.shape[-1]
        if samples < self.frame:
            raise UsageError(f"needs a frame of {self.frame} samples, and gets {samples}; give it a shorter frame")
        signals = x.reshape(-1, samples)
        spectra = torch.stft(signals, self.frame, self.hop, window=self.window, center=False, return_complex=True)
        power = self.filters @ (spectra.real.square() + spectra.imag.square())
        power = power.reshape(*x.shape[:-1], *power.shape[1:])
        if self.relative:
            loudest = power.amax(tuple(range(1, power.ndim)), keepdim=True)
            power = power / (loudest + _SILENCE)
        return torch.log1p(power * self.gain) / log1p(self.gain)


class Spectrum(nn.Module):
    """The log amplitudes of a whole window's frequencies, from `[N, ..., length]` to `[N, ..., length // 2 + 1]`.

    It keeps the signal's strength, which tells much about a vibration.
    """

    window: Tensor

    def __init__(self, length: int) -> None:
        super().__init__()
        if length < 2:
            raise UsageError("Spectrum needs a length of 2 or more")
        self.register_buffer("window", _hann(length), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != len(self.window):
            raise UsageError(f"has a length of {len(self.window)}, and its input's last axis has {x.shape[-1]}")
        return torch.log1p(torch.fft.rfft(x * self.window).abs())


def _hann(length: int) -> Tensor:
    """Make a Hann window, scaled so that white noise has its own variance as the power of each frequency."""
    window = torch.hann_window(length)
    return window / window.square().sum().sqrt()


def _mel_filters(rate: float, mels: int, frame: int) -> Tensor:
    """Make `[mels, frame // 2 + 1]` triangles of height 1, spaced evenly on HTK's mel scale up to half the rate."""
    pitches = torch.linspace(0, log1p(rate / 2 / 700), mels + 2, dtype=torch.float64)
    edges = 700 * pitches.expm1()[:, None]
    frequencies = torch.arange(frame // 2 + 1) * rate / frame
    rising = (frequencies - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - frequencies) / (edges[2:] - edges[1:-1])
    return torch.minimum(rising, falling).clamp(min=0).float()
