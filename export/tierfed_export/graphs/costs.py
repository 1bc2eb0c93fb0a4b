"""What a tier costs for each sample, read from its traces."""

from collections.abc import Mapping
from math import prod
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from tierfed.card import Tier
from tierfed_export.graphs.builder import BATCH, grows
from tierfed_export.graphs.operators.layout import RESHAPES
from tierfed_export.graphs.trace import Trace, operator_name
from tierfed_export.model.functional import Network

_VIEWS = {*RESHAPES, "permute", "expand", "slice", "select", "split_with_sizes"}


def tier(network: Network, name: str, width: float, traces: Mapping[str, Trace]) -> Tier:
    """All that planning needs to know of a tier. It has no groups or graphs yet."""
    return Tier(
        name=name,
        width=width,
        groups={},
        parameters=network.parameters,
        norm_channels=network.norm_channels,
        activations=0,
        train_operations=operations(traces["train"]),
        infer_operations=operations(traces["infer"]),
        activation_bytes=activation_bytes(traces["train"]),
        dropouts=network.dropouts,
        graphs={},
    )


def operations(trace: Trace) -> int:
    """Two for each multiply-add of a matrix product or convolution. The rest is small beside them."""
    return 2 * sum(map(_multiply_adds, trace.nodes)) // BATCH


def _multiply_adds(node: Node) -> int:
    operator = operator_name(node.target) if node.op == "call_function" else ""
    args: Any = map_arg(node.args, lambda source: source.meta.get("val"))
    if operator in ("mm", "bmm", "addmm"):
        return int(node.meta["val"].numel() * args[-1].shape[-2])
    if operator == "convolution":
        return int((args[0] if args[6] else node.meta["val"]).numel() * prod(args[1].shape[1:]))
    if operator == "recur":
        return int(prod(args[1].shape[:2]) * (args[4].numel() + args[5].numel()))
    if operator == "convolution_backward":
        return int(args[1 if args[7] else 0].numel() * prod(args[2].shape[1:]) * sum(args[-1][:2]))
    return 0


def activation_bytes(train: Trace) -> int:
    """What the backward pass reads from the forward pass, and the largest gradients in and out of a step."""
    nodes = train.nodes[:-1]
    turn = nodes.index(_storage(train.outputs["loss"])) + 1
    forward = set(nodes[:turn])
    saved = set()
    largest_pair = 0
    for node in nodes[turn:]:
        if operator_name(node.target) in {*_VIEWS, "getitem"}:
            continue
        sources = set(map(_storage, node.all_input_nodes))
        saved |= sources & forward
        largest_pair = max(largest_pair, _bytes(node) + max(map(_bytes, sources - forward), default=0))
    return sum(map(_bytes, saved)) + largest_pair


def _storage(node: Node) -> Node:
    while node.op == "call_function" and operator_name(node.target) in _VIEWS:
        node = node.all_input_nodes[0]
    return node


def _bytes(node: Node) -> int:
    value = node.meta.get("val")
    tensors = [part for part in (value if isinstance(value, list | tuple) else [value]) if isinstance(part, Tensor)]
    return sum(tensor.numel() * tensor.element_size() // BATCH for tensor in tensors if any(map(grows, tensor.shape)))
