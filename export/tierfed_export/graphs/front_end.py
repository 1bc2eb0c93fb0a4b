"""Finding a model's fixed front end in its graphs, and cutting them there, so that an agent runs it once a sample.

The front end is all that lies before the first weight that trains, so frozen layers are a part of it.
A tensor is known by a fingerprint of how it is computed, which is the same in every graph that has it.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import NodeProto, TensorProto, helper

from tierfed.card import BATCH, FRONT_END, FROZEN, FrontEnd, Tier, after_front_end, fixed_input
from tierfed.digests import describe, digest
from tierfed.training.feeds import changes_samples
from tierfed.util.arrays import Array, Floats
from tierfed.util.onnx_session import Session
from tierfed_export.model.objectives import Objective

LEAST_OPERATIONS = 16
"""For each value of a sample. Below this, computing the features is as quick as looking them up."""
LEAST_OPERATIONS_A_BYTE = 200
"""For frozen layers whose features are larger than the sample. Below this, an SD card is slower than the layers."""
_RECURRENCES = ("LSTM", "GRU", "RNN")
_PRODUCTS = ("Gemm", "MatMul", "Conv", "ConvTranspose", *_RECURRENCES)
_SAME_VALUES = ("Reshape", "Pad")
_PROBES = 3


class _Graph:
    """An ONNX graph, with a fingerprint for each tensor that depends on no input but `x` and `frozen` ones."""

    def __init__(self, contents: bytes, frozen: Collection[str] = ()) -> None:
        self.model = onnx.load_from_string(contents)
        graph = self.model.graph
        self.outputs = [output.name for output in graph.output]
        self.producers = {name: node for node in graph.node for name in node.output}
        self.fingerprints = {name: name for name in ("", "x", *frozen)}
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
        return self._with(self.needed(entry.name for entry in declared), [], declared)

    def onward_from(self, given: Mapping[str, str]) -> bytes:
        """Write the graph with further inputs, which `given` puts in the place of some tensors.

        It takes the batch's size from `batch`, so that it needs `x` only if it reads the samples' values.
        """
        nodes = [NodeProto.FromString(node.SerializeToString()) for node in self.needed(self.outputs, given)]
        for node in nodes:
            is_batch_size = node.op_type == "Shape" and node.input == ["x"]
            node.input[:] = [BATCH] if is_batch_size else [given.get(name, name) for name in node.input]
        nodes += [helper.make_node("Identity", [given[name]], [name]) for name in self.outputs if name in given]
        new_inputs = dict.fromkeys([*given.values(), BATCH])
        declared = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in new_inputs]
        return self._with(nodes, declared, list(self.model.graph.output))

    def _with(
        self, nodes: list[NodeProto], new_inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
    ) -> bytes:
        """Write a graph of these nodes, with only the inputs and constants that they use."""
        used = {name for node in nodes for name in node.input}
        inputs = [entry for entry in (*self.model.graph.input, *new_inputs) if entry.name in used]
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
    frozen: frozenset[str]
    """The inputs by which it takes frozen weights."""
    in_float: frozenset[str]
    """The tensors of the `infer` graph that lie before any weight, frozen or not. int8 leaves them in float."""
    sample_bytes: int

    def ends_in(self, graph: bytes) -> set[str]:
        """Name the tensors of a whole graph that are the front end's outputs."""
        return {name for name, found in _Graph(graph, self.frozen).fingerprints.items() if found in self.ends}

    def added_to(self, tier: Tier, blobs: Mapping[str, bytes]) -> tuple[Tier, dict[str, bytes]]:
        """Return the tier with the front end's graph and the rest of each other one, and those graphs by digest."""
        graphs = {}
        inputs = {fingerprint: fixed_input(place) for place, fingerprint in enumerate(self.ends)}
        # int8 needs the ranges within frozen layers, so those run whole on the few samples that ranges are taken of.
        for name in [name for name in tier.graphs if not (self.frozen and name == "evaluate")]:
            whole = _Graph(blobs[tier.graphs[name].digest], self.frozen)
            if given := {tensor: inputs[found] for tensor, found in whole.fingerprints.items() if found in inputs}:
                graphs[after_front_end(name)] = whole.onward_from(given)
        held = tier.constants.shapes if tier.constants else {}
        if not (graphs and self.frozen.issubset(held)):  # The first layers of a split tier may end within it.
            return replace(tier, front_end=None), {}
        # A batch's features lie in memory once more beside the graph's own copy, and its samples only if they are read.
        activation_bytes = tier.activation_bytes + self.costs.size
        if not self.costs.is_kept or any("x" in _inputs(rest) for rest in graphs.values()):
            activation_bytes += self.sample_bytes
        graphs[FRONT_END] = self.graph
        described = {name: describe(contents) for name, contents in graphs.items()}
        tier = replace(tier, activation_bytes=activation_bytes, graphs=tier.graphs | described)
        return tier, {described[name].digest: contents for name, contents in graphs.items()}


