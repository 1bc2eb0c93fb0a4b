from torch import nn


def build():
    hidden = [nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(32, 3))
