"""The graphs against plain torch: real BatchNorm modules, the Scaler as hooks, and torch's own losses."""

import runpy

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from tierfed.card import MAIN, Dropout
from tierfed.protocol.graph_check import check_graph
from tierfed.submodels.slices import prefix
from tierfed.util.onnx_session import Session, fold_constants
from tierfed_export import export

SIGNALS = """
def build(w):
    a, b = ceil(8 * w), ceil(6 * w)
    return nn.Sequential(
        nn.Conv1d(2, a, 4, padding="same", dilation=3), nn.BatchNorm1d(a), nn.MaxPool1d(2), nn.ReLU(True),
        nn.Conv1d(a, b, 3, stride=2, padding=3, bias=False), nn.GELU(), nn.AvgPool1d(3, 2, 1),
        nn.MaxPool1d(3, 1, 1), nn.Flatten(), nn.Linear(b * 5, a), nn.BatchNorm1d(a, affine=False),
        nn.SiLU(inplace=True), nn.Linear(a, 3),
    )
"""
IMAGES = """
def build(w):
    a, b = ceil(4 * w), ceil(8 * w)
    return nn.Sequential(
        nn.Conv2d(2, a, (3, 2), stride=(1, 2), padding=1), nn.BatchNorm2d(a), nn.ReLU6(),
        nn.MaxPool2d(3, 2, ceil_mode=True), nn.Conv2d(a, b, 3, padding="same"), nn.Hardswish(),
        nn.AvgPool2d(2, ceil_mode=True), nn.AdaptiveMaxPool2d((3, 2)), nn.ELU(), nn.AdaptiveAvgPool2d(2),
        nn.Flatten(), nn.Linear(b * 4, 3),
    )
"""
RESIDUAL = """
class build(nn.Module):
    def __init__(self, w):
        super().__init__()
        c = ceil(4 * w) * 2
        self.head = nn.Linear(2 * c, 3)
        self.stem = nn.Conv2d(2, c, 3, padding=1)
        self.depthwise = nn.Conv2d(c, 2 * c, 3, padding=1, groups=c)
        self.mix = nn.Conv2d(2 * c, c, 1)
        self.grouped = nn.Conv2d(c, c, 2, stride=2)

    def forward(self, x):
        x = F.leaky_relu(self.stem(x))
        y = self.mix(torch.tanh(self.depthwise(x)))
        y += x
        y = self.grouped(F.max_pool2d(y, 2)).flatten(2)
        return self.head(torch.cat([y.mean(-1), y.max(dim=2).values], 1))
"""
STEPS = """
class build(nn.Module):
    def __init__(self, w):
        super().__init__()
        h = ceil(4 * w)
        self.each = nn.Linear(2, 2 * h)
        self.grouped = nn.Conv1d(2 * h, 2 * h, 3, groups=2)
        self.pool = nn.AdaptiveMaxPool1d(3)
        self.hidden = nn.Linear(6 * h, h)
        self.head = nn.Linear(h, 3)

    def forward(self, x):
        x = F.relu(self.each(x.permute(0, 2, 1)), inplace=True)[:, 1:].transpose(1, 2)
        x = self.pool(self.grouped(x)).permute(0, 2, 1)
        return self.head(torch.sigmoid(self.hidden(x.reshape(x.size(0), -1))))
"""


def reference(job, tier, weights):
    build = runpy.run_path(job.folder / "model.py")["build"]
    module = build(tier.width)
    widest = build(max(job.tiers.values()))
    nn.utils.vector_to_parameters(torch.tensor(weights), module.parameters())
    rate = tier.width / max(job.tiers.values())
    for layer, wide in zip(module.modules(), widest.modules(), strict=True):
        weighted = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)
        if job.model.scaler and weighted and len(layer.weight) != len(wide.weight):
            layer.register_forward_hook(lambda _, __, output: output / rate)
    return module


def assert_gradient(found, loss, module):
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(module.parameters()))])
    np.testing.assert_allclose(found[0], loss.item(), rtol=1e-4)
    np.testing.assert_allclose(found[1], gradient, atol=2e-4 * gradient.abs().max().item())


