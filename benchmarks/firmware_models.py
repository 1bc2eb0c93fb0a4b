"""Models for firmware.py, with kinds of layer that the examples lack."""

from torch import nn


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def plain_cnn() -> nn.Module:
    """Build two convolutions with no norm, for images of 8 by 8."""
    first = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(64, 10))


def awkward() -> nn.Module:
    """Build what suits the kernels least: odd channel counts, a stride, a dilation, and a pool that overlaps."""
    first = nn.Conv1d(3, 7, 7, padding=3), nn.BatchNorm1d(7), nn.ReLU(), nn.MaxPool1d(3, 2, 1)
    second = nn.Conv1d(7, 13, 3, 2, 1), nn.BatchNorm1d(13), nn.ReLU6(), nn.AvgPool1d(2)
    third = nn.Conv1d(13, 18, 4, dilation=2), nn.GroupNorm(3, 18), nn.ReLU(), nn.AdaptiveAvgPool1d(1)
    return nn.Sequential(*first, *second, *third, nn.Flatten(), nn.Linear(18, 5))
