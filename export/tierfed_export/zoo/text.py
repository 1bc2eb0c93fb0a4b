"""Models of tokens: the Transformer of HeteroFL (Diao, Ding and Tarokh, ICLR 2021), and a small classifier."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tierfed.errors import UsageError
from tierfed_export.zoo.sizes import check_input, scaled


def transformer(
    width: float,
    *,
    input: Sequence[int] = (64,),
    outputs: int,
    task: str = "masked-token",
    size: int = 256,
    heads: int = 8,
    hidden: int = 512,
    layers: int = 4,
    dropout: float = 0.2,
) -> nn.Module:
    """Build a Transformer encoder that predicts a token at each position.

    Every tier has all the heads, and each head narrows. For the next token, attention looks only backward.
    """
    check_input("transformer", input, "length")
    if not task.endswith("-token"):
        raise UsageError('the zoo\'s transformer needs task = "next-token" or "masked-token" under [model]')
    head, hidden = scaled((size // heads, hidden), width)
    size = heads * head
    return nn.Sequential(
        _Embedding(outputs, input[0], size),
        nn.LayerNorm(size),
        nn.Dropout(dropout),
        *(_Layer(size, heads, hidden, dropout, causal=task == "next-token") for _ in range(layers)),
        nn.Linear(size, size),
        nn.GELU(),
        nn.LayerNorm(size),
        nn.Linear(size, outputs),
    )


def words(
    width: float, *, input: Sequence[int], outputs: int, vocabulary: int = 1000, size: int = 32, filters: int = 64
) -> nn.Module:
    """Build a classifier of rows of tokens, which looks for telling runs of three (Kim, EMNLP 2014)."""
    check_input("words", input, "length")
    size, filters = scaled((size, filters), width)
    return _Words(vocabulary, size, filters, outputs)


class _Words(nn.Module):
    """An embedding, a convolution along the row, and a dense layer on each filter's strongest response."""

    def __init__(self, vocabulary: int, size: int, filters: int, outputs: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, size)
        self.runs = nn.Conv1d(size, filters, 3, padding=1)
        self.head = nn.Linear(filters, outputs)

    def forward(self, x: Tensor) -> Tensor:
        responses = self.runs(self.tokens(x.long()).transpose(1, 2)).relu()
        output: Tensor = self.head(responses.amax(2))
        return output


class _Embedding(nn.Module):
    """The sum of a token's embedding and a learned one of its position."""

    def __init__(self, vocabulary: int, length: int, size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, size)
        self.positions = nn.Embedding(length, size)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.tokens(x) + self.positions.weight
        return output


class _Layer(nn.Module):
    """One encoder layer: self-attention and then a feed-forward network, each followed by a layer norm."""

    def __init__(self, size: int, heads: int, hidden: int, dropout: float, causal: bool) -> None:
        super().__init__()
        self.heads = heads
        self.causal = causal
        self.query, self.key, self.value, self.merge = (nn.Linear(size, size) for _ in range(4))
        self.dropout = nn.Dropout(dropout)
        self.norm1 = nn.LayerNorm(size)
        widen = nn.Linear(size, hidden)
        narrow = nn.Linear(hidden, size)
        for dense in (widen, narrow):
            nn.init.normal_(dense.weight, std=0.02)
        self.feed = nn.Sequential(widen, nn.GELU(), nn.Dropout(dropout), narrow)
        self.norm2 = nn.LayerNorm(size)

    def forward(self, x: Tensor) -> Tensor:
        projections = (self.query, self.key, self.value)
        q, k, v = (project(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for project in projections)
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = self.norm1(x + self.dropout(self.merge(attended.transpose(1, 2).flatten(2))))
        output: Tensor = self.norm2(x + self.dropout(self.feed(x)))
        return output
