"""Quantizing a model's weights, which is what makes its downloads small.

The gateway rounds a copy. What rounding leaves out stays in its own weights, and so reaches the devices once it has
grown to half a step: that is error feedback, with no residual to keep.
"""

from math import log2

import numpy as np

from tierfed.card import Model
from tierfed.compression.codec import FLOAT_BITS
from tierfed.compression.weight_delta import LEAST_EXPONENT
from tierfed.util.arrays import Floats, blocks

SPAN = 8
"""The levels span this many times a tensor's root mean square. Larger weights take more bits, and are not clipped."""
LARGE_TENSOR = 32768
FINAL_BITS = 8
"""The least precision of a model that is scored and kept."""


def extra_bits(size: float) -> float:
    """Return the further bits that a tensor gets: half a bit for each halving of its size below `LARGE_TENSOR`.

    Each weight of a small tensor matters more, and precision there is cheap.
    """
    return max(0.0, log2(LARGE_TENSOR / max(size, 1)) / 2)


def quantize(weights: Floats, model: Model, bits: int, in_place: bool = False) -> Floats:
    """Return the whole model quantized, with a power of two as each tensor's step. Frozen tensors stay as they are."""
    if bits == FLOAT_BITS:
        return weights
    rounded = weights if in_place else np.empty_like(weights)
    start = 0
    for tensor in model.tensors:
        place = slice(start, start + tensor.size)
        start += tensor.size
        if tensor.role == "frozen":
            rounded[place] = weights[place]
        else:
            _round(weights[place], bits, rounded[place])
    return rounded


def round_in_place(values: Floats, bits: int) -> None:
    """Quantize one flat tensor."""
    _round(values, bits, values)


def _round(values: Floats, bits: int, out: Floats) -> None:
    energy = _energy(values)
    if not energy:
        out[:] = values
        return
    exponent = round(log2(SPAN * (energy / len(values)) ** 0.5) - bits - extra_bits(len(values)))
    step = 2.0 ** max(exponent, LEAST_EXPONENT)
    for block in blocks(len(values)):
        rounded = np.multiply(values[block], 1 / step, out=out[block])
        np.rint(rounded, out=rounded)
        rounded *= step
        rounded += 0.0  # This turns a negative zero into the plain one.


def _energy(values: Floats) -> float:
    """Return the sum of the squares. float32 is far quicker, and does unless the values are tiny or huge."""
    with np.errstate(all="ignore"):
        energy = sum(float(values[block] @ values[block]) for block in blocks(len(values)))
    return energy if 1e-20 < energy < 1e30 else float(np.einsum("i,i", values, values, dtype=np.float64))
