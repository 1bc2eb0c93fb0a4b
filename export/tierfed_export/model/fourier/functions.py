"""Torch's `stft`, `fft.rfft`, `fft.fft` and `unfold`, with their own arguments, in real arithmetic."""

from collections.abc import Callable
from math import ceil, sqrt

import torch
from torch import Tensor
from torch.nn import functional

from tierfed_export.model.fourier.transform import Parts, dft


def fft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None, *, onesided: bool) -> Parts:
    """Transform a real tensor along one axis."""
    x = input.movedim(dim, -1)
    length = n or x.shape[-1]
    x = _of_length(x, length)
    if norm in ("ortho", "forward"):
        x = x / (sqrt(length) if norm == "ortho" else length)
    bins = length // 2 + 1 if onesided else length
    spectra = dft(x.reshape(-1, length), None, bins)
    return Parts(*(part.reshape(*x.shape[:-1], bins).movedim(-1, dim) for part in spectra))


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    *_: object,
    values_at_once: int | None = None,
    **__: object,
) -> Parts:
    """Transform the overlapping frames of `[signals, samples]`, into `[signals, bins, frames]`.

    With `values_at_once`, the frames go in several runs, whose memory a runtime can use again.
    """
    x = input.reshape(-1, input.shape[-1])
    if center:
        x = _padded(x, n_fft // 2, pad_mode)
    hop = hop_length or n_fft // 4
    taper = torch.ones(win_length or n_fft) if window is None else window
    before = (n_fft - len(taper)) // 2
    taper = functional.pad(taper, (before, n_fft - len(taper) - before))
    if normalized:
        taper = taper / sqrt(n_fft)
    bins = n_fft if onesided is False else n_fft // 2 + 1
    frames = 1 + (x.shape[1] - n_fft) // hop
    step = frames if values_at_once is None else _frames_at_once(frames, values_at_once // (len(x) * n_fft))
    runs = []
    for first in range(0, frames, step):
        count = min(step, frames - first)
        tapered = _frames(x[:, first * hop : (first + count - 1 + ceil(n_fft / hop)) * hop], count, n_fft, hop) * taper
        runs.append([part.reshape(-1, count, bins) for part in dft(tapered.reshape(-1, n_fft), None, bins)])
    joined = (torch.cat(parts, 1).transpose(1, 2) for parts in zip(*runs, strict=True))
    return Parts(*(part.reshape(*input.shape[:-1], bins, frames) for part in joined))


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Cut an axis into frames, which lie along a new last axis."""
    x = input.movedim(dimension, -1)
    count = 1 + (x.shape[-1] - size) // step
    frames = _frames(x.reshape(-1, x.shape[-1]), count, size, step)
    return frames.reshape(*x.shape[:-1], count, size).movedim(-2, dimension % input.ndim)


def _frames_at_once(frames: int, affordable: int) -> int:
    """Choose the frames in a run. Each run adds its steps to the graph, so there are at most four."""
    return max(affordable, ceil(frames / 4))


def _frames(x: Tensor, count: int, size: int, hop: int) -> Tensor:
    """Cut `[signals, count, size]` from signals, with no table of indices.

    Rows of one hop are widened, each by the rows that follow it, until they hold a frame.
    """
    hops = ceil(size / hop)
    rows = _of_length(x, (count - 1 + hops) * hop).reshape(len(x), -1, hop)
    while (held := rows.shape[2] // hop) < hops:
        more = min(held, hops - held)
        rows = torch.cat([rows[:, :-more], rows[:, more:, -more * hop :]], 2)
    return rows[:, :, :size]


def _of_length(x: Tensor, length: int) -> Tensor:
    """Cut the last axis to a length, or pad it with zeros."""
    return x[..., :length] if length <= x.shape[-1] else functional.pad(x, (0, length - x.shape[-1]))


def _padded(x: Tensor, margin: int, mode: str) -> Tensor:
    """Pad both ends of each signal, by slices where torch's own padding would need an index for each sample."""
    if mode == "constant":
        return functional.pad(x, (margin, margin))
    ends: dict[str, Callable[[], tuple[Tensor, Tensor]]] = {
        "reflect": lambda: (x[:, 1 : margin + 1].flip(1), x[:, -margin - 1 : -1].flip(1)),
        "replicate": lambda: (x[:, :1].expand(-1, margin), x[:, -1:].expand(-1, margin)),
        "circular": lambda: (x[:, -margin:], x[:, :margin]),
    }
    before, after = ends[mode]()
    return torch.cat([before, x, after], 1)
