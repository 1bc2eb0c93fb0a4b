"""An inference graph that also gives the range of each activation, from which int8 can be calibrated."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_SAME_RANGE = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Expand"}


def with_ranges(infer: bytes, in_float: Collection[str] = ()) -> tuple[bytes, int]:
    """Add `ranges [2, activations]` to a graph as its second output; return it and the number of activations.

    The tensors `in_float` are never quantized, and get no range.
    """
    model = onnx.load_from_string(infer)
    graph = model.graph
    nodes = []
    watched = _activations(model, in_float)
    extremes: dict[str, list[str]] = {"Min": [], "Max": []}

    def watch(name: str) -> None:
        nodes.append(helper.make_node("Reshape", [name, "flat"], [f"{name}f"]))
        for kind, found in extremes.items():
            found.append(f"{name}{kind}")
            nodes.append(helper.make_node(f"Reduce{kind}", [f"{name}f"], [f"{name}{kind}"]))

    watch("x")
    for node in graph.node:  # Each is reduced as soon as it exists, so that none is held for long.
        nodes.append(node)
        for name in node.output:
            if name in watched:
                watch(name)
    nodes.append(helper.make_node("Concat", extremes["Min"] + extremes["Max"], ["extremes"], axis=0))
    nodes.append(helper.make_node("Reshape", ["extremes", "rows"], ["ranges"]))
    shapes = [numpy_helper.from_array(np.array(shape), name) for name, shape in (("flat", [-1]), ("rows", [2, -1]))]
    count = len(extremes["Min"])
    outputs = [*graph.output, helper.make_tensor_value_info("ranges", TensorProto.FLOAT, [2, count])]
    graph.CopyFrom(helper.make_graph(nodes, "evaluate", graph.input, outputs, [*graph.initializer, *shapes]))
    return bytes(model.SerializeToString(deterministic=True)), count


def _activations(model: onnx.ModelProto, in_float: Collection[str]) -> set[str]:
    """Name the float tensors that depend on the values of `x`."""
    typed = onnx.shape_inference.infer_shapes(model).graph
    floats = {
        value.name
        for value in (*typed.value_info, *typed.output)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    from_input = {"x"}
    found = set()
    for node in model.graph.node:
        if node.op_type != "Shape" and from_input.intersection(node.input):
            from_input.update(node.output)
            if node.op_type not in _SAME_RANGE or node.input[0] in in_float:
                found.update(floats.intersection(node.output))
    return found.difference(in_float)
