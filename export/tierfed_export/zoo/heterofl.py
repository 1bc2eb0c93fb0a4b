"""The image models of HeteroFL (Diao, Ding and Tarokh, ICLR 2021). Export adds the Scaler."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from tierfed_export.zoo.sizes import channels_first, check_input, scaled

_CHANNELS = (64, 128, 256, 512)


def cnn(
    width: float,
    *,
    input: Sequence[int] = (1, 28, 28),
    outputs: int = 10,
    norm: bool = True,
    channels_last: bool = False,
) -> nn.Module:
    """Build the paper's network of four convolutions, each with a batch norm unless `norm` is false."""
    check_input("cnn", input, "channels", "height", "width")
    input, layers = channels_first(input, channels_last)
    sizes = [input[0], *scaled(_CHANNELS, width)]
    for before, after in pairwise(sizes):
        normalize = nn.BatchNorm2d(after) if norm else nn.Identity()
        layers += [nn.Conv2d(before, after, 3, padding=1), normalize, nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers[:-1], *_head(sizes[-1], outputs))


def resnet18(width: float, *, input: Sequence[int] = (3, 32, 32), outputs: int = 10) -> nn.Module:
    """Build a pre-activation ResNet-18, with the 3x3 stem that suits small images."""
    check_input("resnet18", input, "channels", "height", "width")
    sizes = scaled(_CHANNELS, width)
    layers: list[nn.Module] = [nn.Conv2d(input[0], sizes[0], 3, padding=1, bias=False)]
    for stage, (before, after) in enumerate(pairwise([sizes[0], *sizes])):
        layers += [_Block(before, after, stride=2 if stage else 1), _Block(after, after, stride=1)]
    return nn.Sequential(*layers, nn.BatchNorm2d(sizes[-1]), nn.ReLU(), *_head(sizes[-1], outputs))


class _Block(nn.Module):
    """A pre-activation residual block of two convolutions."""

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(before), nn.ReLU())
        self.residual = nn.Sequential(
            nn.Conv2d(before, after, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(),
            nn.Conv2d(after, after, 3, padding=1, bias=False),
        )
        self.shortcut = nn.Conv2d(before, after, 1, stride, bias=False) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.activate(x)
        output: Tensor = self.residual(active) + (x if self.shortcut is None else self.shortcut(active))
        return output


def _head(channels: int, outputs: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, outputs)]
