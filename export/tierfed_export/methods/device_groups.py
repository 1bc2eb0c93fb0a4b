"""Joining the bundles of a job's groups into one, in which the shared layers match and start alike."""

from collections.abc import Mapping
from dataclasses import replace

from tierfed.bundle import Bundle, group_source
from tierfed.card import MAIN, Card, Model, Shared, Tier
from tierfed.errors import UsageError
from tierfed.submodels import slices


def join_groups(main: Bundle, groups: Mapping[str, Bundle]) -> Bundle:
    """Add each group's model to the main bundle, with the main model's first weights in its shared layers."""
    share = main.job.personal.share
    common = main.card.models[MAIN]
    models = dict(main.card.models)
    weights = dict(main.weights)
    graphs = dict(main.graphs)
    source = dict(main.source)
    for name, bundle in groups.items():
        model = bundle.card.models[MAIN]
        _check_shared_shapes(name, model, common, share)
        models[name] = model
        shared_weights = weights[MAIN][slices.shared(common, common.tiers[0], share)]
        weights[name] = bundle.weights[MAIN].copy()
        weights[name][slices.shared(model, model.tiers[0], share)] = shared_weights
        graphs |= bundle.graphs
        source |= {group_source(name) + file: contents for file, contents in bundle.source.items()}
    schemas = {name: bundle.card.data for name, bundle in groups.items()}
    card = Card(data=main.card.data, models=models, schemas=schemas)
    return replace(main, card=card, weights=weights, graphs=graphs, source=source)


def _check_shared_shapes(group: str, model: Model, common: Model, share: Shared) -> None:
    """Refuse a group whose shared tensors differ in shape from the main model's, in any tier."""
    for tier, common_tier in zip(model.tiers, common.tiers, strict=True):
        shapes = _shared_shapes(model, tier, share)
        common_shapes = _shared_shapes(common, common_tier, share)
        if shapes == common_shapes:
            continue
        unequal = (pair for pair in zip(shapes, common_shapes, strict=False) if pair[0] != pair[1])
        found, wanted = next(unequal, (f"{len(shapes)} tensors", len(common_shapes)))
        raise UsageError(
            f'personal.share is "{share}", but in tier {tier.name!r} group {group!r} has {found} where [model] has '
            f'{wanted}. Share the "head" if the extractors differ, or the "extractor" if the tasks do'
        )


def _shared_shapes(model: Model, tier: Tier, share: Shared) -> list[list[int]]:
    return [list(slices.shape_in(tensor, tier)) for tensor in slices.shared_tensors(model, share)]
