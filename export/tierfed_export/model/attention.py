"""Scaled dot-product attention in plain operators, with its dropout in the open."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def unfused() -> Iterator[None]:
    """Switch off torch's fused Transformer layers, which read their masks' values and hide the layers within them."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dropout: Callable[[Tensor, float], Tensor] | None = None,
) -> Tensor:
    """Compute torch's `scaled_dot_product_attention`, except that a query that may see nothing gives zeros."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if scale is None:
        scale = query.shape[-1] ** -0.5
    scores = (query * scale) @ key.mT
    sees_any_key = None
    if is_causal:
        scores = scores + torch.full(scores.shape[-2:], -torch.inf).triu(1)
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
        sees_any_key = attn_mask.detach().amax(-1, keepdim=True) > -torch.inf
        scores = scores + torch.where(sees_any_key, attn_mask, 0.0)
    shares = scores.softmax(-1)
    if dropout:
        shares = dropout(shares, dropout_p)
    mixed = shares @ value
    return mixed if sees_any_key is None else mixed * sees_any_key