def tiers_of(bundle):
    model = bundle.card.models[MAIN]
    return [(tier, bundle.weights[MAIN][prefix(model, tier)]) for tier in model.tiers]


@pytest.mark.parametrize(
    ("pool", "shape"),
    [("MaxPool1d(4)", [2, 11]), ("MaxPool2d(2)", [2, 5, 7]), ("MaxPool2d(2, 3, 1, ceil_mode=True)", [2, 4, 6])],
)
def test_pooling_that_leaves_positions_out_has_torchs_gradient(make_job, pool, shape):
    code = f"""
    def build(w):
        layers = nn.Sequential(nn.Conv{len(shape) - 1}d(2, 3, 1), nn.ReLU(), nn.{pool}, nn.Flatten())
        return layers.append(nn.Linear(layers(torch.zeros(1, *{shape})).shape[1], 3))
    """
    job = make_job(code, input=shape, tiers={"only": 1.0})
    bundle = export(job)
    ((tier, weights),) = tiers_of(bundle)
    torch.manual_seed(0)
    module = reference(job, tier, weights)
    x = torch.randn(3, *shape)
    y = torch.arange(3)
    inputs = {"weights": weights, "x": x.numpy(), "y": y.numpy(), "label_mask": np.ones(3, np.float32)}
    onnx.checker.check_model(bundle.graph(tier, "train"), full_check=True)
    assert_gradient(Session(bundle.graph(tier, "train")).run(inputs), functional.cross_entropy(module(x), y), module)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("code", "shape"),
    [(SIGNALS, [2, 31]), (IMAGES, [2, 14, 17]), (RESIDUAL, [2, 9, 9]), (STEPS, [2, 10])],
    ids=["signals", "images", "residual", "steps"],
)
def test_every_graph_matches_torch(make_job, code, shape):
    mean = [1.0, -2.0]
    std = [2.0, 0.5]
    job = make_job(code, input=shape, tiers={"small": 0.25, "large": 1.0}, data={"mean": mean, "std": std})
    bundle = export(job)
    torch.manual_seed(1)
    scaled = torch.randn(11, *shape)
    y = torch.randint(3, (11,))
    mask = torch.tensor([1.0, 0.0, 1.0])
    x = (scaled.transpose(1, -1) * torch.tensor(std) + torch.tensor(mean)).transpose(1, -1).contiguous()
    x[0, 1] = torch.nan  # A whole missing channel, which also makes exact ties likely.
    scaled[0, 1] = 0
    for tier, weights in tiers_of(bundle):
        for name in tier.graphs:
            onnx.checker.check_model(bundle.graph(tier, name), full_check=True)
            check_graph(bundle.graph(tier, name))
        module = reference(job, tier, weights)
        norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]
        seen = {}
        for norm in norms:
            norm.register_forward_pre_hook(lambda norm, args, seen=seen: seen.update({norm: args[0].detach()}))
        inputs = {"weights": weights, "x": x.numpy()}
        found = Session(bundle.graph(tier, "train")).run(inputs | {"y": y.numpy(), "label_mask": mask.numpy()})
        assert_gradient(found, functional.cross_entropy(module(scaled) * mask, y), module)

        assert ("norm" in tier.graphs) == bool(norms)
        if norms:
            for norm in norms:
                channels = seen[norm].transpose(0, 1).flatten(1)
                norm.running_var, norm.running_mean = torch.var_mean(channels, 1, correction=0)
            expected = torch.cat([torch.stack([norm.running_mean, norm.running_var]) for norm in norms], 1)
            (inputs["norm"],) = Session(bundle.graph(tier, "norm")).run(inputs)
            np.testing.assert_allclose(inputs["norm"], expected, rtol=1e-3, atol=1e-5)
        for batch in (1, 11):
            (output,) = Session(bundle.graph(tier, "infer")).run(inputs | {"x": x[:batch].numpy()})
            np.testing.assert_allclose(output, module.eval()(scaled[:batch]).detach(), rtol=1e-3, atol=1e-4)


