"""Numerical proof that the graphs compute what the user's module does, and that the tiers nest."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from tierfed.card import Model
from tierfed.errors import UsageError
from tierfed.submodels.slices import coordinates
from tierfed.util.onnx_session import Session
from tierfed_export.model.functional import Network
from tierfed_export.model.layer_hooks import WEIGHTED, owner, title, watching
from tierfed_export.model.modes import Pass
from tierfed_export.model.objectives import Tensors
from tierfed_export.model.user_code import users_code
from tierfed_export.slicing.index_groups import Groups
from tierfed_export.verify.causes import find_cause

BATCHES = (5, 8)
TOLERANCE = 1e-3
# Rounding can tip a ReLU or a pooling window the other way, which moves a gradient by a whole term.
GRADIENT_TOLERANCE = 2e-2
# A wrong graph is wrong on every draw; a near tie is not.
DRAWS = 4
ROUNDING = 1e-5
"""The error that float32 gathers on its way through a deep model, as a share of a value."""


def probe_weights(network: Network) -> Tensor:
    """Return the first weights with noise added, so that a layer that starts at zero or one hides nothing.

    A frozen tensor with no negative value may be a variance, and gets none.
    """
    parts = []
    for tensor in network.module.parameters():
        part = tensor.detach().flatten()
        shake = 0.2 * (part.std(correction=0) or 1.0) * torch.randn_like(part)
        may_be_variance = not tensor.requires_grad and bool((part >= 0).all())
        parts.append(part + (shake.abs() if may_be_variance else shake))
    return torch.cat(parts)


def check_graph(network: Network, tier: str, name: str, graph: bytes, weights: Tensor) -> None:
    """Refuse a graph that does not give what torch does on random inputs, at two batch sizes."""
    load = cache(partial(Session, graph))
    for batch in BATCHES:
        if problem := on_every_draw(partial(_compare, network, name, load, weights, batch)):
            raise UsageError(
                find_cause(network, weights)
                or _too_sensitive(network, tier, name, weights)
                or f"the {name} graph of tier {tier!r} does not match the model: {problem}. Keep forward free of "
                "randomness, state and writes into a part of a tensor, and its values finite"
            )


def _too_sensitive(network: Network, tier: str, name: str, weights: Tensor) -> str | None:
    """Describe a model whose own results move beyond any tolerance when its weights move by a rounding error."""
    name = "train" if name == "train" else "infer"
    inputs = random_inputs(network, name, weights, BATCHES[0], 0)
    nudged = inputs | {"weights": weights * (1 + ROUNDING * torch.randn_like(weights))}
    with _eager():
        first, again, moved = (network.run(name, given) for given in (inputs, inputs, nudged))
    for key, values in first.items():
        if values.equal(again[key]) and values.isfinite().all() and not close(moved[key], values, GRADIENT_TOLERANCE):
            return (
                f"rounding alone changes the {key} of tier {tier!r}, so no two devices would agree on it. Look for "
                "huge factors, or for a deep stack of norms with a unit or two each, which a wider tier mends"
            )
    return None


def check_slicing(wide: Network, network: Network, model: Model, tier: str, groups: Groups, weights: Tensor) -> None:
    """Prove, on a random choice of units, that the card says where each unit's weights lie.

    The order of a group's units must make no difference, which holds even where units are normalised together or
    counted. Where they are not, the tier must also equal the widest with every other weight at zero.
    """
    wide = replace(wide, scaler={})
    network = replace(network, scaler={})

    def compare(draw: int) -> str | None:
        units = {name: torch.randperm(model.groups[name])[:count].numpy() for name, count in groups.units[tier].items()}
        kept = coordinates(model, {name: np.sort(chosen) for name, chosen in units.items()})
        equals = [(network, weights[coordinates(model, units)], "its units change places")]
        if groups.additive and len(kept) < len(weights):
            zeroed = torch.zeros_like(weights)
            zeroed[kept] = weights[kept]
            equals.insert(0, (wide, zeroed, "unused units are removed"))
        x = network.objective.samples(BATCHES[-1], draw)
        found, l2_norms = _observe(network, weights[kept], x)
        for other, its_weights, change in equals:
            expected, its_l2_norms = _observe(other, its_weights, x)
            if other is wide and not expected.isfinite().all():
                continue  # The model divides by weights that were zeroed, as weight norm does.
            if not close(found, expected, TOLERANCE):
                changed = (
                    f"the input of {title(name, network.module.get_submodule(name))}"
                    for (name, l2_norm), (_, its_l2_norm) in zip(l2_norms, its_l2_norms, strict=False)
                    if not close(l2_norm, its_l2_norm, TOLERANCE)
                )
                return f"{next(changed, 'the output')} changes when {change}"
        return None

    if not model.groups:
        return
    if problem := on_every_draw(compare):
        raise UsageError(
            f"tier {tier!r} is not a slice of the widest tier: {problem}. Before it, treat all units alike, "
            "and keep any table that has a value for each unit in a parameter or a persistent buffer"
        )


def on_every_draw(find_problem: Callable[[int], str | None]) -> str | None:
    """Return the last problem found if every random draw has one, and None as soon as a draw has none."""
    problem = None
    for draw in range(DRAWS):
        try:
            problem = find_problem(draw)
            if not problem:
                break
        except UsageError:  # Some draws are negative, which a model that looks its input up cannot take.
            if draw == DRAWS - 1:
                raise
    return problem


def _observe(network: Network, weights: Tensor, x: Tensor) -> tuple[Tensor, list[tuple[str, Tensor]]]:
    """Return the output, and the L2 norm of each weighted layer's output, to which zeroed units add nothing."""
    l2_norms = []

    def see(name: str, output: object) -> None:
        if isinstance(network.module.get_submodule(name), WEIGHTED) and isinstance(output, Tensor):
            l2_norms.append((name, output.norm()))

    with watching(network.module, see), _eager():
        return network.forward(network.unpack(weights), {"x": x}, Pass()), l2_norms


