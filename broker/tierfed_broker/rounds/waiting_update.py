"""An update that a check holds back. Decoded, a sparse one is over ten times as large as it was sent."""

from dataclasses import replace

from tierfed.compression import codec
from tierfed_broker.aggregation import Update


class WaitingUpdate:
    """Keeps an update's change as the bytes that it was decoded from, if it has them."""

    def __init__(self, update: Update) -> None:
        self._blob = update.change.blob
        if self._blob is not None:
            update = replace(update, change=codec.Sparse.zeros(update.change.length))
        self._update = update

    def decoded(self) -> Update:
        """Return the update as it was before it had to wait."""
        if self._blob is None:
            return self._update
        return replace(self._update, change=codec.decode(self._blob, self._update.change.length))
