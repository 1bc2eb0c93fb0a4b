"""Finding a model's fixed front end in its graphs, and cutting them there, so that an agent runs it once a sample.

A tensor is known by a fingerprint of how it is computed, which is the same in every graph that has it.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import NodeProto, TensorProto, helper

from tierfed.card import FRONT_END, FrontEnd, Tier, after_front_end, fixed_input
from tierfed.digests import describe, digest
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats
from tierfed.util.onnx_session import Session
from tierfed_export.model.objectives import Objective

LEAST_OPERATIONS = 16
"""For each value of a sample. Below this, computing the features is as quick as looking them up."""
_PRODUCTS = ("Gemm", "MatMul", "Conv")
_SAME_VALUES = ("Reshape", "Pad")
_PROBES = 3


class _Graph:
    """An ONNX graph, with a fingerprint for each tensor that depends on no input but `x`."""

    def __init__(self, contents: bytes) -> None:
        self.model = onnx.load_from_string(contents)
        graph = self.model.graph
        self.outputs = [output.name for output in graph.output]
        self.producers = {name: node for node in graph.node for name in node.output}
        self.fingerprints = {"": "", "x": "x"}
        self.from_x = {"x"}
        """Those of these tensors that depend on the values of `x`."""
        for constant in graph.initializer:
            self.fingerprints[constant.name] = digest(
                f"{constant.dims}{constant.data_type}".encode() + constant.raw_data
            )
        for node in graph.node:
            if all(name in self.fingerprints for name in node.input):
                recipe = f"{node.op_type}{node.attribute}{[self.fingerprints[name] for name in node.input]}"
                self.fingerprints |= {name: digest(f"{recipe}{at}".encode()) for at, name in enumerate(node.output)}
                if node.op_type != "Shape" and self.from_x.intersection(node.input):
                    self.from_x.update(node.output)

    def needed(self, outputs: Iterable[str], given: Collection[str] = ()) -> list[NodeProto]:
        """List the nodes that compute these outputs, in order, if some tensors are `given`."""
        wanted = set(outputs).difference(given)
        nodes = []
        for node in reversed(self.model.graph.node):
            if wanted.intersection(node.output):
                nodes.append(node)
                wanted.update(name for name in node.input if name not in given)
        return nodes[::-1]

    def up_to(self, outputs: Iterable[str]) -> bytes:
        """Write a graph from `x` to these tensors."""
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        inputs = [entry for entry in self.model.graph.input if entry.name == "x"]
        return self._with(self.needed(entry.name for entry in declared), inputs, declared)

    def onward_from(self, given: Mapping[str, str], new_inputs: Iterable[str]) -> bytes:
        """Write the graph with further inputs, which `given` puts in the place of some tensors."""
        nodes = [NodeProto.FromString(node.SerializeToString()) for node in self.needed(self.outputs, given)]
        for node in nodes:
            node.input[:] = [given.get(name, name) for name in node.input]
        declared = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in new_inputs]
        return self._with(nodes, [*self.model.graph.input, *declared], list(self.model.graph.output))

    def _with(
        self, nodes: list[NodeProto], inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
    ) -> bytes:
        used = {name for node in nodes for name in node.input}
        constants = [constant for constant in self.model.graph.initializer if constant.name in used]
        graph = helper.make_graph(nodes, self.model.graph.name, inputs, outputs, constants)
        model = helper.make_model(graph, ir_version=self.model.ir_version, opset_imports=self.model.opset_import)
        return bytes(model.SerializeToString(deterministic=True))


@dataclass(frozen=True)
class FoundFrontEnd:
    """A tier's fixed front end: its graph, its costs, and where it ends in the tier's other graphs."""

    graph: bytes
    costs: FrontEnd
    ends: tuple[str, ...]
    """The fingerprints of its outputs, in order."""
    inner: frozenset[str]
    """The tensors of the `infer` graph that lie within it."""
    sample_bytes: int

    def added_to(self, tier: Tier, blobs: Mapping[str, bytes]) -> tuple[Tier, dict[str, bytes]]:
        """Return the tier with the front end's graph and the rest of each other one, and those graphs by digest."""
        graphs = {FRONT_END: self.graph}
        inputs = {fingerprint: fixed_input(place) for place, fingerprint in enumerate(self.ends)}
        for name in [name for name in tier.graphs if name != "infer"]:  # No task runs `infer`.
            whole = _Graph(blobs[tier.graphs[name].digest])
            given = {tensor: inputs[found] for tensor, found in whole.fingerprints.items() if found in inputs}
            if given and given.keys().isdisjoint(whole.outputs):
                graphs[after_front_end(name)] = whole.onward_from(given, inputs.values())
        described = {name: describe(contents) for name, contents in graphs.items()}
        # A batch's samples stay in memory beside their features.
        activation_bytes = tier.activation_bytes + self.sample_bytes
        tier = replace(tier, activation_bytes=activation_bytes, graphs=tier.graphs | described)
        return tier, {described[name].digest: contents for name, contents in graphs.items()}


