"""Building the user's model at each tier's width, and refusing early what cannot be exported."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import nn

from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed_export.model.frozen.parameters import freeze
from tierfed_export.model.layer_hooks import BATCH_NORM, holder, title
from tierfed_export.model.places import built_at, noting_lines
from tierfed_export.model.user_code import Source, users_code
from tierfed_export.model.weight_norm import has_spectral_norm

_ALTERNATIVES: dict[tuple[type, ...], str] = {
    (nn.EmbeddingBag,): "use Embedding, and take the mean or sum of its output",
    (nn.Conv3d, nn.ConvTranspose3d): "use Conv1d or Conv2d",
    (nn.LocalResponseNorm,): "use BatchNorm or GroupNorm",
    (nn.Bilinear,): "multiply the outputs of two Linear layers",
    (nn.RReLU,): "use LeakyReLU or PReLU",
    (nn.AlphaDropout, nn.FeatureAlphaDropout): "use Dropout",
    (nn.modules.lazy.LazyModuleMixin,): "use the ordinary layer, and give it its input size",
    (torch.jit.ScriptModule,): "return the module without scripting it",
}
_OPTIONS: tuple[tuple[Any, str, object], ...] = (
    (nn.Embedding, "max_norm", None),
    (nn.Embedding, "scale_grad_by_freq", False),
    (nn.Embedding, "sparse", False),
    (nn.LSTM, "proj_size", 0),
    (nn.InstanceNorm1d | nn.InstanceNorm2d, "track_running_stats", False),
)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed every global generator that `build` might draw from, and put them back afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def takes_width(source: Source, job: Job) -> bool:
    """Say whether the first parameter of `build` is a width.

    It is one if it has no default, a default of 1.0, or "width" in its name, and `model.args` does not set it.
    """
    first = next(iter(signature(source.build).parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return False
    full = isinstance(first.default, float) and first.default == 1
    return first.name not in job.model.args and (first.default is first.empty or full or "width" in first.name)


def settle_tiers(source: Source, job: Job) -> Job:
    """Return the job with its true tiers. A `build` with no width has only the first, unless the job asks for more."""
    name, width = next(iter(job.tiers.items()))
    if len(job.tiers) == 1 or job.asks_for_tiers or takes_width(source, job):
        return job
    return job.model_copy(update={"tiers": {name: width}})


def construct(source: Source, job: Job, tier: str) -> nn.Module:
    """Build the user's module for a tier, just as `build` returns it."""
    widths = [job.tiers[tier]] if takes_width(source, job) else []
    call = f"{job.model.build} at width {widths[0]:g} (tier {tier!r})" if widths else job.model.build
    fix = "It must take the width, if any, then the keys of model.args, and return a torch.nn.Module"
    with seeded(job.seed), warnings.catch_warnings(), noting_lines(), users_code(f"{call} failed", fix):
        warnings.filterwarnings("ignore", "Initializing zero-element tensors|enable_nested_tensor is True")
        module = source.build(*widths, **job.model.args)
    if not isinstance(module, nn.Module):
        raise UsageError(f"{call} returned {type(module).__name__}; return a torch.nn.Module")
    if not list(module.parameters()):
        raise UsageError(f"{call} has no parameters; keep its layers in attributes or an nn.ModuleList")
    return module


def build_modules(source: Source, job: Job) -> dict[str, nn.Module]:
    """Build each tier's module with its frozen parameters marked, widest first."""
    modules = {tier: _build(source, job, tier) for tier in sorted(job.tiers, key=lambda tier: -job.tiers[tier])}
    _buffers_to_parameters(list(modules.values()))
    for module in modules.values():
        freeze(module, job.model.freeze)
    return modules


def _buffers_to_parameters(modules: list[nn.Module]) -> None:
    """Turn each float buffer whose shape follows the width into a frozen parameter.

    A table such as sinusoidal positions must be sliced from the widest tier's, like any weight.
    """
    widest = modules[0]
    states = [module.state_dict(keep_vars=True) for module in modules]
    for name, tensor in states[0].items():
        if name.endswith(("running_mean", "running_var")) and isinstance(holder(widest, name), BATCH_NORM):
            continue  # These become weights only if the norm is frozen.
        follows_width = len({state[name].shape for state in states if name in state}) > 1
        if follows_width and not isinstance(tensor, nn.Parameter) and tensor.dtype == torch.float32:
            for module, state in zip(modules, states, strict=True):
                if name in state:
                    frozen = nn.Parameter(state[name], requires_grad=False)
                    setattr(holder(module, name), name.rpartition(".")[2], frozen)


def _build(source: Source, job: Job, tier: str) -> nn.Module:
    module = construct(source, job, tier)
    width = job.tiers[tier]
    for name, layer in module.named_modules():
        _check(layer, built_at(layer).prefix + title(name, layer), f"tier {tier!r} (width {width:g})")
    return module.cpu()


def _check(layer: nn.Module, place: str, tier: str) -> None:
    """Refuse a layer of an unsupported kind, or with an unsupported option, size or type."""
    if has_spectral_norm(layer):
        raise UsageError(f"{place} has spectral norm, which is not supported; use weight norm or a norm layer")
    for kinds, alternative in _ALTERNATIVES.items():
        if isinstance(layer, kinds):
            raise UsageError(f"{place} is not supported; {alternative}")
    for kinds, option, supported in _OPTIONS:
        if isinstance(layer, kinds) and getattr(layer, option) != supported:
            value = getattr(layer, option)
            raise UsageError(f"{place} has {option}={value!r}, which is not supported; use {supported!r}")
    for parameter in layer.parameters(recurse=False):
        if not parameter.numel():
            raise UsageError(f"{place} has zero units in {tier}; widen the tier, or round sizes up with math.ceil")
        if parameter.dtype != torch.float32:
            raise UsageError(f"{place} holds {parameter.dtype}; build the model in float32")
