"""FedGH at export: the graph that gives the features from which the gateway trains the shared head."""

from tierfed.card import Model
from tierfed.errors import UsageError
from tierfed.submodels import slices
from tierfed_export.graphs.emit import emit
from tierfed_export.graphs.trace import trace
from tierfed_export.model.functional import Network
from tierfed_export.model.objectives import OneLogit
from tierfed_export.model.split_halves import CutPoint, Features


def features_graph(model: Model, network: Network) -> bytes:
    """Write the graph from a tier's weights and samples to the input of its head.

    The gateway trains the head with arithmetic of its own, so the head must be one dense layer.
    """
    if isinstance(network.objective, OneLogit):
        raise UsageError("FedGH trains a head with a logit for each class; give the model's last layer two outputs")
    head = {tensor.name for tensor in slices.shared_tensors(model, "head")}
    layer = next(layer for layer in model.layers if head & set(layer.tensors))
    if layer.kind != "Linear" or layer != model.layers[-1] or head != set(layer.tensors):
        raise UsageError(f"FedGH needs a Linear as the model's last layer, and the head starts at {layer.name!r}")
    return emit(trace(Features.of(network, CutPoint(layer.name, ())), "features"), "features")
