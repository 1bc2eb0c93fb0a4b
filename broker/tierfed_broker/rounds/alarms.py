"""When the first of a round's tasks next needs attention, without a look at all of them for each message."""

from collections.abc import Mapping
from heapq import heappop, heappush
from math import inf

from tierfed_broker.rounds.assignment import Assignment


class Alarms:
    """Notices by itself that a task has closed or been put off. Call `watch` when its time may have come forward."""

    def __init__(self, tasks: Mapping[str, Assignment]) -> None:
        self._tasks = tasks
        self._heap: list[tuple[float, str]] = []
        self._set: dict[str, float] = {}

    def watch(self, device: str) -> None:
        if (at := self._due(device)) < self._set.get(device, inf):
            self._set[device] = at
            heappush(self._heap, (at, device))

    def first(self) -> float:
        while self._heap and self._heap[0][0] != self._due(self._heap[0][1]):
            at, device = heappop(self._heap)
            if self._set.get(device) == at:
                del self._set[device]
                self.watch(device)
        return self._heap[0][0] if self._heap else inf

    def _due(self, device: str) -> float:
        return self._tasks[device].wake_at if device in self._tasks else inf
