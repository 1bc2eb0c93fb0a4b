"""Recording the ATen operators that a function runs, on tensors that have shapes but no data.

It gives the graph that torch's `make_fx` would, several times sooner. Most of the gain is that an export runs each
operator on the same shapes again and again, for every graph and every like block, so their results' shapes are kept.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    autograd_would_have_decomposed,
)

from tierfed_export.graphs.compiler import compiler_deferred, new_fake_mode
from tierfed_export.graphs.layouts import Layout, Layouts, result_layouts

Decompositions = Callable[[OpOverload], Callable[..., Any] | None]
"""Gives the function that writes an operator in terms of others, if it is not to be recorded as it is."""

_CPU = torch.device("cpu")
_MOST_KEPT = 100_000
_READ_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_SYMBOLS = (torch.SymBool, torch.SymFloat, torch.SymInt)
_DEVICE = torch.ops.prim.device.default
_aten = torch.ops.aten
_results: dict[Hashable, Layouts] = {}
"""What each call has given, by its operator and the description of its arguments."""


class Recorder(TorchDispatchMode):
    """Inside this context, each operator that runs becomes a node of `graph`, with its result in `meta["val"]`.

    An operator that has a decomposition is recorded as the operators of that. A tensor that was not computed here,
    such as a buffer, becomes a `get_attr` node, whose `meta["val"]` is that very tensor.
    """

    def __init__(self, decompositions: Decompositions) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self._decompositions = decompositions
        self._fakes = new_fake_mode()
        self._last_reading: Node | None = None
        self._nodes: dict[int, tuple[Tensor, Node]] = {}  # By identity. Holding the tensor keeps that unique.

    def record(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
        """Run a function on stand-ins for these inputs, and complete the graph."""
        stand_ins = [self._stand_in(Layout.of(tensor)) for tensor in inputs]
        for number, tensor in enumerate(stand_ins):
            self._track(tensor, self.graph.placeholder(f"input_{number}"))
        with compiler_deferred(), self._fakes, self:
            outputs = function(*stand_ins)
        self.graph.output([self._argument(output) for output in outputs])

    def node_of(self, tensor: Tensor) -> Node | None:
        """Return the node that last wrote a tensor. A constant has none."""
        known = self._nodes.get(id(tensor))
        return known[1] if known else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if func is _DEVICE:
            return args[0].fake_device if isinstance(args[0], FakeTensor) else _CPU
        tensors: list[Tensor] = []
        call = _description(func, args, kwargs, tensors)
        if (result := self._decomposed(func, args, kwargs, tensors)) is not NotImplemented:
            return result
        if torch.Tag.data_dependent_output in func.tags and not any(map(self.node_of, tensors)):
            with unset_fake_temporarily():
                return func(*args, **kwargs)
        if func is _aten.lift_fresh.default:
            func = _aten.lift_fresh_copy.default
        arguments: Any = map_aggregate((args, kwargs), self._argument)
        node = self.graph.create_node("call_function", func, name=func.overloadpacket.__name__)
        node.args, node.kwargs = arguments  # Given to `create_node`, they would be searched for symbols.
        if _READ_VALUES.intersection(func.tags):
            self._last_reading = node
            self._allow_symbols()
        if torch.Tag.inplace_view in func.tags and (changed := self.node_of(args[0])):
            changed.meta["val"] = self._stand_in(Layout.of(args[0]))  # The tensor itself is about to change shape.
        result = self._run(func, args, kwargs, tensors, call)
        self._track(result, node)
        return result

    def _allow_symbols(self) -> None:
        """Let a value that is read from a tensor become a symbol. That loads SymPy and torch's compiler."""
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._fakes.shape_env = self._fakes.shape_env or ShapeEnv()

    def _decomposed(self, func: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        """Run an operator in terms of others, or return `NotImplemented` if it is to be recorded as it is."""
        if decomposition := self._decompositions(func):
            with self:
                result = decomposition(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if _is_composite(func) and autograd_would_have_decomposed(func, tensors):
            with self:
                return func.decompose(*args, **kwargs)
        return NotImplemented

    def _run(self, func: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], call: Hashable) -> Any:
        """Work out a call's result in the quickest way that there is. `call` describes it."""
        if not all(map(_is_plain, tensors)):
            return self._run_with_values(func, args, kwargs, tensors)
        if not func._schema.is_mutable:
            return self._run_plain(func, args, kwargs, call)
        is_in_place = torch.Tag.pointwise in func.tags and func.overloadpacket.__name__.endswith("_")
        if is_in_place and _known_layouts(func, args, kwargs, call):
            return args[0]
        return func(*args, **kwargs)

    def _run_plain(self, func: OpOverload, args: Any, kwargs: dict[str, Any], call: Hashable) -> Any:
        """Work out the result of a call that changes nothing, and whose description decides what it gives."""
        known = _known_layouts(func, args, kwargs, call)
        if isinstance(known, list):
            return [layout and self._stand_in(layout) for layout in known]
        if known:
            return self._stand_in(known)
        result = func(*args, **kwargs)
        if _is_plain(result):
            _results[call] = Layout.of(result)
        elif isinstance(result, list | tuple) and all(part is None or _is_plain(part) for part in result):
            _results[call] = [None if part is None else Layout.of(part) for part in result]
        return result

    def _run_with_values(self, func: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        """Work out the result of a call in which some tensor is more than its layout, such as a constant."""
        if func is _aten.lift_fresh_copy.default and _is_real(args[0]):
            with no_dispatch():
                return self._constant(args[0].clone())
        if _is_foldable(func, tensors):
            with no_dispatch():
                values: Any = map_aggregate((args, kwargs), lambda value: getattr(value, "constant", value))
                result = func(*values[0], **values[1])
            if isinstance(result, Tensor) and result.numel() == 1 and _is_dense(result):
                return self._constant(result)
        has_no_values = any(_is_plain(tensor) or (_is_real(tensor) and tensor.numel() > 1) for tensor in tensors)
        if has_no_values and not func._schema.is_mutable and all(map(_is_dense, tensors)):
            args, kwargs = map_aggregate((args, kwargs), self._without_values)
            return self._run_plain(func, args, kwargs, _description(func, args, kwargs, []))
        return func(*args, **kwargs)

    def _without_values(self, value: Any) -> Any:
        return self._stand_in(Layout.of(value)) if isinstance(value, Tensor) else value

    def _constant(self, tensor: Tensor) -> Tensor:
        """Make what stands for a tensor that the code states. A single value is kept, since code may read it."""
        stand_in = self._stand_in(Layout.of(tensor))
        if tensor.numel() <= 1:
            stand_in.constant = tensor
            self._fakes.fake_tensor_converter.add_constant_storage_mapping(stand_in)
        return stand_in

    def _stand_in(self, layout: Layout) -> FakeTensor:
        with no_dispatch(), torch._C.DisableTorchFunction():
            return FakeTensor(self._fakes, layout.without_data(), _CPU)

    def _argument(self, value: Any) -> Any:
        """Return what stands for a value among a node's arguments."""
        if isinstance(value, _SYMBOLS):  # No graph can hold it, and the node that read it says best why.
            return self._last_reading
        if not isinstance(value, Tensor):
            return value
        if node := self.node_of(value):
            return node
        node = self.graph.create_node("get_attr", "constant")
        node.meta["val"] = value
        return node

    def _track(self, result: Any, node: Node) -> None:
        node.meta["val"] = result
        if isinstance(result, Tensor):
            self._nodes[id(result)] = (result, node)
        elif isinstance(result, list | tuple):
            for place, part in enumerate(result):
                self._track(part, self.graph.create_node("call_function", operator.getitem, (node, place)))


def running_recorder() -> Recorder | None:
    """Return the recorder that is at work, if there is one."""
    return next((mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Recorder)), None)


@cache
def _is_composite(func: OpOverload) -> bool:
    return func._can_decompose()


def _description(func: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Hashable:
    return func, _described(args, tensors), _described(tuple(kwargs.items()), tensors)


def _described(value: Any, tensors: list[Tensor]) -> Hashable:
    """Describe an argument by all that can bear on a result's layout, and add the tensors in it to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return Layout.of(value) if not value._has_symbolic_sizes_strides else None
    if isinstance(value, list | tuple):
        return tuple([_described(part, tensors) for part in value])
    return object() if isinstance(value, _SYMBOLS) else (type(value), value)


def _known_layouts(func: OpOverload, args: Any, kwargs: dict[str, Any], call: Hashable) -> Layouts | None:
    """Give the layouts of a call's results, if such a call has been seen or they are quickly found."""
    if len(_results) >= _MOST_KEPT:
        _results.clear()
    if call not in _results and (found := result_layouts(func, args, kwargs)):
        _results[call] = found
    return _results.get(call)


def _is_foldable(func: OpOverload, tensors: list[Tensor]) -> bool:
    """Say whether a call only reads single values that are known, and so can be worked out."""
    are_known = all(isinstance(tensor, FakeTensor) and tensor.constant is not None for tensor in tensors)
    is_pure = torch.Tag.nondeterministic_seeded not in func.tags and not func._schema.is_mutable
    return are_known and is_pure and (func.is_view or torch.Tag.pointwise in func.tags)


def _is_plain(value: object) -> bool:
    """Say whether a value is a tensor that its layout describes in full."""
    return isinstance(value, FakeTensor) and value.constant is None and _is_dense(value)


def _is_real(tensor: Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and _is_dense(tensor)


def _is_dense(tensor: Tensor) -> bool:
    """Say whether a tensor's layout describes all of it but its values."""
    device = tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device
    is_ordinary = device == _CPU and tensor.layout == torch.strided and not tensor.is_complex()
    return is_ordinary and not tensor._has_symbolic_sizes_strides
