"""The arrays that a stage sends beside the weights, such as batch-norm statistics and solved heads."""

from collections.abc import Sequence

import numpy as np

from tierfed.compression import codec
from tierfed.digests import digest
from tierfed.util.arrays import Floats
from tierfed_broker.rounds.round import Round


def offered(round: Round, arrays: Sequence[Floats | None]) -> str | None:
    """Let the round's devices pull these arrays as one vector, and return its digest if there are any."""
    flat = [array.ravel() for array in arrays if array is not None]
    if not flat:
        return None
    contents = codec.encode(np.concatenate(flat))
    round.blobs[digest(contents)] = contents
    return digest(contents)
