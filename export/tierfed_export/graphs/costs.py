"""What a tier costs for each sample, read from its traces."""

from collections.abc import Collection, Mapping
from itertools import accumulate
from math import prod
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from tierfed.card import FrontEnd, Tier
from tierfed_export.graphs.builder import BATCH, grows
from tierfed_export.graphs.operators.layout import RESHAPES
from tierfed_export.graphs.runtime_memory import Lifetimes
from tierfed_export.graphs.trace import Trace, operator_name
from tierfed_export.model.frozen.constants import describe_constants
from tierfed_export.model.functional import Network

_BATCHES = (2, 4, 8, 16, 32, 64, 128, 256)
_MARGIN = 1.08
_COPIES_OF_A_BATCH = 2
"""Beside the runtime's inputs, augmentation makes so many copies of the samples."""
_VIEWS = {*RESHAPES, "permute", "expand", "slice", "select", "split_with_sizes"}


def tier(
    network: Network, name: str, width: float, traces: Mapping[str, Trace], front_end: FrontEnd | None = None
) -> Tier:
    """Describe a tier with all that planning needs to know. It has no groups or graphs yet."""
    each = activation_bytes(traces["train"])
    if network.frozen and not (front_end and front_end.has_weights):
        each = max(each, _largest_step(traces["infer"]))  # Frozen layers keep nothing, and still run on a whole batch.
    return Tier(
        name=name,
        width=width,
        groups={},
        parameters=network.parameters,
        norm_channels=network.norm_channels,
        activations=0,
        train_operations=operations(traces["train"]),
        infer_operations=operations(traces["infer"]),
        activation_bytes=each,
        dropouts=network.dropouts,
        graphs={},
        front_end=front_end,
        constants=describe_constants(network),
    )


def step_bytes(network: Network, train: bytes, given: Collection[str] = ()) -> tuple[tuple[int, int], ...]:
    """Return the memory of a training step at some batch sizes, after any tensors that are `given`.

    Where the gaps fall is a matter of chance, and changes with the runtime's version. So each figure is the worst of
    some neighbouring batches, each followed by a smaller one as at the end of an epoch, and has a margin.
    """
    inputs = [{name: tensor.numpy() for name, tensor in network.inputs("train", size).items()} for size in (1, 2)]
    lifetimes = Lifetimes.of(train, inputs, given)
    input_bytes = sum(inputs[1][name].nbytes - array.nbytes for name, array in inputs[0].items())

    def at(size: int) -> int:
        worst = max(lifetimes.memory(share * size, 0.9 * share * size) for share in (0.9, 1, 1.1))
        return int(_MARGIN * worst) + size * (input_bytes + _COPIES_OF_A_BATCH * inputs[0]["x"].nbytes)

    return tuple(zip(_BATCHES, accumulate(map(at, _BATCHES), max), strict=True))


def operations(trace: Trace) -> int:
    """Count one sample's operations: two for each multiply-add of a matrix product or convolution.

    The rest is small beside them.
    """
    return 2 * sum(map(_multiply_adds, trace.nodes)) // BATCH


def _multiply_adds(node: Node) -> int:
    operator = operator_name(node.target) if node.op == "call_function" else ""
    args: Any = map_arg(node.args, lambda source: source.meta.get("val"))
    if operator in ("mm", "bmm", "addmm"):
        return int(node.meta["val"].numel() * args[-1].shape[-2])
    if operator == "convolution":
        x, weight, *_, transposed, _, _ = args
        positions = x if transposed else node.meta["val"]
        return int(positions.numel() * prod(weight.shape[1:]))
    if operator == "recur":
        _, x, _, _, input_weight, state_weight, *_ = args
        return int(prod(x.shape[:2]) * (input_weight.numel() + state_weight.numel()))
    if operator == "convolution_backward":
        gradient, x, weight, *_, transposed, _, _, wanted = args
        positions = x if transposed else gradient
        products = wanted[:2].count(True)  # One for the input's gradient, and one for the weight's.
        return int(positions.numel() * prod(weight.shape[1:]) * products)
    return 0


def activation_bytes(train: Trace) -> int:
    """Estimate the activation memory that training needs for one sample.

    It is what the backward pass reads from the forward pass, and the largest gradients in and out of a step.
    """
    nodes = train.nodes[:-1]
    backward_start = nodes.index(_storage(train.outputs["loss"])) + 1
    forward = set(nodes[:backward_start])
    saved = set()
    largest_pair = 0
    for node in nodes[backward_start:]:
        if operator_name(node.target) in {*_VIEWS, "getitem"}:
            continue
        sources = set(map(_storage, node.all_input_nodes))
        saved |= sources & forward
        largest_pair = max(largest_pair, _bytes(node) + max(map(_bytes, sources - forward), default=0))
    return sum(map(_bytes, saved)) + largest_pair


def _largest_step(infer: Trace) -> int:
    """Return the most bytes that go into one step of the forward pass and come out of it, for one sample."""
    steps = [node for node in infer.nodes if node.op == "call_function"]
    steps = [node for node in steps if operator_name(node.target) not in {*_VIEWS, "getitem"}]
    return max(_bytes(node) + sum(map(_bytes, set(map(_storage, node.all_input_nodes)))) for node in steps)


def _storage(node: Node) -> Node:
    """Follow a view back to the node that owns its memory."""
    while node.op == "call_function" and operator_name(node.target) in _VIEWS:
        node = node.all_input_nodes[0]
    return node


def _bytes(node: Node) -> int:
    """Count a node's bytes for one sample, leaving out results that do not grow with the batch."""
    value = node.meta.get("val")
    results = value if isinstance(value, list | tuple) else [value]
    tensors = [result for result in results if isinstance(result, Tensor)]
    return sum(tensor.numel() * tensor.element_size() // BATCH for tensor in tensors if any(map(grows, tensor.shape)))
