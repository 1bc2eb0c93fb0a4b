"""An exported bundle's widest tier: its graphs run at its first weights, and the user's own module with those."""

import numpy as np
import torch

from tierfed.card import MAIN
from tierfed.util.onnx_session import Session
from tierfed_export.model import user_code
from tierfed_export.model.instantiate import construct


def run_graph(bundle, name, weights=None, **inputs):
    tier = bundle.card.models[MAIN].tiers[0]
    weights = bundle.weights[MAIN] if weights is None else weights
    return Session(bundle.graph(tier, name)).run({"weights": weights} | inputs)


def own_module(bundle):
    with user_code.load(bundle.job, bundle.card.data) as code:
        module = construct(code, bundle.job, bundle.card.models[MAIN].tiers[0].name)
    torch.nn.utils.vector_to_parameters(torch.tensor(bundle.weights[MAIN]), module.parameters())
    return module


def assert_trains_as(bundle, reference, x, y, **inputs):
    """`reference` takes what the user's module makes of `x`, and `y`, and gives the loss."""
    loss, gradient, _ = run_graph(bundle, "train", x=x, y=y, **inputs)
    module = own_module(bundle)
    expected = reference(module(torch.tensor(x)), torch.tensor(y))
    parts = torch.autograd.grad(expected, list(module.parameters()))
    np.testing.assert_allclose(loss, expected.item(), rtol=1e-4)
    np.testing.assert_allclose(gradient, torch.cat([part.flatten() for part in parts]), rtol=1e-3, atol=1e-6)
