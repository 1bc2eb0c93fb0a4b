"""Writing a model's tiers: their graphs, constants and layer tables, each checked against the user's module."""

from collections.abc import Callable
from itertools import compress

import msgspec
import numpy as np
import torch
from torch import Tensor

from tierfed.card import FRONT, MAIN, Blob, Model, Tier
from tierfed.compression.codec import FLOAT_BITS
from tierfed.digests import describe
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.submodels.slices import coordinates, prefix, shared_tensors
from tierfed.util.arrays import Floats
from tierfed_export.graphs import costs
from tierfed_export.graphs.activation_ranges import with_ranges
from tierfed_export.graphs.emit import emit
from tierfed_export.graphs.front_end import FoundFrontEnd, find_front_end
from tierfed_export.graphs.trace import trace
from tierfed_export.layer_table import NoTable, with_table
from tierfed_export.methods.fedgh import features_graph
from tierfed_export.methods.split import with_split
from tierfed_export.model.frozen.constants import outside_the_vector, packed, with_constants
from tierfed_export.model.functional import Network
from tierfed_export.model.objectives import Tensors
from tierfed_export.model.passes import Passes, find_norms
from tierfed_export.slicing.index_groups import Groups
from tierfed_export.verify.graphs import check_graph, check_slicing
from tierfed_export.verify.rounding import rounded_if_harmless


class TierWriter:
    """Writes the tiers of one model, and collects the blobs that the card names."""

    def __init__(
        self, job: Job, widest: Network, whole: Model, groups: Groups, head: str | None, probe: Tensor
    ) -> None:
        """`whole` describes all the widest tier's tensors, and `probe` has the values with which they are checked."""
        self._job = job
        self._widest = widest
        self._whole = whole
        self._groups = groups
        self._head = head
        self._probe = probe
        self._first = widest.first_weights()
        self._outside = outside_the_vector(whole, job)
        is_inside = [tensor.name not in self._outside for tensor in whole.tensors]
        self._in_vector = np.repeat(is_inside, [tensor.size for tensor in whole.tensors])
        self._model = msgspec.structs.replace(whole, tensors=tuple(compress(whole.tensors, is_inside)))
        self._networks: dict[str, Network] = {}
        self._front_ends: dict[str, FoundFrontEnd | None] = {}
        self.blobs: dict[str, bytes] = {}
        """Graphs, constants and layer tables, by digest."""

    @property
    def first_weights(self) -> Floats:
        """The vector from which training starts."""
        weights: Floats = self._first.numpy()[self._in_vector]
        return weights

    def add(self, name: str, whole_network: Network, own: Tensors) -> None:
        """Write and check the next narrower tier. It starts with its `own` tensors in place of their slices."""
        units = {group: np.arange(count) for group, count in self._groups.units[name].items()}
        network = with_constants(whole_network, self._first[coordinates(self._whole, units)], self._outside, own)
        self._networks[name] = network
        tier, graphs = self._traced(name, network)
        weights = self._probe_of(tier)
        for graph, contents in graphs.items():
            check_graph(network, name, graph, contents, weights)
        check_slicing(self._widest, whole_network, self._whole, name, self._groups, self._probe)

        if constants := tier.constants:
            self.blobs[constants.blob.digest] = packed(network)
            if self._job.compress.weight_bits < FLOAT_BITS:
                constants = rounded_if_harmless(constants, network, graphs["infer"], weights)
            tier = msgspec.structs.replace(tier, constants=constants)
        if not self._job.is_personal:
            passes = Passes.of(network, self._head)
            graphs |= _checked_passes(passes, name, weights)
            tier = msgspec.structs.replace(tier, norms=find_norms(passes))
        if self._job.personal.merge == "fedgh":
            graphs["features"] = features_graph(self._model, network)
        tier = msgspec.structs.replace(tier, graphs={graph: self._keep(contents) for graph, contents in graphs.items()})
        self._model = msgspec.structs.replace(self._model, tiers=(*self._model.tiers, tier))

    def finish(self, report: Callable[[str], None]) -> dict[str, Model]:
        """Return the card's models by name: the model with its tiers, and under split learning its first layers."""
        job = self._job
        model = self._with_tables(self._model)
        models = {MAIN: model}
        if job.is_personal and job.personal.share != "none" and not shared_tensors(model, job.personal.share):
            raise UsageError(f'personal.share is "{job.personal.share}", and the model has no such layer that learns')
        if job.split.wanted:
            tier = model.tier(job.split.tier) if job.split.tier else model.tiers[-1]
            network = self._networks[tier.name]
            models[MAIN], models[FRONT], halves = with_split(job, model, network, tier, self._probe_of(tier), report)
            self.blobs |= halves
        return {name: self._with_front_ends(uncut) for name, uncut in models.items()}

    def _keep(self, contents: bytes) -> Blob:
        blob = describe(contents)
        self.blobs[blob.digest] = contents
        return blob

    def _probe_of(self, tier: Tier) -> Tensor:
        return self._probe[self._in_vector][prefix(self._model, tier)]

    def _traced(self, name: str, network: Network) -> tuple[Tier, dict[str, bytes]]:
        """Trace a tier's network, and return its entry for the card and its ONNX graphs by name."""
        traces = {graph: trace(network, graph) for graph in network.graphs}
        graphs = {graph: emit(traced, graph) for graph, traced in traces.items()}
        constants = {name: tensor.numpy() for name, tensor in network.constants.items()}
        front_end = find_front_end(graphs["infer"], graphs["train"], network.objective, constants)
        self._front_ends[name] = front_end
        graphs["evaluate"], activations = with_ranges(graphs["infer"], front_end.in_float if front_end else ())
        tier = costs.tier(network, name, self._job.tiers[name], traces, front_end.costs if front_end else None)
        given = front_end.ends_in(graphs["train"]) if front_end else ()
        step_bytes = costs.step_bytes(network, graphs["train"], given)
        units = self._groups.units[name]
        return msgspec.structs.replace(tier, groups=units, activations=activations, step_bytes=step_bytes), graphs

    def _with_tables(self, model: Model) -> Model:
        """Give each tier its layer table for the C client. If that cannot run the model, `no_table` says why."""
        labelled = {tensor.name for tensor in model.tensors if tensor.label_axis is not None}
        try:
            written = [with_table(tier, self._networks[tier.name], labelled) for tier in model.tiers]
        except NoTable as error:
            return msgspec.structs.replace(model, no_table=str(error))
        for _, table in written:
            self._keep(table)
        return msgspec.structs.replace(model, tiers=tuple(tier for tier, _ in written))

    def _with_front_ends(self, model: Model) -> Model:
        """Cut the graphs of each tier that has a fixed front end."""
        tiers = []
        for tier in model.tiers:
            if front_end := self._front_ends[tier.name]:
                tier, graphs = front_end.added_to(tier, self.blobs)
                self.blobs |= graphs
            tiers.append(tier)
        return msgspec.structs.replace(model, tiers=tuple(tiers))


def _checked_passes(network: Passes, tier: str, weights: Tensor) -> dict[str, bytes]:
    """Write and check the graphs that run with the fleet's batch-norm statistics."""
    graphs = {name: emit(trace(network, name), name) for name in network.graphs}
    with torch.random.fork_rng(devices=[]):
        for name, contents in graphs.items():
            check_graph(network, tier, name, contents, weights)
    return graphs
