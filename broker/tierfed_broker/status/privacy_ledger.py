"""The record of what differential privacy has cost so far."""

from msgspec import Struct, field


class PrivacyLedger(Struct, kw_only=True):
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
    least_exposure: float = 0.0
    """Every device counts as having this exposure or more, since the operator stated what had been spent."""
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
