"""Writing a small ONNX graph: equal nodes are shared, needless reshapes vanish and dead code is dropped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

OPSET = 20
IR_VERSION = 9
BATCH = 100_003
"""The prime that stands for the batch size in every shape."""

# Without its indices, MaxPool takes a much faster path.
_OPTIONAL_OUTPUTS = ("MaxPool", "LayerNormalization", "LSTM")

Sizes = Sequence[int]


def grows(size: object) -> bool:
    """Say whether a size grows with the batch, which is so if it is a multiple of `BATCH`."""
    return isinstance(size, int) and size != 0 and size % BATCH == 0


def onnx_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@dataclass(frozen=True)
class Value:
    """A tensor in the graph. A rule's arguments know their shape and type; its own steps need not."""

    name: str
    known_shape: tuple[int, ...] | None = None
    dtype: str = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.known_shape is not None
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def shaped(self, shape: Sizes) -> "Value":
        return replace(self, known_shape=tuple(shape))


class Builder:
    """An ONNX graph under construction, to which the operator rules add nodes. Rules call it `g`."""

    def __init__(self, inputs: Mapping[str, Value]) -> None:
        self.pooled: dict[str, tuple[Value, Value]] = {}
        """The input and the maxima of each max pooling, by the name of its indices."""
        self._inputs = inputs
        self._nodes: dict[object, onnx.NodeProto] = {}
        self._producers: dict[str, onnx.NodeProto] = {}
        self._constants: dict[object, onnx.TensorProto] = {}
        self._before_reshape: dict[str, Value] = {}
        self._before_transpose: dict[str, tuple[Value, Sizes]] = {}

    def op(self, kind: str, *inputs: Value | float, **attributes: Any) -> Value:
        """Add a node with one output. A plain number is a float32 constant."""
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, outputs: int, *inputs: Value | float, **attributes: Any) -> list[Value]:
        """Add a node with several outputs, unless an equal node exists, and return those outputs."""
        names = [(value if isinstance(value, Value) else self.number(value)).name for value in inputs]
        key = (kind, outputs, *names, repr(attributes))
        if key not in self._nodes:
            results = [f"n{len(self._nodes)}.{index}" for index in range(outputs)]
            self._nodes[key] = helper.make_node(kind, names, results, **attributes)
            self._producers |= dict.fromkeys(results, self._nodes[key])
        return [Value(name) for name in self._nodes[key].output]

    def constant(self, values: ArrayLike, dtype: DTypeLike = "float32") -> Value:
        array = np.asarray(values, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, f"c{len(self._constants)}")
        return Value(self._constants[key].name, array.shape, array.dtype.name)

    def ints(self, values: ArrayLike) -> Value:
        return self.constant(values, "int64")

    def number(self, number: float, dtype: str = "float32") -> Value:
        """Return a scalar. One that grows with the batch is computed when the graph runs."""
        if not grows(number):
            return self.constant(number, dtype)
        size = self.op("Squeeze", self.sizes([int(number)]))
        return self.cast(Value(size.name, (), "int64"), dtype)

    def sizes(self, shape: Sizes) -> Value:
        """Return a shape as an int64 vector, in which the true batch size takes the place of `BATCH`."""
        if not any(map(grows, shape)):
            return self.ints(shape)
        batch = self.op("Shape", self._inputs.get("x") or self._inputs["activations"], end=1)
        factors = self.op("Where", self.constant([grows(size) for size in shape], bool), batch, self.ints(1))
        return self.op("Mul", factors, self.ints([size // BATCH if grows(size) else size for size in shape]))

    def cast(self, value: Value, dtype: str) -> Value:
        if value.dtype == dtype:
            return value
        return Value(self.op("Cast", value, to=onnx_type(dtype)).name, value.known_shape, dtype)

    def full(self, shape: Sizes, fill: float, dtype: str = "float32") -> Value:
        """Return a tensor of this shape that holds one value throughout."""
        return self.op("Expand", self.number(fill, dtype), self.sizes(shape)).shaped(shape)

    def reshape(self, value: Value, shape: Sizes) -> Value:
        """Reshape a value. A chain of reshapes becomes one node, or none."""
        source = self.unreshaped(value)
        for candidate in (value, source):
            if candidate.known_shape == tuple(shape):
                return candidate
        can_infer = sum(map(grows, shape)) == 1
        target = self.sizes([-1 if can_infer and grows(size) else size for size in shape])
        result = self.op("Reshape", source, target).shaped(shape)
        self._before_reshape[result.name] = source
        return result

    def transpose(self, value: Value, order: Sizes) -> Value:
        """Permute a value's axes. Two transposes become one, and moving axes of length 1 is a reshape."""
        shape = [value.shape[axis] for axis in order]
        moved = [axis for axis in order if value.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(value, shape)
        if value.name in self._before_transpose:
            source, earlier = self._before_transpose[value.name]
            return self.transpose(source, [earlier[axis] for axis in order])
        result = self.op("Transpose", value, perm=list(order)).shaped(shape)
        self._before_transpose[result.name] = value, order
        return result

    def unreshaped(self, value: Value) -> Value:
        """Return the value of which this is a reshape, or else the value itself."""
        return self._before_reshape.get(value.name, value)

    def producer(self, name: str, kind: str) -> onnx.NodeProto | None:
        """Find the node that gives a value, reshapes aside, if it is of this kind."""
        node = self._producers.get(self.unreshaped(Value(name)).name)
        return node if node and node.op_type == kind else None

    def untransposed(self, matrix: Value) -> tuple[Value, bool]:
        """Undo a matrix's transpose, and say whether it had one, since `Gemm` can transpose for free."""
        source, _ = self._before_transpose.get(matrix.name, (matrix, ()))
        return source, source is not matrix

    def pad(self, value: Value, before: Sizes, after: Sizes, fill: float = 0.0) -> Value:
        if not any((*before, *after)):
            return value
        padded = self.op("Pad", value, self.ints([*before, *after]), self.number(fill, value.dtype))
        return padded.shaped([sum(parts) for parts in zip(before, value.shape, after, strict=True)])

    def reduce(self, kind: str, value: Value, axes: Sizes, keep: bool = False) -> Value:
        return self.op(f"Reduce{kind}", value, self.ints(axes), keepdims=int(keep))

    def finish(self, name: str, outputs: Mapping[str, Value]) -> bytes:
        """Serialize the graph, with short names and without the nodes that no output needs."""
        names = {name: name for name in ("", *self._inputs)} | {value.name: name for name, value in outputs.items()}
        live = set(names)
        nodes = list[onnx.NodeProto]()
        for node in reversed(self._nodes.values()):
            if live.intersection(node.output):
                live.update(node.input)
                nodes.insert(0, node)
        constants = [constant for constant in self._constants.values() if constant.name in live]

        def short(old: str) -> str:
            return names.setdefault(old, f"{len(names):x}")

        for constant in constants:
            constant.name = short(constant.name)
        for node in nodes:
            while node.op_type in _OPTIONAL_OUTPUTS and len(node.output) > 1 and node.output[-1] not in live:
                del node.output[-1]
            node.input[:] = list(map(short, node.input))
            node.output[:] = list(map(short, node.output))
        graph = helper.make_graph(nodes, name, _declare(self._inputs), _declare(outputs), constants)
        model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)])
        return bytes(model.SerializeToString(deterministic=True))


def _declare(values: Mapping[str, Value]) -> list[onnx.ValueInfoProto]:
    """Describe a graph's inputs or outputs, with `N` for the batch axis."""
    return [
        helper.make_tensor_value_info(
            name, onnx_type(value.dtype), ["N" if size == BATCH else size for size in value.shape]
        )
        for name, value in values.items()
    ]