def test_regression_learns_scaled_targets_and_answers_in_their_units(make_job):
    code = """
    def build(w):
        return nn.Sequential(nn.Linear(4, int(8 * w)), nn.Tanh(), nn.Linear(int(8 * w), 1), nn.Flatten(0))
    """
    job = make_job(code, task="regression", scaler=False, data={"target_mean": 50, "target_std": 10})
    bundle = export(job)
    assert all(tensor.label_axis is None for tensor in bundle.card.models[MAIN].tensors)
    x = torch.randn(6, 4)
    y = 50 + 10 * torch.randn(6, 1)
    tier, weights = tiers_of(bundle)[1]
    module = reference(job, tier, weights)
    inputs = {"weights": weights, "x": x.numpy()}
    found = Session(bundle.graph(tier, "train")).run(inputs | {"y": y.numpy()})
    assert_gradient(found, functional.mse_loss(module(x), (y[:, 0] - 50) / 10), module)
    (output,) = Session(bundle.graph(tier, "infer")).run(inputs)
    np.testing.assert_allclose(output, module(x).detach()[:, None] * 10 + 50, rtol=1e-5)


def test_dropout_masks_are_inputs_of_the_training_graph_only(make_job):
    code = """
    class build(nn.Module):
        def __init__(self, w):
            super().__init__()
            self.conv, self.head = nn.Conv2d(1, 4, 3), nn.Linear(16, 3)
            self.planes, self.rows, self.off = nn.Dropout2d(0.25), nn.Dropout1d(0.2), nn.Dropout(0.0)

        def forward(self, x):
            x = self.rows(self.planes(self.conv(x)).flatten(2))
            return self.head(self.off(F.dropout(x.flatten(1), 0.5)))
    """
    job = make_job(code, input=[1, 4, 4], tiers={"only": 1.0})
    bundle = export(job)
    ((tier, weights),) = tiers_of(bundle)
    assert tier.dropouts == (
        Dropout(input="dropout0", shape=(4, 1, 1), p=0.25),
        Dropout(input="dropout1", shape=(4, 1), p=0.2),
        Dropout(input="dropout2", shape=(16,), p=0.5),
    )
    module = reference(job, tier, weights)
    x = torch.randn(6, 1, 4, 4)
    y = torch.randint(3, (6,))
    masks = {each.input: (torch.rand(6, *each.shape) >= each.p) / (1 - each.p) for each in tier.dropouts}
    inputs = {"weights": weights, "x": x.numpy()}
    extra = {name: mask.numpy() for name, mask in masks.items()} | {"label_mask": np.ones(3, np.float32)}
    found = Session(bundle.graph(tier, "train")).run(inputs | extra | {"y": y.numpy()})
    hidden = ((module.conv(x) * masks["dropout0"]).flatten(2) * masks["dropout1"]).flatten(1)
    assert_gradient(found, functional.cross_entropy(module.head(hidden * masks["dropout2"]), y), module)
    (output,) = Session(bundle.graph(tier, "infer")).run(inputs)
    np.testing.assert_allclose(output, module.head(module.conv(x).flatten(1)).detach(), atol=1e-5)


def test_an_inference_graph_folds_to_conventional_layers(make_job, tmp_path):
    code = """
    def build(w):
        c = int(8 * w)
        return nn.Sequential(
            nn.Conv1d(2, c, 3), nn.BatchNorm1d(c), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(4 * c, 3)
        )
    """
    bundle = export(make_job(code, input=[2, 10]))
    tier, weights = tiers_of(bundle)[1]
    model = onnx.load_from_string(bundle.graph(tier, "infer"))
    del model.graph.input[:2]
    for name, array in (("weights", weights), ("norm", np.ones((2, tier.norm_channels), np.float32))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    fold_constants(model.SerializeToString(), tmp_path / "folded.onnx")
    kinds = [node.op_type for node in onnx.load(tmp_path / "folded.onnx").graph.node]
    assert kinds == ["IsNaN", "Where", "Conv", "Relu", "MaxPool", "Reshape", "Gemm"]
