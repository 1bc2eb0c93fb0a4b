"""Applying `model.freeze`, which names the parameters that training leaves as they are."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

from torch import nn

from tierfed.errors import UsageError
from tierfed.util.names import suggest
from tierfed_export.model.layer_hooks import BATCH_NORM, DROPOUT


def freeze(module: nn.Module, patterns: Sequence[str]) -> None:
    """Freeze what the patterns match. A pattern names parameters, or layers with all that they hold."""
    holdings = _holdings(module)
    for pattern in patterns:
        places = [place for place in holdings if fnmatchcase(place, pattern)]
        if not places:
            raise UsageError(
                f"model.freeze: {pattern!r} matches nothing that has weights, and no batch norm or dropout; "
                f"{suggest(pattern, holdings)}"
            )
        for place in places:
            for tensor in holdings[place]:
                tensor.requires_grad_(False)
    if not any(tensor.requires_grad for tensor in module.parameters()):
        raise UsageError("every parameter is frozen, by model.freeze or requires_grad; leave some to train")


def _holdings(module: nn.Module) -> dict[str, list[nn.Parameter]]:
    """Map each name that can be frozen to its parameters. A batch norm or a dropout may have none."""
    holdings: dict[str, list[nn.Parameter]] = {}
    for name, tensor in module.named_parameters(remove_duplicate=False):
        for place in _places(name):
            holdings.setdefault(place, []).append(tensor)
    for name, layer in module.named_modules(remove_duplicate=False):
        if isinstance(layer, BATCH_NORM | DROPOUT):
            for place in _places(name):
                holdings.setdefault(place, [])
    return holdings


def _places(name: str) -> list[str]:
    """List the layers around a name, outermost first, and then the name itself."""
    return list(accumulate(name.split("."), "{}.{}".format))