def find_front_end(
    infer: bytes, train: bytes, objective: Objective, constants: Mapping[str, Floats]
) -> FoundFrontEnd | None:
    """Find what both graphs compute from each sample alone, before any weight that trains.

    Frozen layers are left out if their features would cost more than they spare. Return None if too little remains.
    """
    frozen = {name: values for name, values in constants.items() if name.startswith(FROZEN)}
    weightless = _find(infer, train, objective, {})
    found = _find(infer, train, objective, frozen) if frozen else None
    if not (found and found.frozen):
        return weightless
    costs = found.costs
    if costs.size > found.sample_bytes and costs.operations < LEAST_OPERATIONS_A_BYTE * costs.size:
        return weightless
    return dataclasses.replace(found, in_float=weightless.in_float if weightless else frozenset())


def _find(infer: bytes, train: bytes, objective: Objective, frozen: Mapping[str, Floats]) -> FoundFrontEnd | None:
    """Find the front end that may take these frozen weights."""
    graph = _Graph(infer, frozen)
    in_training = set(_Graph(train, frozen).fingerprints.values())
    shared = {name for name in graph.from_x - {"x"} if graph.fingerprints[name] in in_training}
    if not any(graph.producers[name].op_type in _PRODUCTS for name in shared):
        return None
    x = objective.samples(_PROBES, 1).numpy().astype(np.float32)
    values, of_one_sample = _try_out(graph, shared, x, frozen)
    ends = _ends(graph, of_one_sample)
    nodes = graph.needed(ends)
    operations = sum(_operations(node, values) for node in nodes if node.output[0] in shared)
    if operations < LEAST_OPERATIONS * x[0].size:
        return None
    taken = frozenset(name for node in nodes for name in node.input if name in frozen)
    costs = FrontEnd(
        operations=operations,
        size=sum(values[name].nbytes for name in ends),
        is_kept=not changes_samples(objective.schema),
        has_weights=bool(taken),
        memory=_peak_bytes(nodes, {name: values[name].nbytes for name in graph.from_x if name in values}, ends),
    )
    fingerprints = tuple(graph.fingerprints[name] for name in ends)
    inner = frozenset(name for node in nodes for name in node.output).difference(ends)
    return FoundFrontEnd(_renumbered(graph.up_to(ends)), costs, fingerprints, taken, inner, x[0].nbytes)


def _inputs(contents: bytes) -> list[str]:
    return [entry.name for entry in onnx.load_from_string(contents).graph.input]


def _renumbered(contents: bytes) -> bytes:
    """Name a graph's tensors in the order of their use, so that tiers with one front end have the same file."""
    model = onnx.load_from_string(contents)
    graph = model.graph
    names = {name: name for name in ("", *_inputs(contents))}
    for node in graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [names.setdefault(name, f"{len(names):x}") for name in tensors]
    for entry in (*graph.initializer, *graph.output):
        entry.name = names[entry.name]
    graph.initializer.sort(key=lambda constant: constant.name)
    return bytes(model.SerializeToString(deterministic=True))


def _peak_bytes(nodes: Sequence[NodeProto], sizes: Mapping[str, int], ends: Collection[str]) -> int:
    """Return the most bytes that the tensors with these `sizes` take at one time, if each goes after its last use."""
    alive = set(ends)
    peak = 0
    for node in reversed(nodes):
        alive.update(node.input)
        peak = max(peak, sum(sizes.get(name, 0) for name in alive))
        alive.difference_update(node.output)
    return peak


def _try_out(
    graph: _Graph, tensors: Collection[str], x: Floats, frozen: Mapping[str, Floats]
) -> tuple[dict[str, Array], set[str]]:
    """Run the graph up to these tensors, on a batch and on each of its samples alone.

    Returns every value on the way for one sample, and the float tensors whose batch is their samples end to end.
    """
    nodes = graph.needed(sorted(tensors))
    names = sorted({name for node in nodes for name in (*node.input, *node.output) if name and name not in frozen})
    session = Session(graph.up_to(names)).given(frozen)
    together = dict(zip(names, session.run({"x": x}), strict=True))
    alone = [dict(zip(names, session.run({"x": sample[None]}), strict=True)) for sample in x]
    mixed: set[str] = set()
    for node in nodes:
        for name in graph.from_x.intersection(node.output):
            if mixed.intersection(node.input) or together[name].size != len(x) * alone[0][name].size:
                mixed.add(name)
    separate = {name for name in set(tensors) - mixed if _is_stack(together[name], [each[name] for each in alone])}
    return alone[0] | dict(frozen), separate


def _is_stack(whole: Array, parts: list[Array]) -> bool:
    """Say whether float values are these parts along the first axis, to rounding error."""
    if whole.dtype != np.float32 or not whole.ndim:
        return False
    joined = np.concatenate(parts)
    if whole.shape != joined.shape:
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
    if node.op_type in _RECURRENCES:
        steps = prod(left.shape[:2])
        return 2 * steps * (right.size + values[node.input[2]].size)
    if node.op_type == "ConvTranspose":
        return 2 * left.size * prod(right.shape[1:])
    if node.op_type == "Conv":
        terms = prod(right.shape[1:])
    elif node.op_type == "Gemm":
        terms = left.size // len(result)
    else:
        terms = left.shape[-1]
    return 2 * result.size * terms
