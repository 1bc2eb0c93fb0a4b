"""Writing each tier as an ONNX model that stands alone: unscaled data in, logits or predictions out."""

import json
from hashlib import file_digest
from pathlib import Path

import onnx
from msgspec.structs import replace

from tierfed.bundle import Bundle
from tierfed.card import MAIN, Blob, Tier
from tierfed.catalog import Catalog, ModelFile, Parts
from tierfed.compression.codec import FLOAT_BITS
from tierfed.compression.deflate import deflate
from tierfed.digests import describe
from tierfed.protocol.graph_check import as_initializers, with_constants
from tierfed.submodels import layer_table, slices
from tierfed.submodels.constants import as_it_travels, by_name, decode, table_weights
from tierfed.util.atomic_write import write_atomically
from tierfed.util.joined import Joined
from tierfed_broker.aggregation.broadcast import BroadcastWeights, named
from tierfed_broker.models.distribution import AvailableModels
from tierfed_broker.models.folding import folded, keep_only_x
from tierfed_broker.state.gateway_state import GatewayState


def write_models(bundle: Bundle, state: GatewayState, folder: Path) -> Catalog:
    """Write each tier's usable model into the folder, with a catalog of them.

    A tier with batch norm and no statistics is left out: its outputs would mean nothing.
    """
    files = []
    for name, tier in state.record.tiers.items():
        if tier.version or tier.promoted is not None:
            file = f"{name}.onnx"
            blob = _write(folder / file, standalone(bundle, state, name))
            files.append(
                ModelFile(
                    file=file,
                    tier=name,
                    format="onnx",
                    round=tier.version or 0,
                    digest=blob.digest,
                    size=blob.size,
                    score=tier.score,
                    held_back=state.record.held_back(name) if tier.promoted is None else None,
                )
            )
    catalog = Catalog(run=state.record.run, data=bundle.card.data, files=tuple(files))
    if files:
        catalog.save(folder)
    return catalog


def _write(path: Path, contents: bytes) -> Blob:
    """Write a file unless it is up to date, and describe it."""
    blob = describe(contents)
    if not (path.is_file() and _hash_of(path).startswith(blob.digest)):
        write_atomically(path, contents)
    return blob


def _hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def in_parts(available: AvailableModels, own: Catalog, bundle: Bundle, state: GatewayState) -> AvailableModels:
    """Replace the gateway's `own` files by ones that devices put together from the weights that they hold.

    Those keep the weights as one vector, and onnxruntime folds them into the layers when it loads the file.
    """
    model = bundle.card.models[MAIN]
    files = []
    blobs = dict(available.files)
    parts = {}
    for file in available.catalog.files:
        tier = model.tier(file.tier)
        if file in own.files and (tier.constants or bundle.job.compress.weight_bits < FLOAT_BITS):
            weights = BroadcastWeights(state.usable[file.tier].weights, slices.sizes(model, tier))
            start, values = as_initializers({"weights": weights.values})
            rest = _without_weights(bundle, state, tier) + start
            rest_blob, rest_bytes = named(deflate(rest))
            weights_blob, weights_bytes = weights.whole
            pieces = [rest, values]
            travelling = None
            if tier.constants:
                travelling, sent = as_it_travels(tier.constants, bundle.graphs[tier.constants.blob.digest])
                pieces += as_initializers(by_name(travelling, decode(travelling, sent)))
            contents = Joined(pieces)
            del blobs[file.digest]
            file = replace(file, digest=describe(contents).digest, size=len(contents))
            parts[file.digest] = Parts(
                rest=rest_blob, at=len(rest), weights=weights_blob, check=weights.check, constants=travelling
            )
            blobs |= {file.digest: contents, rest_blob.digest: rest_bytes, weights_blob.digest: weights_bytes}
        files.append(file)
    return AvailableModels(replace(available.catalog, files=tuple(files)), blobs, parts)


def for_tables(bundle: Bundle, state: GatewayState) -> dict[str, Joined]:
    """Return each tier's newest usable model as a blob for the C client, which runs layer tables."""
    blobs = {}
    model = bundle.card.models[MAIN]
    for tier in model.tiers:
        usable = state.usable.get(tier.name)
        if tier.table and usable:
            record = state.record.tiers[tier.name]
            contents = bundle.graphs[tier.table.blob.digest]
            weights = table_weights(model, tier, usable.weights, bundle.graphs)
            rounds = record.version or 0
            blobs[tier.name] = layer_table.model_blob(contents, rounds, usable.norm, weights, record.score.threshold)
    return blobs


def standalone(bundle: Bundle, state: GatewayState, tier: str) -> bytes:
    """Return a tier's usable model as an ONNX file, with its columns, labels and threshold as metadata."""
    own = bundle.card.models[MAIN].tier(tier)
    model, large = folded(
        bundle.graphs[own.graphs["infer"].digest], bundle.constants(own) | state.usable[tier].inputs()
    )
    return with_constants(_with_facts(model, bundle, state, tier), large)


def _without_weights(bundle: Bundle, state: GatewayState, tier: Tier) -> bytes:
    """Return a tier's file with its batch-norm statistics. Its weights and constants have yet to follow."""
    model = onnx.load_from_string(bundle.graphs[tier.graphs["infer"].digest])
    keep_only_x(model.graph)
    if (norm := state.usable[tier.name].norm) is not None:
        model.graph.initializer.append(onnx.numpy_helper.from_array(norm, "norm"))
    return _with_facts(model, bundle, state, tier.name)


def _with_facts(model: onnx.ModelProto, bundle: Bundle, state: GatewayState, tier: str) -> bytes:
    """Return the model's file, with its metadata."""
    record = state.record.tiers[tier]
    schema = bundle.card.data
    facts = {
        "columns": schema.columns,
        "labels": schema.labels,
        "round": record.version,
        "threshold": record.score.threshold,
    }
    onnx.helper.set_model_props(model, {name: json.dumps(fact) for name, fact in facts.items() if fact is not None})
    return bytes(model.SerializeToString(deterministic=True))
