"""Making a new export read its inputs as the running job does, so that the trained weights keep their meaning.

Export infers the scaling and the categories from its data, and so finds others once that data has grown.
"""

import json
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from msgspec import structs

from tierfed.bundle import Bundle
from tierfed.card import FRONT, FROZEN, MAIN, Blob, Tier
from tierfed.data.labels import meaning
from tierfed.data.wording import toml_line
from tierfed.digests import describe
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.submodels import slices
from tierfed.submodels.layer_table import with_scaling
from tierfed.util.arrays import Array, Floats


def keeping_inputs(named: Bundle, running: Bundle) -> Bundle:
    """Return the named bundle with the scaling, the categories' codes and the constants of the running one."""
    graphs: dict[str, bytes] = {}
    models = {}
    schemas = {}
    for name, model in named.card.models.items():
        exported = named.card.schema(name)
        schemas[name] = _kept_schema(exported, running.card.schema(name))
        tiers = tuple(_rescaled_tier(tier, exported, schemas[name], named, graphs) for tier in model.tiers)
        before = running.card.models.get(name)
        kept = {tier.name: fixed_values(running, name, tier) for tier in before.tiers} if before else {}
        tiers = tuple(_with_kept_constants(tier, named, kept.get(tier.name, {}), graphs) for tier in tiers)
        ancestors = before.ancestors if before else ()
        models[name] = structs.replace(model, tiers=tiers, ancestors=ancestors, order=(before or model).order)
    of_groups = {name: schemas[name] for name in named.card.schemas}
    card = structs.replace(named.card, data=schemas[MAIN], models=models, schemas=of_groups)
    return replace(named, card=card, graphs=graphs)


def fixed_values(bundle: Bundle, name: str, tier: Tier) -> dict[str, Floats]:
    """Return a tier's constants, and under the same names any frozen tensors that lie in its vector."""
    name = MAIN if name == FRONT else name  # A front takes some of its whole tier's.
    model = bundle.card.models[name]
    tier = model.tier(tier.name)
    values = bundle.constants(tier)
    weights = slices.placement(model, tier).take(bundle.weights[name])
    for tensor, place in zip(model.tensors, slices.tensor_places(model, tier).values(), strict=True):
        if tensor.role == "frozen":
            values[FROZEN + tensor.name] = weights[place].reshape(slices.shape_in(tensor, tier))
    return values


def with_codes_in_order(schema: Schema) -> str:
    """Return what a job file says to give the categories these codes."""
    keys = {
        f"categories.{json.dumps(column, ensure_ascii=False)}": words for column, words in schema.categories.items()
    }
    return "; ".join(toml_line(key, words) for key, words in keys.items())


def _kept_schema(exported: Schema, running: Schema) -> Schema:
    """Give new words the codes after the old ones, and keep the scaling."""
    categories = {}
    for column, words in exported.categories.items():
        old = running.categories.get(column, ())
        known = set(map(meaning, old))
        categories[column] = (*old, *(word for word in words if meaning(word) not in known))
    schema = structs.replace(exported, categories=categories)
    if schema.codes and any(len(words) > len(exported.categories[column]) for column, words in categories.items()):
        raise _cannot_keep(
            with_codes_in_order(schema)
        )  # The new data lacks a word, and so the model has no room for it.
    if (exported.mean, exported.std) == (running.mean, running.std):
        return schema
    # What is usual is in scaled values. Without it, the gateway learns that from its fleet.
    return structs.replace(schema, mean=running.mean, std=running.std, usual=None)


def _with_kept_constants(tier: Tier, named: Bundle, kept: Mapping[str, Array], graphs: dict[str, bytes]) -> Tier:
    """Return the tier with the running job's value of each constant whose shape is as before.

    A new export may have ordered its units otherwise, or distilled other values. They are added to `graphs`.
    """
    if not tier.constants:
        return tier
    arrays = [
        kept[name] if name in kept and kept[name].shape == array.shape else array
        for name, array in named.constants(tier).items()
    ]
    contents = b"".join(array.tobytes() for array in arrays)
    blob = describe(contents)
    graphs[blob.digest] = contents
    return structs.replace(tier, constants=structs.replace(tier.constants, blob=blob))


