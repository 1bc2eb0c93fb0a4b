"""Turning a tier's inference graph and its arrays into one ONNX file, in which each layer holds its own weights.

onnxruntime works out the constant parts, but holds about eight copies of what it is given. So it is given only the
smallest tensors. The others follow the file as they are, and a runtime folds them when it loads the file.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from tierfed.util.arrays import Floats
from tierfed.util.onnx_session import fold_constants

MOST_FOLDED = 1_000_000
"""The most values that onnxruntime is given."""


def folded(graph: bytes, given: Mapping[str, Floats]) -> tuple[onnx.ModelProto, dict[str, Floats]]:
    """Return a model whose only input is `x`, and the large tensors that it lacks as initializers."""
    model = onnx.load_from_string(graph)
    small, large = _by_size(_cut_into_tensors(model.graph, given))
    keep_only_x(model.graph)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in small.items())
    for name, array in large.items():
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape))
    with tempfile.TemporaryDirectory() as scratch:
        fold_constants(model.SerializeToString(), Path(scratch, "model.onnx"))
        result = onnx.load(Path(scratch, "model.onnx"))
    # onnxruntime lists every operator set that it knows, which other runtimes would refuse.
    del result.opset_import[:]
    result.opset_import.extend(model.opset_import)
    keep_only_x(result.graph)
    return result, large


def keep_only_x(graph: onnx.GraphProto) -> None:
    """Remove the graph's other inputs, whose place initializers take."""
    for entry in [entry for entry in graph.input if entry.name != "x"]:
        graph.input.remove(entry)


def _cut_into_tensors(graph: onnx.GraphProto, given: Mapping[str, Floats]) -> dict[str, Floats]:
    """Replace the nodes that only split and reshape the given arrays by views. Return the arrays that are then used."""
    arrays = dict(given)
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for node in list(graph.node):
        if node.op_type not in ("Split", "Reshape") or len(node.input) != 2:
            continue
        source, argument = node.input
        if source not in arrays or argument not in initializers:
            continue
        sizes = onnx.numpy_helper.to_array(initializers[argument])
        if node.op_type == "Split" and arrays[source].ndim == 1:
            arrays |= zip(node.output, np.split(arrays[source], np.cumsum(sizes)[:-1]), strict=True)
            graph.node.remove(node)
        elif node.op_type == "Reshape" and sizes.all():
            arrays[node.output[0]] = arrays[source].reshape(sizes)
            graph.node.remove(node)
    used = {name for node in graph.node for name in node.input}
    return {name: array for name, array in arrays.items() if name in used}


def _by_size(arrays: Mapping[str, Floats]) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """Part the smallest arrays, up to `MOST_FOLDED` values in all, from the others."""
    small: dict[str, Floats] = {}
    large: dict[str, Floats] = {}
    values = 0
    for name, array in sorted(arrays.items(), key=lambda item: item[1].size):
        values += array.size
        (small if values <= MOST_FOLDED else large)[name] = array
    return small, large
