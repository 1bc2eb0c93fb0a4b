"""All that a rule for choosing devices may look at."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tierfed.job import Job
from tierfed_broker.aggregation.update_sketches import UpdateSketches
from tierfed_broker.selection.eligibility import Candidate
from tierfed_broker.status import RoundStatus


@dataclass(frozen=True)
class SelectionContext:
    candidates: Sequence[Candidate]
    places: int
    job: Job
    history: Sequence[RoundStatus]
    rng: np.random.Generator
    traces: UpdateSketches
    rate: float | None = None
    """Of Poisson sampling."""

    @property
    def rounds(self) -> int:
        return self.history[-1].round if self.history else 0

    def at_odds(self, among: Sequence[Candidate], odds: Sequence[float]) -> list[Candidate]:
        """In the order of draws without replacement."""
        keys = self.rng.exponential(size=len(among)) / np.maximum(odds, 1e-30)
        return [among[index] for index in np.argsort(keys)]
