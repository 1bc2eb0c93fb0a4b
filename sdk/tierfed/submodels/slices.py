"""Which coordinates of a model's flat vector a tier holds (HeteroFL: a prefix of each index group)."""

from collections.abc import Collection, Mapping, Sequence
from math import prod

import numpy as np

from tierfed.card import Axis, Model, Pattern, Shared, Tensor, Tier
from tierfed.util.arrays import Indices, Mask


def prefix(model: Model, tier: Tier) -> Indices:
    """For each weight of the tier, in the tier's order, its place in the whole model. They ascend."""
    return coordinates(model, {group: np.arange(units) for group, units in tier.groups.items()})


def coordinates(model: Model, units: Mapping[str, Indices]) -> Indices:
    """The coordinates of the slice that keeps these units of each group."""
    parts = []
    start = 0
    for tensor in model.tensors:
        flat = np.zeros(1, np.int64)
        for length, axis in zip(tensor.shape, tensor.axes, strict=True):
            kept = _positions(_parts(axis, length), model.groups, units)
            flat = (flat[:, None] * length + kept).ravel()
        parts.append(np.add(flat, start, out=flat))
        start += tensor.size
    return np.concatenate(parts)


def _parts(axis: Pattern, length: int) -> Sequence[Axis | int]:
    return axis if isinstance(axis, tuple) else [axis or length]


def _length(part: Axis | int, sizes: Mapping[str, int]) -> int:
    return part if isinstance(part, int) else part.outer * sizes[part.group] * part.inner


def _positions(parts: Sequence[Axis | int], sizes: Mapping[str, int], units: Mapping[str, Indices]) -> Indices:
    kept = []
    start = 0
    for part in parts:
        positions = np.arange(start, start := start + _length(part, sizes))
        if isinstance(part, Axis):
            positions = positions.reshape(part.outer, -1, part.inner)[:, units[part.group]]
        kept.append(positions.ravel())
    return np.concatenate(kept)


def shape_in(tensor: Tensor, tier: Tier) -> tuple[int, ...]:
    return tuple(
        sum(_length(part, tier.groups) for part in _parts(axis, length))
        for length, axis in zip(tensor.shape, tensor.axes, strict=True)
    )


def sizes(model: Model, tier: Tier) -> list[int]:
    """Of the tier's tensors, in order."""
    return [prod(shape_in(tensor, tier)) for tensor in model.tensors]


def of_tensors(model: Model, tier: Tier, tensors: Collection[Tensor]) -> Mask:
    """For each weight of the tier, whether it lies in one of these."""
    return np.repeat([tensor in tensors for tensor in model.tensors], sizes(model, tier))


def shared_tensors(model: Model, share: Shared) -> list[Tensor]:
    return [tensor for tensor in model.tensors if tensor.role == share or (share == "all" and tensor.role != "frozen")]


def shared(model: Model, tier: Tier, share: Shared) -> Mask:
    """For each weight of the tier, whether a personal job shares it."""
    return of_tensors(model, tier, shared_tensors(model, share))


def layer_of_each(model: Model, tier: Tier) -> Indices:
    """For each weight of the tier, its layer's place in the card, or else the number of layers."""
    places = {name: place for place, layer in enumerate(model.layers) for name in layer.tensors}
    owners = np.array([places.get(tensor.name, len(model.layers)) for tensor in model.tensors], np.int32)
    return np.repeat(owners, sizes(model, tier))


def held(model: Model, tier: Tier, labels: Mask) -> Mask:
    """For each weight of the tier: false if it lies in a label row that is not one of the device's labels."""
    mask = np.ones(tier.parameters, bool)
    start = 0
    for tensor in model.tensors:
        shape = shape_in(tensor, tier)
        if tensor.label_axis is not None:
            rows = mask[start : start + prod(shape)].reshape(shape)
            np.moveaxis(rows, tensor.label_axis, 0)[~np.pad(labels, (0, shape[tensor.label_axis] - len(labels)))] = (
                False
            )
        start += prod(shape)
    return mask


def within(model: Model, narrow: Tier, wide: Tier) -> Indices:
    """For each weight of the narrow tier, its place in the wide tier's vector."""
    return np.searchsorted(prefix(model, wide), prefix(model, narrow))
