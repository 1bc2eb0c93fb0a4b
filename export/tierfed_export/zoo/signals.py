"""Convolutions over time, for sensor windows and raw audio."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from torch import nn

from tierfed.errors import UsageError
from tierfed_export.zoo.sizes import channels_first, check_input, scaled
from tierfed_export.zoo.spectra import LogMel


def sensor(
    width: float,
    *,
    input: Sequence[int],
    outputs: int,
    channels: Sequence[int] = (32, 64, 128),
    kernel: int = 5,
    channels_last: bool = False,
) -> nn.Module:
    """Build a stack of 1-D convolutions, each of which halves the window's length by pooling."""
    check_input("sensor", input, "channels", "length")
    input, layers = channels_first(input, channels_last)
    sizes = [input[0], *scaled(channels, width)]
    for before, after in pairwise(sizes):
        layers += [nn.Conv1d(before, after, kernel, padding="same"), *_norm_relu_pool(after, 2)]
    return nn.Sequential(*layers, *_head(sizes[-1], outputs))


def keywords(
    width: float, *, input: Sequence[int], outputs: int, channels: Sequence[int] = (32, 64, 96, 128), hop: int = 16
) -> nn.Module:
    """Build a learned filter bank that steps by `hop` samples, followed by depthwise separable convolutions."""
    check_input("keywords", input, "channels", "samples")
    sizes = scaled(channels, width)
    layers = [nn.Conv1d(input[0], sizes[0], 4 * hop, hop, 2 * hop, bias=False), *_norm_relu_pool(sizes[0], 4)]
    for before, after in pairwise(sizes):
        depthwise = nn.Conv1d(before, before, 9, padding=4, groups=before, bias=False)
        layers += [depthwise, nn.Conv1d(before, after, 1, bias=False), *_norm_relu_pool(after, 2)]
    return nn.Sequential(*layers, *_head(sizes[-1], outputs))


def spectrogram(
    width: float,
    *,
    input: Sequence[int],
    outputs: int,
    rate: float | None = None,
    mels: int = 40,
    channels: Sequence[int] = (64, 64, 128),
    kernel: int = 5,
) -> nn.Module:
    """Build a log-mel front end for audio, followed by convolutions over time that take its bands as channels."""
    if len(input) != 1:
        check_input("spectrogram", input, "channels", "samples")
    if rate is None:
        raise UsageError(
            "the zoo's spectrogram must know the samples a second; set rate under [data], as in rate = 16000"
        )
    sizes = [prod(input[:-1]) * mels, *scaled(channels, width)]
    layers: list[nn.Module] = [LogMel(rate, mels), nn.Flatten(1, -2)]
    for before, after in pairwise(sizes):
        layers += [nn.Conv1d(before, after, kernel, padding="same"), *_norm_relu_pool(after, 2)]
    return nn.Sequential(*layers[:-1], nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(sizes[-1], outputs))


def _norm_relu_pool(channels: int, pool: int) -> list[nn.Module]:
    return [nn.BatchNorm1d(channels), nn.ReLU(), nn.MaxPool1d(pool)]


def _head(channels: int, outputs: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(channels, outputs)]
