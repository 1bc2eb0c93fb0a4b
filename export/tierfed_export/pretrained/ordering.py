"""Choosing the order of each group's units, and whether the narrow tiers keep the Scaler."""

from collections.abc import Mapping
from dataclasses import replace
from math import sqrt
from statistics import fmean
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tierfed.util.arrays import Array
from tierfed_export.model.functional import Network
from tierfed_export.model.objectives import Tensors
from tierfed_export.pretrained.imitation import Outputs
from tierfed_export.pretrained.teacher import BATCH, Teacher
from tierfed_export.pretrained.units import Units, first_units, given_order, take_all
from tierfed_export.slicing.index_groups import Groups
from tierfed_export.verify.graphs import TOLERANCE, close

_DEVIATIONS = 2.3
"""By chance, the first units of one model in a hundred matter so much more than the last."""
_GAIN_IF_NESTED = 0.2
_GAIN_ON_NOISE = 0.6
"""The likeness that a new order must gain if the given one looks nested: on real samples, and on random ones."""
_LOSS_IF_NOT_NESTED = 0.1
"""Otherwise it may even lose so much, which is within what chance does."""
_TIE = 0.01


class Arrangement(NamedTuple):
    """One way of taking the narrow tiers from the widest."""

    order: Units
    is_reordered: bool
    has_scaler: bool

    def network(self, built: Network) -> Network:
        return built if self.has_scaler else replace(built, scaler={})


def arrange(teacher: Teacher, narrow: Mapping[str, Network], groups: Groups, importance: Tensors) -> Arrangement:
    """Order the units by importance, with no Scaler, unless the tiers do better as they were given.

    They do in a model that was trained as nested tiers. A few samples, or random ones, show that only roughly, so the
    importance of the first units counts as well.
    """
    given = Arrangement(given_order(groups), False, has_scaler=any(network.scaler for network in narrow.values()))
    unscaled = given._replace(has_scaler=False)
    by_importance = {group: each.argsort(descending=True, stable=True).numpy() for group, each in importance.items()}
    reordered = Arrangement(by_importance, True, has_scaler=False)

    def judge(way: Arrangement) -> tuple[float, float]:
        """Return the narrow tiers' mean likeness and error."""
        tiers = []
        for name, network in narrow.items():
            units = first_units(groups, name, way.order)
            tiers.append(teacher.judge(way.network(network), take_all(groups, teacher.tensors, units), units))
        return fmean(tier.likeness for tier in tiers), fmean(tier.error for tier in tiers)

    likeness, error = judge(given)
    if given.has_scaler:
        unscaled_likeness, unscaled_error = judge(unscaled)
        if unscaled_likeness > likeness - _TIE and unscaled_error < error - _TIE:
            given = unscaled
            likeness = unscaled_likeness
    needed = -_LOSS_IF_NOT_NESTED
    if _looks_nested(importance):
        needed = _GAIN_IF_NESTED if teacher.source else _GAIN_ON_NOISE
    is_better = judge(reordered)[0] - likeness > needed
    return reordered if is_better and _keeps_outputs(teacher, groups, by_importance) else given


def _looks_nested(importance: Tensors) -> bool:
    """Say whether the first units matter more than chance would have it, by Spearman's correlation over all groups.

    Where all units matter equally, nothing speaks against their order.
    """
    rankings = [_ranks(each) for each in importance.values() if each.min() < each.max()]
    total = sum((len(ranks) - 1) * np.corrcoef(ranks, np.arange(len(ranks)))[0, 1] for ranks in rankings)
    return bool(total >= _DEVIATIONS * sqrt(sum(len(ranks) - 1 for ranks in rankings)))


def _ranks(importance: Tensor) -> Array:
    """Rank units from the most important. Ties share their mean rank, or dead units would all seem to be in order."""
    _, places, counts = np.unique(-importance.numpy(), return_inverse=True, return_counts=True)
    mean_ranks: Array = np.cumsum(counts) - (counts - 1) / 2
    return mean_ranks[places]


def _keeps_outputs(teacher: Teacher, groups: Groups, order: Units) -> bool:
    """Prove that the widest tier computes the same with its units in this order."""
    whole = replace(teacher, imitation=Outputs(teacher.network))
    x = teacher.x[:BATCH]
    found = whole.predict(whole.network, take_all(groups, teacher.tensors, order), x)
    return close(found, whole.predict(whole.network, teacher.tensors, x), TOLERANCE)
