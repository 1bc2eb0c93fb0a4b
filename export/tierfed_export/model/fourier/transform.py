"""The discrete Fourier transform as products with small matrices, by Cooley and Tukey's factoring.

Unlike an FFT operator, these steps have a gradient and run in TFLite Micro. Unlike one product with the whole matrix,
they need constants that grow only with the length, and not with its square.
"""

from math import ceil, isqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tierfed.util.arrays import Array

_LONGEST_UNFACTORED = 32
_LONGEST_MATRIX = 128
"""A prime length above this is transformed by Bluestein's convolution."""


class Parts(NamedTuple):
    """A complex tensor as two real ones."""

    real: Tensor
    imag: Tensor

    def times(self, other: "Parts") -> "Parts":
        real = self.real * other.real - self.imag * other.imag
        return Parts(real, self.real * other.imag + self.imag * other.real)


def dft(real: Tensor, imag: Tensor | None, bins: int) -> Parts:
    """Return the first `bins` frequencies of each row of a matrix. A real signal has no `imag`."""
    length = real.shape[1]
    factor = max(divisor for divisor in range(1, isqrt(length) + 1) if length % divisor == 0)
    if length > _LONGEST_UNFACTORED and factor > 1:
        return _factored(real, imag, bins, factor)
    if length > _LONGEST_MATRIX:
        return _by_convolution(real, imag, bins)
    cosines, sines = _constant(_roots(length, bins, length))
    if imag is None:
        return Parts(real @ cosines, real @ sines)
    return Parts(real @ cosines - imag @ sines, real @ sines + imag @ cosines)


def _factored(real: Tensor, imag: Tensor | None, bins: int, columns: int) -> Parts:
    """Fold each signal into a table, and transform its columns and then its rows, with twiddle factors between."""
    length = real.shape[1]
    rows = length // columns
    by_column = dft(_turned(real, rows, columns), None if imag is None else _turned(imag, rows, columns), rows)
    tables = Parts(*(part.reshape(-1, length) for part in by_column))
    twiddled = tables.times(_constant(_roots(columns, rows, length).ravel()))
    kept = ceil(bins / rows)
    by_row = dft(_turned(twiddled.real, columns, rows), _turned(twiddled.imag, columns, rows), kept)
    return Parts(*(_turned(part, rows, kept).reshape(-1, kept * rows)[:, :bins] for part in by_row))


def _turned(tables: Tensor, rows: int, columns: int) -> Tensor:
    """Read the values as tables of this size, and return a matrix that has a row for each of their columns."""
    return tables.reshape(-1, rows, columns).transpose(1, 2).reshape(-1, rows)


def _by_convolution(real: Tensor, imag: Tensor | None, bins: int) -> Parts:
    """Write the transform as a convolution with a chirp, and compute that by transforms of a power of two."""
    length = real.shape[1]
    size = 1 << (length + bins - 2).bit_length()
    chirp = np.exp(-1j * np.pi * np.arange(length) ** 2 / length)
    kernel = np.concatenate([chirp[:bins], np.zeros(size - bins - length + 1), chirp[:0:-1]]).conj()
    chirped = Parts(real, torch.zeros_like(real) if imag is None else imag).times(_constant(chirp))
    padded = Parts(*(functional.pad(part, (0, size - length)) for part in chirped))
    product = dft(*padded, size).times(_constant(np.fft.fft(kernel) / size))
    swapped = dft(product.imag, product.real, bins)  # Swapping the parts before and after inverts a transform.
    return Parts(swapped.imag, swapped.real).times(_constant(chirp[:bins]))


def _roots(rows: int, columns: int, length: int) -> Array:
    """Tabulate `exp(-2 pi i row column / length)`."""
    roots: Array = np.exp(-2j * np.pi * (np.outer(range(rows), range(columns)) % length) / length)
    return roots


def _constant(values: Array) -> Parts:
    return Parts(*(torch.tensor(part.astype(np.float32)) for part in (values.real, values.imag)))
