"""From rounds of the Gaussian mechanism to an epsilon, by `dp-accounting`.

A round with no sampling has a privacy cost of `1 / noise**2`, where `noise` is the noise multiplier. Such rounds
compose exactly into one, whose cost is the sum of theirs. The stored records call that sum `exposure`.
"""

from collections.abc import Callable
from functools import lru_cache

from tierfed.util.lazy import needs_extra

Sampled = tuple[tuple[float, float, int], ...]
"""Rounds under Poisson sampling: each entry is a sampling rate, a noise multiplier, and their number of rounds."""
LEAST_NOISE = 0.3
MOST_NOISE = 1e4


@lru_cache(maxsize=4096)
def epsilon(sampled: Sampled, privacy_cost: float, delta: float, accountant: str) -> float:
    """Return the epsilon of the sampled rounds, together with unsampled rounds of that total privacy cost."""
    with needs_extra("privacy"):
        import dp_accounting as dp

    if accountant == "rdp":
        ledger = dp.rdp.RdpAccountant()
    else:
        ledger = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    if accountant == "pld" and not sampled:
        return float(dp.get_epsilon_gaussian(privacy_cost**-0.5, delta)) if privacy_cost else 0.0
    for rate, noise, rounds in sampled:
        ledger.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), rounds)
    if privacy_cost:
        ledger.compose(dp.GaussianDpEvent(privacy_cost**-0.5))
    return float(ledger.get_epsilon(delta))


def least_noise(fits: Callable[[float], bool]) -> float:
    """Find the least noise multiplier that fits, to three digits, by bisection on a logarithmic scale."""
    low = LEAST_NOISE
    high = MOST_NOISE
    while high > 1.01 * low:
        middle = float(f"{(low * high) ** 0.5:.3g}")
        if not low < middle < high:
            break
        if fits(middle):
            high = middle
        else:
            low = middle
    return high


def least_privacy_cost(is_enough: Callable[[float], bool]) -> float:
    """Find the least privacy cost that is enough, rounded up by at most a millionth of itself or of 1."""
    low = 0.0
    high = 1.0
    while not is_enough(high):
        low = high
        high *= 2
    for _ in range(20):
        middle = (low + high) / 2
        if is_enough(middle):
            high = middle
        else:
            low = middle
    return high
