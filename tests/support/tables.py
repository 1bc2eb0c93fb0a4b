"""Layer tables of small models, and the C trainer set beside torch on them."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from support.probe import KERNELS, probe
from tierfed.card import Tier
from tierfed.compression import codec
from tierfed.schema import Schema
from tierfed.submodels import layer_table
from tierfed.submodels.extraction import mix
from tierfed_export.layer_table import layers_of
from tierfed_export.model.objectives import choose_objective
from tierfed_export.model.preparing import prepare
from tierfed_export.model.settling import settle_objective

NOISE = 12345
BATCH = 5
CLASSES = 4


class Written(nn.Module):
    def __init__(self, forward, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.function = forward

    def forward(self, x):
        return self.function(x, *self.layers)


def head(features):
    return nn.Flatten(), nn.Linear(features, CLASSES)


def tabulated(layers, rate=1.0, settle=False, **keys):
    """The Scaler divides the first layer that has weights. To `settle` is to adapt the objective as export does."""
    schema = Schema(**{"task": "classification", "outputs": CLASSES} | keys)
    module = nn.Sequential(*layers)
    objective = settle_objective(module, None, schema, None) if settle else choose_objective(schema)
    schema = objective.schema
    network = prepare({"any": module}, objective)["any"]
    first = next(name for name, shape in network.shapes.items() if len(shape) > 1).removesuffix("weight")
    network = replace(network, scaler={name: rate for name in network.shapes if name.startswith(first)})
    sizes = dict.fromkeys(("activations", "train_operations", "infer_operations", "activation_bytes"), 1)
    counts = {"parameters": network.parameters, "norm_channels": network.norm_channels}
    tier = Tier(name="any", width=1, groups={}, graphs={}, **sizes, **counts)
    recorded = layers_of(network, ())
    contents = layer_table.encode(recorded, tier, schema)
    return network, recorded.stages, contents, layer_table.measure(contents, recorded, tier, schema)


class Tabulated:
    """A model with no batch norm, as a `ScriptedBoard` takes it."""

    def __init__(self, layers, **keys):
        self.network, _, self.table, measured = tabulated(layers, **keys)
        self.schema = self.network.schema
        self.weights = self.network.first_weights().numpy()
        sizes = dict.fromkeys(("activations", "train_operations", "infer_operations", "activation_bytes"), 1)
        counts = {"parameters": len(self.weights), "norm_channels": 0}
        self.tier = Tier(name="any", width=1, groups={}, graphs={}, table=measured, **sizes, **counts)

    def outputs(self, x):
        return self.network.run("infer", {"weights": torch.tensor(self.weights), "x": torch.tensor(x)})[
            "output"
        ].numpy()

    def update(self, board, kind="train", **fields):
        return self.decoded(board.work(self, kind, **fields)[1])

    def decoded(self, sections):
        return codec.decode(sections["update"], len(self.weights)).dense()


def dropout_masks(network, stages):
    dropping = [index for index, stage in enumerate(stages) if stage.dropout]
    for index, mask in zip(dropping, network.dropouts, strict=True):
        key = mix(NOISE ^ mix(np.array([index], np.uint32)))
        draws = mix(key + np.arange(BATCH * np.prod(mask.shape), dtype=np.uint32)) / 2**32
        yield mask.input, torch.tensor((draws >= mask.p) / (1 - mask.p)).float().view(BATCH, *mask.shape)


def compare(network, stages, contents, measured, x, y, labels=None, tolerance=1e-5):
    """Compare both sets of kernels. An autoencoder's `y` is its `x`, which the C client takes from the sample."""
    is_autoencoder = network.schema.task == "autoencoder"
    targets = np.zeros((BATCH, 1 + x[0].numel())) if is_autoencoder else y
    weights = (network.first_weights() + 0.1 * torch.randn(network.parameters)) * torch.randn(network.parameters).sign()
    for _, variance in network.stored_statistics:
        network.unpack(weights)[variance].abs_()
    mask = b"" if labels is None else np.packbits(labels).tobytes()
    inputs = {
        "weights": weights,
        "x": x,
        "y": y,
        "label_mask": torch.tensor(labels or [1] * network.schema.outputs).float(),
    }
    wanted = network.run("train", inputs | dict(dropout_masks(network, stages)))
    assert wanted["gradient"].abs().max() > 0.01
    with torch.no_grad():
        if network.norm_channels:
            inputs |= network.run("norm", inputs)
        wanted_outputs = network.run("infer", inputs)["output"].ravel()
    fixed = measured.fixed - 4 * layer_table.HISTOGRAM_FLOATS if is_autoencoder else measured.fixed
    for kernels, flags in KERNELS.items():
        *arrays, sizes, _ = probe("learn", (contents, weights, x, targets, mask, NOISE), flags=flags)
        loss, gradient, moments, outputs = (np.frombuffer(array, "<f4") for array in arrays)
        check = partial(np.testing.assert_allclose, err_msg=f"the {kernels} kernels")
        check(gradient, wanted["gradient"], rtol=0, atol=tolerance)
        check(loss, wanted["loss"], rtol=tolerance)
        if network.norm_channels:
            check(moments, inputs["norm"].ravel(), rtol=tolerance, atol=tolerance)
        check(outputs, wanted_outputs, rtol=tolerance, atol=tolerance)
        assert tuple(np.frombuffer(sizes, "<u4")) == (fixed, measured.each, measured.forward)
