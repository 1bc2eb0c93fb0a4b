"""From rounds of the Gaussian mechanism to an epsilon, by `dp-accounting`."""

from collections.abc import Callable
from functools import lru_cache

from tierfed.util.lazy import needs_extra

Sampled = tuple[tuple[float, float, int], ...]
"""Rounds under Poisson sampling: a rate, a noise, and how many had those."""
LEAST_NOISE = 0.3
MOST_NOISE = 1e4


@lru_cache(maxsize=4096)
def epsilon(sampled: Sampled, exposure: float, delta: float, accountant: str) -> float:
    """Rounds with no sampling compose exactly into one, whose `1 / noise**2` is their sum: the `exposure`."""
    with needs_extra("privacy"):
        import dp_accounting as dp

    ledger = dp.rdp.RdpAccountant() if accountant == "rdp" else dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    if accountant == "pld" and not sampled:
        return float(dp.get_epsilon_gaussian(exposure**-0.5, delta)) if exposure else 0.0
    for rate, noise, rounds in sampled:
        ledger.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), rounds)
    if exposure:
        ledger.compose(dp.GaussianDpEvent(exposure**-0.5))
    return float(ledger.get_epsilon(delta))


def least_noise(fits: Callable[[float], bool]) -> float:
    """To three digits."""
    low = LEAST_NOISE
    high = MOST_NOISE
    while high > 1.01 * low:
        middle = float(f"{(low * high) ** 0.5:.3g}")
        if not low < middle < high:
            break
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


def least_exposure(is_enough: Callable[[float], bool]) -> float:
    """Find the least exposure that is enough, rounded up by at most a millionth of itself or of 1."""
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
