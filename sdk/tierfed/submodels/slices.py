"""Which coordinates of a model's flat vector a tier holds (HeteroFL: a prefix of each index group)."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from tierfed.card import Axis, Model, Pattern, Shared, Tensor, Tier
from tierfed.submodels.placement import Block, Placement
from tierfed.util.arrays import Indices, Mask


def placement(model: Model, tier: Tier, wide: Tier | None = None) -> Placement:
    """Return where the tier lies in the vector of a wide tier, or by default of the whole model."""
    return placement_of_units(model, _first_units(tier), wide)


def placement_of_units(model: Model, units: Mapping[str, Indices], wide: Tier | None = None) -> Placement:
    """Return where the slice lies that keeps these units of each group."""
    sizes = wide.groups if wide else model.groups
    blocks = []
    for tensor in model.tensors:
        kept = tuple(
            range(length) if axis is None else _positions(_parts(axis, length), sizes, units)
            for length, axis in zip(tensor.shape, tensor.axes, strict=True)
        )
        blocks.append(Block(shape_in(tensor, wide) if wide else tensor.shape, kept))
    return Placement(blocks)


def prefix(model: Model, tier: Tier) -> Indices:
    """Return, for each weight of the tier in the tier's order, its place in the whole model. The places ascend.

    They take eight bytes each, so `placement` is the lighter way to move a whole slice.
    """
    return coordinates(model, _first_units(tier))


def _first_units(tier: Tier) -> dict[str, Indices]:
    return {group: np.arange(units) for group, units in tier.groups.items()}


def coordinates(model: Model, units: Mapping[str, Indices]) -> Indices:
    """Return the coordinates of the slice that keeps these units of each group."""
    parts = []
    start = 0
    for tensor in model.tensors:
        flat = np.zeros(1, np.int64)
        for length, kept in zip(tensor.shape, kept_positions(model, tensor, units), strict=True):
            flat = (flat[:, None] * length + kept).ravel()
        parts.append(np.add(flat, start, out=flat))
        start += tensor.size
    return np.concatenate(parts)


def _parts(axis: Pattern, length: int) -> Sequence[Axis | int]:
    """Return the stretches of an axis: each follows a group, or is a number of positions that are always kept."""
    if axis is None:
        return [length]
    return axis if isinstance(axis, tuple) else [axis]


def _length(part: Axis | int, sizes: Mapping[str, int]) -> int:
    return part if isinstance(part, int) else part.outer * sizes[part.group] * part.inner


def _positions(parts: Sequence[Axis | int], sizes: Mapping[str, int], units: Mapping[str, Indices]) -> Indices:
    """Return the positions along one axis that belong to the kept units."""
    kept = []
    start = 0
    for part in parts:
        end = start + _length(part, sizes)
        positions = np.arange(start, end)
        if isinstance(part, Axis):
            positions = positions.reshape(part.outer, -1, part.inner)[:, units[part.group]]
        kept.append(positions.ravel())
        start = end
    return np.concatenate(kept)


def shape_in(tensor: Tensor, tier: Tier) -> tuple[int, ...]:
    """Return the shape that a tensor has in this tier."""
    return tuple(
        sum(_length(part, tier.groups) for part in _parts(axis, length))
        for length, axis in zip(tensor.shape, tensor.axes, strict=True)
    )


def sizes(model: Model, tier: Tier) -> list[int]:
    """Return the sizes of the tier's tensors, in order."""
    return [prod(shape_in(tensor, tier)) for tensor in model.tensors]


def tensor_places(model: Model, tier: Tier) -> dict[str, slice]:
    """Return where each tensor lies in the tier's weights, by its name."""
    bounds = pairwise(accumulate(sizes(model, tier), initial=0))
    return {tensor.name: slice(*ends) for tensor, ends in zip(model.tensors, bounds, strict=True)}


def of_tensors(model: Model, tier: Tier, tensors: Collection[Tensor]) -> Mask:
    """Mark the tier's weights that lie in one of these tensors."""
    return np.repeat([tensor in tensors for tensor in model.tensors], sizes(model, tier))


def shared_tensors(model: Model, share: Shared) -> list[Tensor]:
    """Return the tensors that leave a device in a personal job."""
    return [tensor for tensor in model.tensors if tensor.role == share or (share == "all" and tensor.role != "frozen")]


def shared(model: Model, tier: Tier, share: Shared) -> Mask:
    """Mark the tier's weights that leave a device in a personal job."""
    return of_tensors(model, tier, shared_tensors(model, share))


def layer_of_each(model: Model, tier: Tier) -> Indices:
    """Return, for each weight of the tier, its layer's place in the card, or else the number of layers."""
    places = {name: place for place, layer in enumerate(model.layers) for name in layer.tensors}
    owners = np.array([places.get(tensor.name, len(model.layers)) for tensor in model.tensors], np.int32)
    return np.repeat(owners, sizes(model, tier))


def held(model: Model, tier: Tier, labels: Mask) -> Mask:
    """Mark all the tier's weights, except those in the output rows of labels that the device lacks."""
    mask = np.ones(tier.parameters, bool)
    start = 0
    for tensor in model.tensors:
        shape = shape_in(tensor, tier)
        if tensor.label_axis is not None:
            rows = mask[start : start + prod(shape)].reshape(shape)
            has_label = np.pad(labels, (0, shape[tensor.label_axis] - len(labels)))
            np.moveaxis(rows, tensor.label_axis, 0)[~has_label] = False
        start += prod(shape)
    return mask


def kept_positions(model: Model, tensor: Tensor, units: Mapping[str, Indices]) -> list[Indices]:
    """Return the positions along each of a tensor's axes that belong to these units."""
    axes = zip(tensor.shape, tensor.axes, strict=True)
    return [_positions(_parts(axis, length), model.groups, units) for length, axis in axes]
