"""The features that a model's fixed front end has made of the samples, kept in memory for later epochs and tasks."""

import threading
from collections import OrderedDict

from tierfed.util.arrays import Array

Features = list[Array]
"""The outputs of a front end for one sample."""

_MISSES_FOR_A_PLACE = 16
"""Once memory is full, only one of so many new samples takes the place of the one that was used longest ago.

Each epoch draws every sample once, so a cache that took them all would drop most just before their turn.
"""


class FeatureCache:
    """Features by their front end and their sample's own values.

    So they can never be stale, however a device's data grows, is reordered or is read again.
    """

    def __init__(self) -> None:
        self.size = 0
        """The bytes that it holds, as the front ends' costs count them."""
        self._kept: OrderedDict[tuple[str, bytes], tuple[Features, int]] = OrderedDict()
        self._misses = 0
        self._lock = threading.Lock()

    def get(self, key: tuple[str, bytes]) -> Features | None:
        with self._lock:
            if key not in self._kept:
                return None
            self._kept.move_to_end(key)
            return self._kept[key][0]

    def offer(self, key: tuple[str, bytes], features: Features, size: int, room: int) -> None:
        """Keep features of this size, if they fit in `room` bytes or may take the place of others."""
        with self._lock:
            if size > room or key in self._kept:
                return
            if self.size + size > room:
                self._misses += 1
                oldest_front_end, _ = next(iter(self._kept))
                if oldest_front_end == key[0] and self._misses % _MISSES_FOR_A_PLACE:
                    return
            while self.size + size > room:
                _, (_, freed) = self._kept.popitem(last=False)
                self.size -= freed
            self._kept[key] = (features, size)
            self.size += size


CACHE = FeatureCache()
"""The agents of one process share it, so that an emulated fleet has one bound on its memory."""
