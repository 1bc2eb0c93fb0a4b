"""From a trace to an ONNX graph, one operator at a time."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from tierfed.errors import UsageError
from tierfed_export.graphs.builder import Builder, Value
from tierfed_export.graphs.operators import RULES, Unsupported
from tierfed_export.graphs.operators.registry import Rule
from tierfed_export.graphs.refusals import unsupported
from tierfed_export.graphs.trace import Trace, operator_name, place_of_node

# The trace gives each result's type, and ONNX has no strides or devices.
_IGNORED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def emit(trace: Trace, name: str) -> bytes:
    """Write a trace as a serialized ONNX graph of this name."""
    inputs = {name: _like(node.meta["val"], name) for name, node in trace.inputs.items()}
    builder = Builder(inputs)
    values: dict[Node, Any] = {node: inputs[name] for name, node in trace.inputs.items()}
    for node in trace.nodes:
        if node.op == "get_attr":
            constant = node.meta["val"].detach().numpy()
            values[node] = builder.constant(constant, constant.dtype)
        elif node.op == "call_function":
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = _apply(builder, node, args, kwargs)
    return builder.finish(name, {name: values[node] for name, node in trace.outputs.items()})


def _apply(builder: Builder, node: Node, args: Any, kwargs: Any) -> Any:
    """Run a node's rule, and give its results the shapes and types that the trace recorded."""
    operator = operator_name(node.target)
    if operator == "getitem":
        return args[0][args[1]]
    traced = node.meta.get("val")
    results = traced if isinstance(traced, list | tuple) else [traced]
    kwargs = {key: value for key, value in kwargs.items() if key not in _IGNORED}
    likes = [_like(result, "") for result in results]
    with _naming(node):
        made = _rule(node)(builder, likes[0], *args, **kwargs)
    if isinstance(made, Value):
        return replace(likes[0], name=made.name)
    return [value and replace(like, name=value.name) for like, value in zip(likes, made, strict=False)]


def check_operators(trace: Trace) -> None:
    """Raise a `UsageError` that names the layer, if the trace has an operator with no rule."""
    for node in trace.nodes:
        if node.op == "call_function" and operator_name(node.target) != "getitem":
            with _naming(node):
                _rule(node)


def _rule(node: Node) -> Rule:
    """Find the rule that takes this node's operator and arguments."""
    operator = operator_name(node.target)
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        raise Unsupported(
            "random numbers", "use Dropout, a mask such as torch.rand(shape) < p, or the job's augmentation"
        )
    if operator not in RULES or not _takes(RULES[operator], len(node.args), frozenset(node.kwargs.keys() - _IGNORED)):
        raise UsageError(unsupported(_layer(node), place_of_node(node)))
    return RULES[operator]


@cache
def _takes(rule: Rule, count: int, names: frozenset[str]) -> bool:
    """Say whether a rule takes so many arguments by position, and others by these names."""
    try:
        inspect.signature(rule).bind(None, None, *range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


@contextmanager
def _naming(node: Node) -> Iterator[None]:
    """Turn `Unsupported` into a `UsageError` that names the node's layer."""
    try:
        yield
    except Unsupported as error:
        subject = place_of_node(node).prefix + _layer(node)
        raise UsageError(f"{subject} uses {error}, which is not supported; {error.fix}") from error


def _layer(node: Node) -> str:
    return str(node.meta.get("layer", "the model"))


def _like(tensor: Tensor | None, name: str) -> Value:
    """Make a value with a traced tensor's shape and type."""
    if tensor is None:
        return Value(name)
    return Value(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
