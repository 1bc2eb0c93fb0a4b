"""FedAvg's CNN for MNIST (McMahan and others, 2017), with half its channels and a hidden layer of 640."""

from torch import nn


def build(width: float) -> nn.Module:
    """It has one width, of 1,023,818 weights."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *(nn.Linear(32 * 7 * 7, 640), nn.ReLU()),
        nn.Linear(640, 10),
    )
