"""Names for the array types that cross module boundaries, and the blocks in which long arrays are worked on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

BLOCK = 1 << 16
"""So many values stay in the processor's cache from one operation to the next."""


def blocks(length: int) -> Iterator[slice]:
    """Cut a length into blocks. Work that goes block by block is quicker, and its temporary arrays are small."""
    for start in range(0, length, BLOCK):
        yield slice(start, min(start + BLOCK, length))
