"""The small AlexNet on which HeteRo-Select and FedCG are measured."""

from collections.abc import Sequence
from math import ceil, prod

from torch import nn

from tierfed_export.zoo.sizes import check_input, scaled


def alexnet(width: float, *, input: Sequence[int] = (3, 32, 32), outputs: int = 10) -> nn.Module:
    """Build five convolutions and two dense layers, for small images."""
    check_input("alexnet", input, "channels", "height", "width")
    *filters, hidden = scaled((64, 192, 384, 256, 256, 512), width)
    channels = [input[0], *filters]
    layers: list[nn.Module] = []
    for index, pooled in enumerate((True, True, False, False, True)):
        stride = 2 if index == 0 else 1
        layers += [nn.Conv2d(channels[index], channels[index + 1], 3, stride, 1), nn.ReLU()]
        if pooled:
            layers.append(nn.MaxPool2d(2))
    features = channels[-1] * prod(ceil(side / 2) // 8 for side in input[1:])
    dense = nn.Dropout(), nn.Linear(features, hidden), nn.ReLU(), nn.Dropout(), nn.Linear(hidden, outputs)
    return nn.Sequential(*layers, nn.Flatten(), *dense)
