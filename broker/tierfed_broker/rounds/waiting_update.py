"""An update that a check holds back. Decoded, a sparse one is over ten times as large as it was sent."""

from dataclasses import replace

import numpy as np

from tierfed.compression import codec
from tierfed_broker.aggregation import Update

_NO_CHANGE = codec.Sparse(0, np.zeros(0, np.int64), np.zeros(0, np.float32))


class WaitingUpdate:
    """Keeps an update's change as the bytes that it was decoded from, if it has them."""

    def __init__(self, update: Update) -> None:
        self._blob = update.change.blob
        self._length = update.change.length
        self._update = update if self._blob is None else replace(update, change=_NO_CHANGE)

    def decoded(self) -> Update:
        """Return the update as it was before it had to wait."""
        if self._blob is None:
            return self._update
        return replace(self._update, change=codec.decode(self._blob, self._length))
