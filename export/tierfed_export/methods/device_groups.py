"""Joining the bundles of a job's groups into one, in which the shared layers match and start alike."""

from collections.abc import Mapping
from dataclasses import replace

from tierfed.bundle import Bundle, group_source
from tierfed.card import MAIN, Card, Model, Shared
from tierfed.errors import UsageError
from tierfed.submodels import slices


def joined(main: Bundle, groups: Mapping[str, Bundle]) -> Bundle:
    share = main.job.personal.share
    common = main.card.models[MAIN]
    models = dict(main.card.models)
    weights = dict(main.weights)
    graphs = dict(main.graphs)
    source = dict(main.source)
    for name, bundle in groups.items():
        models[name] = model = bundle.card.models[MAIN]
        _check(name, model, common, share)
        weights[name] = bundle.weights[MAIN].copy()
        weights[name][slices.shared(model, model.tiers[0], share)] = weights[MAIN][
            slices.shared(common, common.tiers[0], share)
        ]
        graphs |= bundle.graphs
        source |= {group_source(name) + file: contents for file, contents in bundle.source.items()}
    card = Card(data=main.card.data, models=models, schemas={name: one.card.data for name, one in groups.items()})
    return replace(main, card=card, weights=weights, graphs=graphs, source=source)


def _check(group: str, model: Model, common: Model, share: Shared) -> None:
    for tier, other in zip(model.tiers, common.tiers, strict=True):
        own, theirs = (
            [list(slices.shape_in(tensor, its)) for tensor in slices.shared_tensors(one, share)]
            for one, its in ((model, tier), (common, other))
        )
        if own != theirs:
            ours, other_shape = next(
                (pair for pair in zip(own, theirs, strict=False) if pair[0] != pair[1]),
                (f"{len(own)} tensors", len(theirs)),
            )
            raise UsageError(
                f'personal.share is "{share}", but in tier {tier.name!r} group {group!r} has {ours} where [model] has '
                f'{other_shape}. Share the "head" if the extractors differ, or the "extractor" if the tasks do'
            )
