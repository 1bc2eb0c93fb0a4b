"""Recording one of a network's functions as a flat list of ATen operators.

The trace runs on tensors that have shapes but no data, with a large prime as the batch size. Any size that
the prime divides therefore grows with the batch, which is all that a dynamic batch axis needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import _core_aten_decompositions_post_autograd
from torch._export.utils import _get_decomp_for_cia, _is_preservable_cia_op
from torch._ops import OpOverload
from torch.export.decomp_utils import PRESERVED_ATEN_CIA_OPS
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from tierfed.errors import UsageError
from tierfed_export.graphs.builder import BATCH
from tierfed_export.graphs.operators import RULES
from tierfed_export.graphs.recorder import Recorder, running_recorder
from tierfed_export.graphs.refusals import GRADIENT, untraceable
from tierfed_export.graphs.whole_batch import WholeBatch
from tierfed_export.model.fourier.mode import RealArithmetic
from tierfed_export.model.functional import Network
from tierfed_export.model.layer_hooks import running, watching
from tierfed_export.model.modes import Pass
from tierfed_export.model.objectives import Tensors
from tierfed_export.model.outputs import every_tensor_in
from tierfed_export.model.places import Place, here, place_of
from tierfed_export.model.rewrites import DECOMPOSITIONS, Rewrites, masks_as_given

_QUESTIONS = {Tensor.dim, Tensor.is_complex, Tensor.is_floating_point, Tensor.numel, Tensor.__len__, Tensor._is_view}
_core_decompositions = cache(_core_aten_decompositions_post_autograd)


@dataclass(frozen=True)
class Trace:
    """A recorded function: its ATen operators in order, and its input and output nodes by name."""

    graph: Graph
    inputs: dict[str, Node]
    outputs: dict[str, Node]

    @property
    def nodes(self) -> list[Node]:
        return list(self.graph.nodes)


def operator_name(target: Any) -> str:
    """Name an operator without its overload, so that `relu` stands for every form of it, in place or not.

    The trace already routes an in-place operator's new value onward.
    """
    return str(getattr(target, "__name__", target)).partition(".")[0].removesuffix("_")


def layer_of(node: Node) -> str:
    """Name the layer in which a node was recorded, with the user's line if that is known, for messages."""
    layer = node.meta.get("layer", "the model")
    line = place_of_node(node).line
    return f"{layer} at {line}" if line else str(layer)


def place_of_node(node: Node) -> Place:
    """Return the place in the user's code that gave rise to a node, or to the step whose gradient it is."""
    place: Place = node.meta.get("place", Place())
    return place


def trace(network: Network, graph: str) -> Trace:
    """Record the function behind one of a network's graphs, such as `train` or `infer`."""
    return _record(network, partial(network.run, graph), network.inputs(graph, BATCH))


def trace_forward(network: Network, batch: int = 2, kind: Callable[[], Pass] = Pass) -> Trace:
    """Record the bare forward pass, with each parameter as an input of its own, and `x` under an empty name.

    A training pass also keeps the outputs that the job ignores. A narrow copy still runs an auxiliary head, so that
    has to be cut with the rest.
    """

    def forward(inputs: Tensors) -> Tensors:
        x = inputs.pop("")
        mode = kind()
        given: dict[str, object] = {}
        with _Contiguous(), Rewrites(), watching(network.module, given.__setitem__):
            output = network.forward(inputs, {"x": x}, mode)
        others = every_tensor_in(given[""]) if mode.training else {}
        kept = {f"other {key}": tensor for key, tensor in others.items() if tensor.is_floating_point()}
        return {"output": output} | kept

    inputs = network.unpack(network.first_weights()) | {"": network.inputs("infer", batch)["x"]}
    return _record(network, forward, {name: tensor.detach() for name, tensor in inputs.items()})


def _record(network: Network, run: Callable[[Tensors], Tensors], inputs: Tensors) -> Trace:
    outputs: list[str] = []

    def function(*tensors: Tensor) -> list[Tensor]:
        with _Labels(stack), WholeBatch(), _CopyViews(), Rewrites(), RealArithmetic(), masks_as_given(network.module):
            results = run({name: tensor.contiguous() for name, tensor in zip(inputs, tensors, strict=True)})
        outputs.extend(results)
        return list(results.values())

    recorder = Recorder(_decomposition)
    with running(network.module, partial(_label_new_nodes, "layer")) as stack:
        try:
            recorder.record(function, list(inputs.values()))
        except UsageError as error:
            raise UsageError(f"{place_of(error).prefix}{stack[-1]} {error}") from error
        except Exception as error:
            raise UsageError(untraceable(stack[-1], error)) from error
    # Torch would keep random numbers that a mask has replaced, and whatever was done to them in place.
    recorder.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    *nodes, last = recorder.graph.nodes
    named_outputs = dict(zip(outputs, last.args[0], strict=True))
    return Trace(recorder.graph, dict(zip(inputs, nodes, strict=False)), named_outputs)


@cache
def _decomposition(operator: OpOverload) -> Callable[..., Any] | None:
    """Return the function that writes an operator in simpler ones, if it has no rule.

    This is torch's `core_aten_decompositions`, without the search through its thousands of composite operators.
    """
    if operator in DECOMPOSITIONS or operator_name(operator) in RULES:
        return DECOMPOSITIONS.get(operator)
    if operator in _core_decompositions():
        return _core_decompositions()[operator]
    is_composite = _is_preservable_cia_op(operator) and operator not in PRESERVED_ATEN_CIA_OPS
    return _get_decomp_for_cia(operator) if is_composite else None


def _label_new_nodes(key: str, label: object) -> None:
    """Give a label to the nodes that were recorded since the last call with this key."""
    recorder = running_recorder()
    assert recorder
    for node in reversed(recorder.graph.nodes):
        if key in node.meta:
            break
        node.meta[key] = label


class _Labels(TorchFunctionMode):
    """Label each node with its place in the user's code, and each part of the backward pass with what it answers."""

    def __init__(self, stack: list[str]) -> None:
        super().__init__()
        self._stack = stack
        self._layer = stack[0]
        self._place = Place()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.autograd.grad:
            self._enter(self._stack[0], Place())
            return result
        if isinstance(result, torch.Size | torch.dtype | torch.device) or func in _QUESTIONS or not running_recorder():
            return result  # No node was recorded.
        place = here()
        _label_new_nodes("place", place)
        first = result[0] if isinstance(result, tuple) and result else result
        step = getattr(first, "grad_fn", None)
        if step and not step.metadata:
            layer = f"{GRADIENT}{self._stack[-1]}"
            step.metadata["layer"] = layer
            step.register_prehook(partial(self._enter, layer, place))
        return result

    def _enter(self, layer: str, place: Place, _gradients: object = None) -> None:
        _label_new_nodes("layer", self._layer)
        _label_new_nodes("place", self._place)
        self._layer = layer
        self._place = place


class _CopyViews(TorchFunctionMode):
    """Give an in-place operation on a view its own copy, or its gradient would be written in raw strides."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        in_place = kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
        if in_place and isinstance(args[0], torch.Tensor) and args[0]._is_view():
            args = (args[0].clone(), *args[1:])
        return func(*args, **kwargs)


class _Contiguous(TorchFunctionMode):
    """Copy every result. Torch chooses operators by strides, so a one-unit tier would get different ones."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        return result.clone(memory_format=torch.contiguous_format) if isinstance(result, Tensor) else result