def _rescaled_tier(tier: Tier, exported: Schema, kept: Schema, named: Bundle, graphs: dict[str, bytes]) -> Tier:
    """Return the tier with the kept scaling in its graphs and its layer table, and add those to `graphs`."""
    is_same = (exported.mean, exported.std) == (kept.mean, kept.std)

    def added(contents: bytes) -> Blob:
        blob = describe(contents)
        graphs[blob.digest] = contents
        return blob

    own = {name: named.graphs[blob.digest] for name, blob in tier.graphs.items()}
    blobs = {name: added(graph if is_same else _rescaled_graph(graph, exported, kept)) for name, graph in own.items()}
    table = tier.table
    if table:
        contents = named.graphs[table.blob.digest]
        table = structs.replace(table, blob=added(contents if is_same else _rescaled_table(contents, exported, kept)))
    return structs.replace(tier, graphs=blobs, table=table)


def _rescaled_graph(graph: bytes, exported: Schema, kept: Schema) -> bytes:
    """Replace the constants in the graph's `(x - mean) / std`. Other nodes may share them, so they get new names."""
    model = onnx.load_from_string(graph)
    constants = _constants(model.graph)
    value = "x"
    for operator, name, old, new in (("Sub", "mean", exported.mean, kept.mean), ("Div", "std", exported.std, kept.std)):
        for node in model.graph.node:
            if node.op_type != operator or node.input[0] != value or node.input[1] not in constants:
                continue
            constant = constants[node.input[1]]
            if np.array_equal(constant.ravel(), np.array(old, np.float32)) and len(new) in (1, len(old)):
                values = np.broadcast_to(np.array(new, np.float32), len(old)).reshape(constant.shape)
                model.graph.initializer.append(onnx.numpy_helper.from_array(values, f"kept {name}"))
                node.input[1] = f"kept {name}"
                value = node.output[0]
                break
    _drop_unused(model.graph)
    return bytes(model.SerializeToString(deterministic=True))


def _constants(graph: onnx.GraphProto) -> dict[str, Array]:
    """Return the graph's constants by name, with those that it only reshapes."""
    constants = {constant.name: onnx.numpy_helper.to_array(constant) for constant in graph.initializer}
    for node in graph.node:
        if node.op_type == "Reshape" and all(name in constants for name in node.input):
            constants[node.output[0]] = constants[node.input[0]].reshape(constants[node.input[1]])
    return constants


def _drop_unused(graph: onnx.GraphProto) -> None:
    """Remove the nodes and constants that no output needs, of which runtimes would warn."""
    used = {output.name for output in graph.output}
    for place, node in reversed(list(enumerate(graph.node))):
        if used.isdisjoint(node.output):
            del graph.node[place]
        else:
            used.update(node.input)
    for constant in [constant for constant in graph.initializer if constant.name not in used]:
        graph.initializer.remove(constant)


def _rescaled_table(table: bytes, exported: Schema, kept: Schema) -> bytes:
    """Replace the means and deviations that follow a layer table's stages."""
    old, new = (np.concatenate(np.broadcast_arrays(job.mean, job.std), dtype="<f4") for job in (exported, kept))
    if len(old) != len(new):
        raise cannot_keep_scaling(kept)
    return with_scaling(table, new.tobytes())


def cannot_keep_scaling(kept: Schema) -> UsageError:
    return _cannot_keep(f"mean = {list(kept.mean)}; std = {list(kept.std)}")


def _cannot_keep(lines: str) -> UsageError:
    return UsageError(
        f"the trained model needs its inputs as they were; put these lines under [data], and export again: {lines}"
    )