_eager = partial(users_code, "the model failed on random samples", "It must take any batch of model.input")


def _compare(
    network: Network, name: str, load: Callable[[], Session], weights: Tensor, batch: int, draw: int
) -> str | None:
    """Run a graph and torch on one random batch, and say how they differ, if they do."""
    if name == "evaluate":  # Its ranges are reductions of the same values.
        name = "infer"
    inputs = random_inputs(network, name, weights, batch, draw)
    with _eager():
        expected = network.run(name, inputs)
    try:
        results = load().run({key: tensor.numpy() for key, tensor in inputs.items()})
    except Exception as error:  # onnxruntime's errors share no base class.
        return f"onnxruntime cannot run it ({' '.join(str(error).split())[:300]})"
    for (key, wanted), found in zip(expected.items(), map(torch.tensor, results), strict=False):
        if not wanted.isfinite().all():
            return f"the model's own {key} is not finite on random samples"
        if key == "gradient":
            floor = 1e-4 * float(wanted.norm())
            found_parts = network.unpack(found)
            for tensor, part in reversed(network.unpack(wanted).items()):
                if not close(found_parts[tensor], part, GRADIENT_TOLERANCE, floor):
                    return f"the gradient differs at {owner(network.module, tensor)}"
        elif not close(found, wanted, TOLERANCE):
            return f"its {key} differs"
    return None


def close(found: Tensor, expected: Tensor, tolerance: float, floor: float = 0.0) -> bool:
    """Say whether the L2 norm of the difference is within `tolerance` of the expected tensor's, plus `floor`."""
    if found.shape != expected.shape:
        return False
    return bool((found - expected).double().norm() <= tolerance * expected.double().norm() + floor + 1e-7)


def random_inputs(network: Network, name: str, weights: Tensor, batch: int, draw: int) -> Tensors:
    """Draw the inputs of the graph of this name, around the given weights."""
    objective = network.objective
    inputs = {"weights": weights, "x": objective.samples(batch, draw), **network.constants}
    if name == "gradient":
        inputs["y"] = objective.targets("train", batch)["y"]
    if name in ("infer", "sums", "gradient") and network.norm_channels:
        with _eager():
            inputs |= network.run("norm", inputs | {"x": objective.samples(batch, draw)})
    if name in ("train", "distil"):
        inputs |= objective.targets(name, batch)
        for mask in network.dropouts:
            inputs[mask.input] = (torch.rand(batch, *mask.shape) >= mask.p) / (1 - mask.p)
    return inputs
