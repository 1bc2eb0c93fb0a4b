"""The baselines' scores, as `tierfed emulate --baselines --json` prints them."""

from typing import Literal

from msgspec import Struct

from tierfed.scoring.metric import Metric
from tierfed_broker.status import Status


class Alone(Struct, kw_only=True):
    """How a tier's devices score when each trains by itself."""

    mean: float
    min: float
    max: float
    devices: dict[str, float]
    """The score of each device that was trained alone."""


class TierBaselines(Struct, kw_only=True):
    """One tier's three scores. A score is None if there is no such model, or if its outputs are not finite."""

    alone: Alone | None
    fleet: float | None
    pooled: float | None


class Baselines(Struct, kw_only=True):
    """The fleet between its two baselines. All scores are by one metric, and on the same samples."""

    metric: str
    scored_on: Literal["test", "held-out"]
    samples: int
    """The number of samples behind each score."""
    rounds: int
    pooled_steps: int
    """The steps in each round on the pooled data."""
    devices: int
    """The number of devices that have samples to train on."""
    sampled: int
    """The number of those that were trained alone."""
    unscored: dict[str, str]
    """Each baseline that has no score, with the reason."""
    tiers: dict[str, TierBaselines]

    @property
    def measure(self) -> Metric:
        """The metric, for its title and for showing its values."""
        return Metric(self.metric)


class StatusWithBaselines(Status, kw_only=True):
    """An emulated run's status, with the baselines that were asked for."""

    baselines: Baselines | None
    """This is None if the fleet did not finish."""
