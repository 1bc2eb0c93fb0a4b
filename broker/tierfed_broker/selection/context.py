"""All that a rule for choosing devices may look at."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tierfed.job import Job
from tierfed_broker.aggregation.update_sketches import UpdateSketches
from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.status import RoundStatus


@dataclass(frozen=True)
class SelectionContext:
    """The input of a selection policy: the eligible devices, the number wanted, and the run so far."""

    candidates: Sequence[Candidate]
    cohort_size: int
    job: Job
    history: Sequence[RoundStatus]
    rng: np.random.Generator
    sketches: UpdateSketches
    rate: float | None = None
    """The chance of each device under Poisson sampling, which gives a cohort of no fixed size."""
    reorder: Callable[[list[Candidate]], list[Candidate]] = list
    """This lets the job's methods change the policy's ranking, before the first so many are chosen."""

    @property
    def rounds(self) -> int:
        """The number of the last round that was done."""
        return self.history[-1].round if self.history else 0

    def at_odds(self, among: Sequence[Candidate], odds: Sequence[float]) -> list[Candidate]:
        """Return the candidates in the order of random draws without replacement, weighted by `odds`."""
        keys = self.rng.exponential(size=len(among)) / np.maximum(odds, 1e-30)
        return [among[index] for index in np.argsort(keys)]
