"""Small models of each family, written as users write them. Tests name them as `architectures.py:Name`."""

from math import ceil

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = LENGTH = 7


class Gpt(nn.Module):
    """Attention by hand, positions in a bare parameter, and one table for tokens in and out."""

    def __init__(self, width):
        super().__init__()
        size = 2 * ceil(4 * width)
        self.tokens = nn.Embedding(VOCABULARY, size)
        self.positions = nn.Parameter(torch.randn(1, 9, size))
        self.norm = nn.LayerNorm(size)
        self.qkv = nn.Linear(size, 3 * size)
        self.merge = nn.Linear(size, size)
        self.head = nn.Linear(size, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        self.register_buffer("seen", torch.ones(9, 9).tril())

    def forward(self, x):
        x = self.tokens(x) + self.positions[:, :LENGTH]
        q, k, v = (part.unflatten(2, (2, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2))
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(self.seen[:LENGTH, :LENGTH] == 0, -torch.inf)
        return self.head(x + self.merge((scores.softmax(-1) @ v).transpose(1, 2).flatten(2)))


class Encoder(nn.Module):
    """Torch's own stack with time first, both kinds of mask, and a row for a mask token."""

    def __init__(self, width):
        super().__init__()
        size = 2 * ceil(4 * width)
        self.tokens = nn.Embedding(VOCABULARY + 1, size, padding_idx=0)
        self.positions = nn.Embedding(LENGTH, size)
        layer = nn.TransformerEncoderLayer(size, 2, size, activation="gelu")
        self.stack = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.head = nn.Linear(size, VOCABULARY)

    def forward(self, x):
        later = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        steps = (self.tokens(x) + self.positions(torch.arange(LENGTH))).transpose(0, 1)
        return self.head(self.stack(steps, mask=later, src_key_padding_mask=x == 0)).transpose(0, 1)


class Patches(nn.Module):
    """The number of heads follows the width. It has a class token, and fixed positions in a buffer."""

    def __init__(self, width):
        super().__init__()
        self.heads = ceil(4 * width)
        size = 3 * self.heads
        self.patches = nn.Conv2d(1, size, 2, 2)
        self.first = nn.Parameter(torch.randn(1, 1, size))
        self.register_buffer("waves", (torch.arange(5.0)[:, None] * torch.linspace(0, 1, size)).sin())
        self.qkv = nn.Linear(size, 3 * size)
        self.norm = nn.RMSNorm(size)
        self.head = nn.Linear(size, 3)
        self.pool = nn.MultiheadAttention(size, self.heads, dropout=0.1, batch_first=True)

    def forward(self, x):
        x = torch.cat([self.first.repeat(len(x), 1, 1), self.patches(x).flatten(2).mT], 1) + self.waves
        q, k, v = self.qkv(x).reshape(len(x), 5, 3, self.heads, 3).permute(2, 0, 3, 1, 4)
        x = self.norm(x + functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return self.head(self.pool(x[:, :1], x, x)[0][:, 0])


class Branches(nn.Module):
    """The input beside two unequal branches, through a depthwise layer and flattened both ways."""

    def __init__(self, width):
        super().__init__()
        a = ceil(3 * width)
        b = ceil(6 * width)
        self.a = nn.Conv2d(2, a, 1)
        self.b = nn.Conv2d(2, b, 3, padding=1, padding_mode="reflect")
        self.depthwise = nn.Conv2d(2 + a + b, 2 + a + b, 3, padding=1, groups=2 + a + b)
        self.head = nn.Linear(8 * (2 + a + b), 3)

    def forward(self, x):
        x = functional.max_pool2d(self.depthwise(torch.cat([x, self.a(x).relu(), self.b(x)], 1)).relu(), 2)
        return self.head(torch.cat([x.flatten(1), x.permute(0, 2, 3, 1).flatten(1)], 1))


class Shortcuts(nn.Module):
    """A projecting and an identity shortcut under group norm, with enough channels for the wide gradient."""

    def __init__(self, width):
        super().__init__()
        a = 2 * ceil(10 * width)
        b = 2 * ceil(4 * width)
        self.stem = nn.Conv2d(2, a, 3, padding=1)
        self.shortcut = nn.Conv2d(a, b, 1, 2)
        self.down = nn.Sequential(nn.GroupNorm(2, a), nn.ReLU(), nn.Conv2d(a, b, 3, 2, 1))
        self.same = nn.Sequential(nn.InstanceNorm2d(b, affine=True), nn.PReLU(b), nn.Conv2d(b, b, 3, 1, 1, groups=2))
        self.head = nn.Linear(b, 3)

    def forward(self, x):
        x = self.stem(x)
        x = self.down(x) + self.shortcut(x)
        return self.head((x + self.same(x)).mean((2, 3)))


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        a = ceil(4 * width)
        b = ceil(6 * width)
        self.lstm = nn.LSTM(2, a, 2, batch_first=True, bidirectional=True, dropout=0.2)
        self.gru = nn.GRU(2 * a, b, bidirectional=True)
        self.plain = nn.RNN(2 * b, b, bias=False)
        self.head = nn.Linear(b + 2 * a, 3)

    def forward(self, x):
        x, (states, cells) = self.lstm(x)
        x, last = self.gru(x.transpose(0, 1))
        return self.head(torch.cat([self.plain(x, last[1:])[0][-1], states[-1], cells[0]], 1))


class Words(nn.Module):
    """A classifier that looks its input up, and reads the state at the last word."""

    def __init__(self, width):
        super().__init__()
        size = ceil(4 * width)
        self.words = nn.Embedding(9, size)
        self.gru = nn.GRU(size, size, batch_first=True)
        self.head = nn.Linear(size, 3)

    def forward(self, x):
        states, _ = self.gru(self.words(x.long()))
        return self.head(states[torch.arange(len(x)), (x >= 1).sum(1) - 1])


def decoder(width):
    size = ceil(4 * width)
    return nn.Sequential(
        nn.Conv2d(2, size, 3, 4, 1),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose2d(size, size, 3, 2, 1, 1),
        nn.Tanh(),
        nn.Upsample(size=(5, 6), mode="bilinear"),
        nn.Upsample(size=(2, 2)),
        nn.ConvTranspose2d(size, 2, 4, 2, 1),
    )
