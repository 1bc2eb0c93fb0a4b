"""When the first of a round's tasks next needs attention, without a look at all of them for each message."""

from collections.abc import Mapping
from heapq import heappop, heappush
from math import inf

from tierfed_broker.rounds.assignment import Assignment


class Alarms:
    """A heap of the times at which open tasks need attention.

    It notices by itself that a task has closed or been put off. Call `watch` when a task's time may have come forward.
    """

    def __init__(self, tasks: Mapping[str, Assignment]) -> None:
        self._tasks = tasks
        self._heap: list[tuple[float, str]] = []
        self._earliest: dict[str, float] = {}
        """For each device, the time of its earliest alarm in the heap."""

    def watch(self, device: str) -> None:
        """Set an alarm for a device's task, unless one is set for that time or earlier."""
        at = self._due(device)
        if at < self._earliest.get(device, inf):
            self._earliest[device] = at
            heappush(self._heap, (at, device))

    def first(self) -> float:
        """Return the earliest time at which a task needs attention, or infinity if none does."""
        while self._heap:
            at, device = self._heap[0]
            if at == self._due(device):
                return at
            heappop(self._heap)  # This alarm is out of date.
            if self._earliest.get(device) == at:
                del self._earliest[device]
                self.watch(device)
        return inf

    def _due(self, device: str) -> float:
        return self._tasks[device].wake_at if device in self._tasks else inf
