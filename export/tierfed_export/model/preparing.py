"""From the user's modules to networks: settle what is frozen in the widest tier, and then survey each tier."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import nn

from tierfed_export.model.dry_run import survey
from tierfed_export.model.frozen.layers import find_frozen_layers
from tierfed_export.model.frozen.norms import find_stored_statistics, keep_only
from tierfed_export.model.functional import Network
from tierfed_export.model.objectives import Objective


def prepare(
    modules: Mapping[str, nn.Module],
    objective: Objective,
    freeze: Sequence[str] = (),
    has_checkpoint: bool = False,
    stored_statistics: tuple[tuple[str, str], ...] | None = None,
) -> dict[str, Network]:
    """Make a network of each tier's module, given widest first.

    `stored_statistics` are found here, unless a card already has them.
    """
    top = next(iter(modules))
    widest = Network(modules[top], objective)
    widest = replace(widest, frozen_layers=find_frozen_layers(widest, top, freeze, has_checkpoint))
    if stored_statistics is None:
        stored_statistics = find_stored_statistics(widest, top)
    networks = {}
    for tier, module in modules.items():
        keep_only(module, stored_statistics)
        # A tier that lacks one of the widest tier's layers is refused later, with that layer's name.
        parameters = dict(module.named_parameters())
        own = tuple(pair for pair in stored_statistics if pair[0] in parameters)
        networks[tier] = survey(replace(widest, module=module, stored_statistics=own), tier)
    return networks