def find_front_end(infer: bytes, train: bytes, objective: Objective) -> FoundFrontEnd | None:
    """Find what both graphs compute from each sample alone, before any weight. Return None if that is too little."""
    graph = _Graph(infer)
    in_training = set(_Graph(train).fingerprints.values())
    shared = {name for name in graph.from_x - {"x"} if graph.fingerprints[name] in in_training}
    if not any(graph.producers[name].op_type in _PRODUCTS for name in shared):
        return None
    x = objective.samples(_PROBES, 1).numpy()
    values, of_one_sample = _try_out(graph, shared, x)
    ends = _ends(graph, of_one_sample)
    nodes = graph.needed(ends)
    operations = sum(_operations(node, values) for node in nodes if node.output[0] in shared)
    if operations < LEAST_OPERATIONS * x[0].size:
        return None
    size = sum(values[name].nbytes for name in ends)
    costs = FrontEnd(operations=operations, size=size, is_kept=not _changes_samples(objective.schema))
    fingerprints = tuple(graph.fingerprints[name] for name in ends)
    inner = frozenset(name for node in nodes for name in node.output).difference(ends)
    return FoundFrontEnd(_renumbered(graph.up_to(ends)), costs, fingerprints, inner, x[0].nbytes)


def _renumbered(contents: bytes) -> bytes:
    """Name a graph's tensors in the order of their use, so that tiers with one front end have the same file."""
    model = onnx.load_from_string(contents)
    graph = model.graph
    names = {"": "", "x": "x"}
    for node in graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [names.setdefault(name, f"{len(names):x}") for name in tensors]
    for entry in (*graph.initializer, *graph.output):
        entry.name = names[entry.name]
    graph.initializer.sort(key=lambda constant: constant.name)
    return bytes(model.SerializeToString(deterministic=True))


def _changes_samples(schema: Schema) -> bool:
    """Say whether training alters each sample anew, so that no features could be used twice."""
    return bool(schema.crop or schema.flip or schema.noise or schema.task == "masked-token")


def _try_out(graph: _Graph, tensors: Collection[str], x: Floats) -> tuple[dict[str, Array], set[str]]:
    """Run the graph up to these tensors, on a batch and on each of its samples alone.

    Returns every value on the way for one sample, and the float tensors whose batch is their samples end to end.
    """
    nodes = graph.needed(sorted(tensors))
    names = sorted({name for node in nodes for name in (*node.input, *node.output) if name})
    session = Session(graph.up_to(names))
    together = dict(zip(names, session.run({"x": x}), strict=True))
    alone = [dict(zip(names, session.run({"x": sample[None]}), strict=True)) for sample in x]
    mixed: set[str] = set()
    for node in nodes:
        for name in graph.from_x.intersection(node.output):
            if mixed.intersection(node.input) or together[name].size != len(x) * alone[0][name].size:
                mixed.add(name)
    separate = {name for name in set(tensors) - mixed if _is_stack(together[name], [each[name] for each in alone])}
    return alone[0], separate


def _is_stack(whole: Array, parts: list[Array]) -> bool:
    """Say whether float values are these parts along the first axis, to rounding error."""
    joined = np.concatenate(parts)
    if whole.dtype != np.float32 or whole.shape != joined.shape:
        return False
    return bool(np.linalg.norm(whole - joined) <= 1e-4 * np.linalg.norm(whole))


def _ends(graph: _Graph, candidates: Collection[str]) -> list[str]:
    """Walk back from the graph's outputs to the last candidates that have some product behind them."""
    costly: set[str] = set()
    for node in graph.model.graph.node:
        if node.op_type in _PRODUCTS or costly.intersection(node.input):
            costly.update(graph.from_x.intersection(node.output))
    costly.intersection_update(candidates)
    ends: dict[str, None] = {}
    for name in [name for node in graph.needed(graph.outputs, costly) for name in node.input if name in costly]:
        # Each graph reshapes and pads for its own purposes.
        while graph.producers[name].op_type in _SAME_VALUES and graph.producers[name].input[0] in costly:
            name = graph.producers[name].input[0]
        ends[name] = None
    return list(ends)


def _operations(node: NodeProto, values: Mapping[str, Array]) -> int:
    """Count two operations for each multiply-add of a product, as the tier's own costs do."""
    if node.op_type not in _PRODUCTS:
        return 0
    left, right, result = (values[name] for name in (*node.input[:2], node.output[0]))
    if node.op_type == "Conv":
        terms = prod(right.shape[1:])
    elif node.op_type == "Gemm":
        terms = left.size // len(result)
    else:
        terms = left.shape[-1]
    return 2 * result.size * terms
