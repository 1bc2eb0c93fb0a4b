"""Norm clipping (Sun et al., 2019), with a bound that follows the fleet, so that no job has to be told one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf
from statistics import median

from tierfed.job import Job
from tierfed_broker.aggregation import Update
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.state.records import RunRecord

FEWEST_VOICES = 3
FIRST_VOICES = 9
MOST_VOICES = 64
FLOOR = 0.25
"""Of the greatest usual length so far. Once the others have converged, a device with new data is still heard."""
GROSS = 2.0
"""An update of so many times the bound is a bad one."""
STEPS_POWER = 0.75
"""An update grows with the root of its steps if they are noise, and in proportion if they agree."""

Ready = tuple[Update, Assignment]


class Clipping:
    """One round's. While the gateway knows too few lengths, the first updates wait to be compared with each other."""

    def __init__(self, record: RunRecord, job: Job) -> None:
        self.excess: dict[str, float] = {}
        """For each update that was shortened, its length over the bound."""
        self._record = record
        self._job = job
        self._bound = self._bound_from(record.lengths) if job.limits.clip else inf
        self._lengths: dict[str, float] = {}
        self._waiting: list[Ready] = []

    def take(self, update: Update, assignment: Assignment) -> Iterator[Ready]:
        self._lengths[update.device] = self._length(update, assignment)
        self._waiting.append((update, assignment))
        if self._bound is not None or len(self._waiting) >= FIRST_VOICES:
            yield from self.release()

    def release(self) -> Iterator[Ready]:
        self._bound = bound = self._bound or self._bound_from(self._record.lengths | self._lengths) or inf
        while self._waiting:
            update, assignment = self._waiting.pop(0)
            if (excess := self._lengths[update.device] / bound) > 1:
                self.excess[update.device] = excess
                self._lengths[update.device] = bound
                update = replace(update, change=replace(update.change, values=update.change.values / excess))
            yield update, assignment

    def remember(self) -> None:
        """Once the round is merged. Each device has one voice in what is usual."""
        record = self._record
        earlier = {name: length for name, length in record.lengths.items() if name not in self._lengths}
        record.lengths = dict([*earlier.items(), *sorted(self._lengths.items())][-MOST_VOICES:])
        if len(record.lengths) >= FEWEST_VOICES:
            record.longest_usual = max(record.longest_usual, median(record.lengths.values()))

    def _bound_from(self, lengths: Mapping[str, float]) -> float | None:
        if len(lengths) < FEWEST_VOICES:
            return None
        return self._job.limits.clip * max(median(lengths.values()), FLOOR * self._record.longest_usual) or None

    def _length(self, update: Update, assignment: Assignment) -> float:
        """For a unit of planned work. A falling rate is left in, since residuals come from before it fell."""
        task = assignment.task
        train = self._job.train
        rate = max(task.lr / (1 - task.momentum), train.lr / (1 - train.momentum))
        return float(update.change.magnitude / (rate * max(1, assignment.steps) ** STEPS_POWER))
