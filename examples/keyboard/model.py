from math import ceil

from torch import Tensor, nn


class Keyboard(nn.Module):
    """Convolutions that are padded only on the left, so each guess rests on the last eight characters."""

    def __init__(self, hidden: int, vocabulary: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocabulary, 16)
        self.near = nn.Conv1d(16, hidden, 4)
        self.far = nn.Conv1d(hidden, hidden, 2, dilation=4)
        self.guess = nn.Linear(hidden, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.near(nn.functional.pad(self.characters(tokens).transpose(1, 2), (3, 0))).relu()
        x = x + self.far(nn.functional.pad(x, (4, 0))).relu()
        return self.guess(x.transpose(1, 2))


def build(width: float, *, outputs: int) -> nn.Module:
    return Keyboard(ceil(128 * width), outputs)
