"""A frozen batch norm keeps its stored mean and variance. Devices calibrate every other batch norm.

The stored statistics become frozen parameters, so they are loaded, sliced, sent and released like any other weights.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tierfed.errors import UsageError
from tierfed_export.model.dry_run import explained
from tierfed_export.model.functional import Network
from tierfed_export.model.layer_hooks import BATCH_NORM, holder
from tierfed_export.model.modes import Survey
from tierfed_export.model.objectives import Tensors


def find_stored_statistics(network: Network, tier: str) -> tuple[tuple[str, str], ...]:
    """Name the mean and the variance of each frozen batch norm, whether it is a module or a call of the function."""
    parameters: Tensors = dict(network.module.named_parameters())
    watch = _NormWatch(parameters, dict(network.module.named_buffers()))
    with torch.no_grad(), explained(network, tier, 2):
        network.forward(parameters, network.inputs("norm", 2), watch)
    return tuple(dict.fromkeys(watch.found))


def keep_only(module: nn.Module, statistics: Collection[tuple[str, str]]) -> None:
    """Turn these statistics into frozen parameters, and take away those of every other batch norm."""
    kept = {name for pair in statistics for name in pair}
    for name, buffer in list(module.named_buffers()):
        if name in kept:
            setattr(holder(module, name), name.rpartition(".")[2], nn.Parameter(buffer.float(), requires_grad=False))
    for layer in module.modules():
        if isinstance(layer, BATCH_NORM):
            layer.num_batches_tracked = None
            if not isinstance(layer.running_mean, nn.Parameter):
                layer.track_running_stats = False
                layer.running_mean = None
                layer.running_var = None


class _NormWatch(Survey):
    """A training pass that notes the norms that torch would not update, and those whose gain and shift are frozen."""

    def __init__(self, parameters: Tensors, buffers: Tensors) -> None:
        super().__init__()
        self.found: list[tuple[str, str]] = []
        self._names = {id(tensor): name for name, tensor in (parameters | buffers).items()}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.batch_norm and kwargs and args[1] is not None:
            affine = [tensor for tensor in (kwargs["weight"], kwargs["bias"]) if isinstance(tensor, nn.Parameter)]
            is_frozen = bool(affine) and not any(tensor.requires_grad for tensor in affine)
            if is_frozen or not kwargs["training"]:
                self.found.append((self._name_of(args[1]), self._name_of(args[2])))
        return super().__torch_function__(func, types, args, kwargs)

    def _name_of(self, statistic: Tensor) -> str:
        if id(statistic) not in self._names or statistic.requires_grad:
            raise UsageError("gives a frozen batch norm statistics that are no buffers; use register_buffer for both")
        return self._names[id(statistic)]
