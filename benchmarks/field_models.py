"""The models of field.py that no example has."""

from math import ceil

from torch import nn


def lenet(width: float) -> nn.Module:
    """NIID-Bench's network for MNIST. It has one width."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *(nn.Linear(256, 120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.ReLU()),
        nn.Linear(84, 10),
    )


def faults(width: float) -> nn.Module:
    """The network of examples/bearings, with two outputs."""
    first, second, third = (ceil(size * width) for size in (16, 32, 64))
    return nn.Sequential(
        *(nn.Conv1d(1, first, 32, stride=16, padding=8, bias=False), nn.BatchNorm1d(first), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(first, second, 3, padding=1, bias=False), nn.BatchNorm1d(second), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(second, third, 3, padding=1, bias=False), nn.BatchNorm1d(third), nn.ReLU()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(third, 2)),
    )
