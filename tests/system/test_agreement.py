"""One uncompressed round, on the virtual clock, over MQTT and in plain torch."""

import runpy
from contextlib import closing
from zlib import crc32

import numpy as np
import pytest
import torch
from torch import nn

from support.projects import TRAINED_ONLY, fleet
from tierfed.util.onnx_session import Session
from tierfed_broker.state.database import GatewayStore
from tierfed_emulator import emulate
from tierfed_emulator.splits import split

WIDTHS = {"large": 1.0, "medium": 0.5, "small": 0.25}
PINS = ["large", "large", "medium", "medium", "small"]
FLEET = fleet(*(f"board='pi4',tier='{tier}'" for tier in PINS))


def corner(tensor):
    return tuple(slice(length) for length in tensor.shape)


def submodel(build, width, weights):
    model = build(width)
    for name, parameter in model.named_parameters():
        parameter.data = weights[name][corner(parameter)].clone()
    for layer in model:
        if isinstance(layer, nn.Conv1d):
            layer.register_forward_hook(lambda _, __, output: output / width)
    return model


def batches(rows):
    parts = [rows[start : start + 32] for start in range(0, len(rows), 32)]
    return [*parts[:-2], np.concatenate(parts[-2:])] if len(parts[-1]) == 1 else parts


def torch_round(build, weights, shares, masks, by_samples):
    sums = {name: torch.zeros_like(tensor, dtype=torch.float64) for name, tensor in weights.items()}
    counts = {name: tensor.clone() for name, tensor in sums.items()}
    for index, (tier, share) in enumerate(zip(PINS, shares, strict=True)):
        model = submodel(build, WIDTHS[tier], weights)
        x = torch.tensor(share.x)
        y = torch.tensor(share.y)
        owned = torch.bincount(y, minlength=4) > 0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
        seed = np.random.SeedSequence([0, 0, crc32(f"pi4-{index}".encode())]).generate_state(1)[0]
        for rows in batches(np.random.default_rng(int(seed)).permutation(len(y))):
            optimizer.zero_grad()
            logits = model(x[rows])
            nn.functional.cross_entropy(logits.masked_fill(~owned, 0) if masks else logits, y[rows]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        for name, parameter in model.named_parameters():
            weight = torch.full_like(parameter, len(y) if by_samples else 1)
            if masks and name.startswith(f"{len(model) - 1}."):
                weight[~owned] = 0
            sums[name][corner(parameter)] += weight.double() * parameter.detach()
            counts[name][corner(parameter)] += weight
    return {name: torch.where(counts[name] > 0, sums[name] / counts[name], weights[name]).float() for name in sums}


def torch_calibrate(model, shares):
    """Give each norm the statistics of all that it sees when the devices' batches pass in training mode."""
    seen = {layer: [] for layer in model if isinstance(layer, nn.BatchNorm1d)}
    for layer in seen:
        layer.register_forward_pre_hook(lambda layer, inputs: seen[layer].append(inputs[0]))
    for index, share in shares:
        seed = int(np.random.SeedSequence([0, 1, crc32(f"pi4-{index}".encode())]).generate_state(1)[0])
        for rows in batches(np.random.default_rng([seed, 2]).permutation(len(share))[:512]):
            model(torch.tensor(share.x[rows]))
    for layer, inputs in seen.items():
        layer.running_var, layer.running_mean = torch.var_mean(torch.cat(inputs), (0, 2), correction=0)
    return model.eval()


@pytest.mark.parametrize(
    ("rule", "masks", "weighting"), [("labels:2", True, "equal"), ("dirichlet:0.5", False, "samples")]
)
def test_three_ways_to_run_a_round_agree(project, tmp_path, rule, masks, weighting):
    switches = [f"{key}={str(masks).lower()}" for key in ("train.masked_loss", "round.masked_rows")]
    plain = ("rounds=1", "round.devices=5", "compress.density=1", "compress.bits=32", "slicing.finish=0")
    bundle = project.bundle(
        FLEET, *plain, *TRAINED_ONLY, "train.lr=0.05", *switches, f"data.split={rule}", f"round.weighting={weighting}"
    )
    build = runpy.run_path(project.folder / "model.py")["build"]
    torch.manual_seed(0)
    first = {name: parameter.detach() for name, parameter in build(1.0).named_parameters()}
    shares = split(project.train, rule, 5, 0)
    merged = torch_round(build, first, shares, masks, weighting == "samples")
    expected = np.concatenate([merged[tensor.name].ravel() for tensor in project.model.tensors])
    assert np.abs(expected - bundle.weights["main"]).max() > 0.01

    for transport in ("virtual", "mqtt"):
        status = emulate(bundle.job, tmp_path / transport, bundle=bundle, transport=transport)
        assert len(status.history[0].devices) == 5
        with closing(GatewayStore(tmp_path / transport)) as store:
            np.testing.assert_allclose(store.load().weights, expected, atol=2e-6)
        for tier, width in WIDTHS.items():
            holders = [(index, share) for index, share in enumerate(shares) if WIDTHS[PINS[index]] >= width]
            with torch.no_grad():
                logits = torch_calibrate(submodel(build, width, merged), holders)(torch.tensor(project.test.x))
            released = Session((tmp_path / transport / f"models/{tier}.onnx").read_bytes())
            np.testing.assert_allclose(released.run({"x": project.test.x})[0], logits, atol=2e-5)
