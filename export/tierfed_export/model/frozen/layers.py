"""Which layers are frozen as a whole. They run as under torch's `eval()`, in training too."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from tierfed_export.model.dry_run import try_out
from tierfed_export.model.functional import Network
from tierfed_export.model.layer_hooks import BATCH_NORM, watching
from tierfed_export.model.modes import Pass


def find_frozen_layers(network: Network, tier: str, patterns: Sequence[str], has_checkpoint: bool) -> tuple[str, ...]:
    """List the layers that `model.freeze` names, those whose weights are all frozen, and those that lie among them."""
    found = [
        name
        for name, layer in network.module.named_modules(remove_duplicate=False)
        if name and (_has_only_frozen_weights(layer) or any(fnmatchcase(name, pattern) for pattern in patterns))
    ]
    if found:
        found += _among_frozen_weights(network, tier, has_checkpoint)
    return tuple(dict.fromkeys(found))


def _has_only_frozen_weights(layer: nn.Module) -> bool:
    """Say whether a layer has weights, and all its parameters are frozen.

    A fixed table, such as one of positions, is no weight, so it does not switch off the dropout beside it.
    """
    parameters = dict(layer.named_parameters())
    has_weights = any("weight" in name for name in parameters)
    return has_weights and not any(tensor.requires_grad for tensor in parameters.values())


def _among_frozen_weights(network: Network, tier: str, has_checkpoint: bool) -> list[str]:
    """Judge each layer that has no parameters by the nearest layers that have some, in the order in which they run.

    It is frozen if those on both sides are. A batch norm that was trained also goes with the layer that feeds it,
    or with the first layer if it takes the model's input. A new one may be the start of a new head, and is measured.
    """
    calls: list[str] = []
    with watching(network.module, lambda name, _: calls.append(name)):
        try_out(network, tier, 2, Pass())
    layers = dict(network.module.named_modules())
    is_frozen = {}
    for place, name in enumerate(calls):
        own = list(layers[name].parameters(recurse=False))
        if own:
            is_frozen[place] = not any(tensor.requires_grad for tensor in own)
    verdicts: dict[str, list[bool]] = {}
    for place, name in enumerate(calls):
        layer = layers[name]
        if place in is_frozen or list(layer.children()):
            continue
        before = [frozen for other, frozen in is_frozen.items() if other < place][-1:]
        after = [frozen for other, frozen in is_frozen.items() if other > place][:1]
        neighbours = before + after
        if isinstance(layer, BATCH_NORM) and (has_checkpoint or _has_seen_data(layer)):
            verdict = any(neighbours[:1])
        else:
            verdict = neighbours == [True, True]
        verdicts.setdefault(name, []).append(verdict)
    return [name for name, of_each_call in verdicts.items() if all(of_each_call)]


def _has_seen_data(norm: BATCH_NORM) -> bool:
    """Say whether a batch norm's running statistics have moved from their first values."""
    if norm.running_mean is None or norm.running_var is None:
        return False
    return bool(norm.running_mean.any() or (norm.running_var != 1).any())
