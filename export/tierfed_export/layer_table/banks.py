"""The ways in which a model can write a filter bank: as a product with a matrix, as a pool, or as sums of bands."""

import torch
from torch import Tensor

from tierfed.submodels.front_end import Step
from tierfed_export.layer_table.calls import BATCH, Call, NoTable
from tierfed_export.layer_table.traced import Traced

MOST_POOLED = 4097
"""Pools and sums over more frequencies are not written out as a bank."""


def multiplied(values: Traced, call: Call, spectra: Tensor, bank: Tensor) -> Traced:
    """Return the result of a call that multiplies the spectra by a bank. Trials show how it pairs their axes."""
    values = values.as_array()
    bins = values.shape.bins
    matrix = bank.reshape(-1, bank.shape[-1])

    def trial(array: Tensor, weights: Tensor) -> Tensor:
        product: Tensor = call.run_with({spectra: array, bank: weights.reshape(bank.shape).double()})
        return product

    generator = torch.Generator().manual_seed(0)
    array = torch.rand(BATCH * values.shape.size, dtype=torch.float64, generator=generator)
    weights = torch.rand(matrix.shape, dtype=torch.float64, generator=generator)
    for axis in (0, 1):
        filters = matrix.shape[axis]
        if values.front_end and matrix.shape[1 - axis] == bins:
            numbers = torch.arange(filters).unsqueeze(1 - axis).expand(matrix.shape)
            frames = trial(values.places // bins, torch.ones_like(matrix))
            places = ((frames * filters + trial(torch.ones_like(values.places), numbers)) / bins).round()
            expected = (array.view(-1, bins) @ weights.movedim(axis, 1)).flatten()
            if torch.allclose(expected[places.long() % len(expected)], trial(array[values.places.long()], weights)):
                return _filtered(values, matrix.movedim(axis, 0), places)
    raise NoTable(f"uses {call.name}, other than for a filter bank over a spectrum's frequencies")


def can_pool(values: Traced) -> bool:
    """Say whether a tensor's last axis has each frame's bins in order, so that a pool along it is a filter bank."""
    bins = values.shape.bins
    if not (values.front_end and values.goes_by_frame()) or not values.places.shape[-1] == bins <= MOST_POOLED:
        return False
    return bool((values.places == values.places[..., :1] // bins * bins + torch.arange(bins)).all())


def along_last_axis(values: Traced, bank: Tensor) -> Traced:
    """Return what a bank with a row for each filter makes of a tensor whose last axis has whole frames."""
    frames = values.places[..., :1] // values.shape.bins
    return _filtered(values, bank, frames * len(bank) + torch.arange(len(bank)))


def summed(values: Traced, axes: list[int], shape: torch.Size) -> Traced | None:
    """Return the sums over some axes in that shape, or None unless they add up the same bands of every frame."""
    bins = values.shape.bins
    groups = values.groups(axes).long()
    frames = groups // bins
    if not values.front_end or not groups.shape[1] < bins <= MOST_POOLED or (frames != frames[:, :1]).any():
        return None
    bands, band_of_group = (groups % bins).unique(dim=0, return_inverse=True)
    bank = torch.zeros(len(bands), bins).scatter_add(1, bands, torch.ones(bands.shape))
    return _filtered(values, bank, (frames[:, 0] * len(bands) + band_of_group).double().view(shape))


def _filtered(values: Traced, bank: Tensor, places: Tensor) -> Traced:
    front_end = values.by_frame(Step.filters(bank.numpy()))
    if len(bank) > front_end.spectrum_floats:
        raise NoTable("has more filters than a frame has values")
    return Traced(places, values.shape._replace(bins=len(bank)), front_end)
