"""How each ATen operator is written in ONNX, a family to a file."""

from tierfed_export.graphs.operators import (
    convolution,
    dense,
    elementwise,
    indexing,
    layout,
    norm,
    pooling,
    recurrence,
    reduction,
)
from tierfed_export.graphs.operators.registry import RULES, Unsupported

__all__ = [
    "RULES",
    "Unsupported",
    "convolution",
    "dense",
    "elementwise",
    "indexing",
    "layout",
    "norm",
    "pooling",
    "recurrence",
    "reduction",
]
