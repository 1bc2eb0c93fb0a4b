"""The record of what differential privacy has cost so far."""

from msgspec import Struct, field


class PrivacyLedger(Struct, kw_only=True):
    """The ledger of differential privacy. Each device's privacy cost, its `exposure`, belongs to it too."""

    epsilon: float = 0.0
    """The epsilon spent so far by the device that has spent most."""
    budget: float
    """The epsilon that may be spent in all."""
    delta: float
    noise: float | None = None
    """The noise multiplier."""
    clip: float
    """The bound on an update's L2 norm."""
    sampled: list[tuple[float, float, int]] = field(default_factory=list)
    """The rounds under Poisson sampling, as (sampling rate, noise multiplier, number of such rounds)."""
    exhausted: bool = False
    """The budget has no room for another round."""
    least_exposure: float = 0.0
    """Every device counts as having this privacy cost or more, since the operator stated what had been spent."""
    lost: bool = False
    """The ledger's file is gone, so more may have been spent than these figures say."""

    def raise_to(self, recorded: "PrivacyLedger") -> None:
        """Take in a later record of the same devices' data. No figure falls."""
        rounds = {(rate, noise): count for rate, noise, count in self.sampled}
        for rate, noise, count in recorded.sampled:
            rounds[rate, noise] = max(count, rounds.get((rate, noise), 0))
        self.sampled = [(rate, noise, count) for (rate, noise), count in sorted(rounds.items())]
        self.least_exposure = max(self.least_exposure, recorded.least_exposure)
        self.epsilon = max(self.epsilon, recorded.epsilon)
        self.lost = recorded.lost
