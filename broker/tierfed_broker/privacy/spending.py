"""The record of what differential privacy has cost so far."""

from msgspec import Struct, field


class Spending(Struct, kw_only=True):
    """The ledger of differential privacy. Each device's `exposure` belongs to it too."""

    epsilon: float = 0.0
    """Spent so far, by the device that has spent most."""
    budget: float
    delta: float
    noise: float | None = None
    clip: float
    sampled: list[tuple[float, float, int]] = field(default_factory=list)
    """Rounds under Poisson sampling: a rate, a noise, and how many had those."""
    exhausted: bool = False
