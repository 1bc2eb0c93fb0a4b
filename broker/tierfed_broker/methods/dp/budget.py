"""Differential privacy's budget: who may still train, at what noise, and what each round costs.

Only Poisson sampling, with the gateway's secret coins, is credited with amplification. Under any other selection a
device pays in full for each round that it is in, and rests once its own budget is spent.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10

from tierfed.bundle import Bundle
from tierfed.card import MAIN
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.job.tables.privacy import NO_STATISTICS
from tierfed.privacy.bands import FEWEST_SURVIVORS
from tierfed.privacy.gaussian import VOTE
from tierfed_broker.methods.dp.accountant import Sampled, epsilon, least_noise, least_privacy_cost
from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.state.records import RunRecord
from tierfed_broker.status.privacy_ledger import PrivacyLedger

FIRST_CLIP = 0.1
"""The L2 norm at which an adaptive clipping bound starts."""
VOTES_SHARE = 0.1
"""The most of a round's cost, in `1 / noise**2`, that the votes on an adaptive bound take."""


def check_privacy(bundle: Bundle, record: RunRecord) -> None:
    """Raise a `UsageError` if the job's privacy settings cannot hold for this model and this saved state."""
    if bundle.job.privacy.epsilon is None:
        if record.privacy:
            raise UsageError("this state has a privacy ledger; keep privacy.epsilon, or use a new state folder")
        return
    if record.rounds and not record.privacy:
        raise UsageError("this run has trained with no noise, so no epsilon could hold; use a new state folder")
    if bundle.card.models[MAIN].tiers[0].norm_channels and not bundle.job.is_personal:
        raise UsageError(NO_STATISTICS)
    epsilon((), 0.0, bundle.job.privacy.delta, "pld")  # A missing extra is named now, and not in round 1.


@dataclass(frozen=True)
class DPRoundParams:
    """The noise, the clipping bound and the divisors of one round."""

    rate: float | None
    """The Poisson sampling rate, or None under any other selection."""
    noise: float
    """The noise multiplier that the round is charged for. The next two together cost as much."""
    update_noise: float
    """The noise multiplier for the sum of the updates."""
    count_noise: float
    """The standard deviation of the noise on the votes for an adaptive bound, or 0 if the bound is fixed."""
    clip: float
    """The bound on each update's L2 norm."""
    holders: dict[str, float]
    """For each tier, the devices that count in the divisor. It does not depend on who answers."""


class Budget:
    """The keeper of a run's privacy ledger, which sets each round's noise and charges for it."""

    def __init__(self, record: RunRecord, job: Job) -> None:
        rules = job.privacy
        assert rules.epsilon
        self._rules = rules
        self._record = record
        self._job = job
        self._poisson = job.round.selection == "poisson"
        spent = record.privacy or PrivacyLedger(budget=rules.epsilon, delta=rules.delta, clip=FIRST_CLIP)
        self.spent = spent
        if (spent.budget, spent.delta) != (rules.epsilon, rules.delta):
            spent.budget = rules.epsilon
            spent.delta = rules.delta
            spent.noise = None
            spent.exhausted = False
        record.privacy = spent
        spent.noise = rules.noise or spent.noise
        spent.clip = rules.clip or spent.clip
        if not spent.lost:  # A restored version has the total, and lacks the devices' privacy costs behind it.
            spent.epsilon = self._epsilon(self._sampled(), self._greatest_cost)

    def declare(self, stated: float) -> None:
        """Take the operator's word for all that has been spent. Nobody knows by whom, so every device pays it."""
        spent = self.spent
        shown = float(f"{spent.epsilon:.3g}")
        if stated < min(spent.epsilon, shown):
            raise UsageError(f"this state shows that epsilon {shown:g} has been spent, so state that or more")
        total = max(stated, spent.epsilon)
        sampled = self._sampled()
        if self._epsilon(sampled, spent.least_exposure) < total:
            spent.least_exposure = least_privacy_cost(lambda cost: self._epsilon(sampled, cost) >= total)
        spent.epsilon = self._epsilon(sampled, self._greatest_cost)
        spent.lost = False

    def within_budget(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Return the candidates whose budget has room for another round. If too few have, mark the job exhausted."""
        spent = self.spent
        devices = self._record.devices
        if not spent.noise:
            spent.noise = self._calibrated_noise(len(candidates))
        noise = spent.noise
        if self._poisson:
            after = self._sampled((self._rate(len(candidates)), noise, 1))
            spent.exhausted = self._epsilon(after, self._greatest_cost) > spent.budget
            return [] if spent.exhausted else list(candidates)
        costs = {device.exposure for device in devices.values()}
        has_room = {
            cost: self._epsilon(self._sampled(), max(cost, spent.least_exposure) + noise**-2) <= spent.budget
            for cost in costs
        }
        able = [candidate for candidate in candidates if has_room[candidate.known.exposure]]
        left = sum(has_room[device.exposure] for device in devices.values() if device.online and device.report.samples)
        fewest = self._job.round.quorum or ceil(self._full_cohort / 2)
        if self._rules.secure_aggregation:
            fewest = max(fewest, FEWEST_SURVIVORS)
        spent.exhausted = len(able) < len(candidates) and left < fewest
        return able

    def round_params(self, candidates: Sequence[Candidate], cohort: Sequence[Candidate]) -> DPRoundParams:
        """Return the noise, the bound and the divisors for a round with this cohort, drawn from these candidates."""
        rules = self._rules
        noise = self.spent.noise
        assert noise
        rate = self.rate(len(candidates))
        if rate:
            counted = candidates
            share = rate
        else:
            counted = cohort
            # A short cohort takes a shorter step, and not one with more noise in it.
            share = max(1.0, self._full_cohort / len(cohort))
        tiers = Counter(candidate.plan.tier.name for candidate in counted)
        holders = {tier: share * count for tier, count in tiers.items()}
        if rules.clip:
            return DPRoundParams(rate, noise, noise, 0.0, rules.clip, holders)
        count_noise = VOTE * noise / VOTES_SHARE**0.5
        if rules.noise_on == "gateway":
            count_noise = max(count_noise, sum(holders.values()) / 20)
        update_noise = (noise**-2 - (count_noise / VOTE) ** -2) ** -0.5
        return DPRoundParams(rate, noise, update_noise, count_noise, self.spent.clip, holders)

    def rate(self, eligible: int) -> float | None:
        """Return the Poisson sampling rate among so many devices, or None under any other selection."""
        return self._rate(eligible) if self._poisson else None

    def charge(self, params: DPRoundParams, devices: Collection[str]) -> None:
        """Enter a round in the ledger. Under Poisson sampling the whole fleet pays, and otherwise these devices do."""
        if params.rate:
            self.spent.sampled = list(self._sampled((params.rate, params.noise, 1)))
        else:
            for name in devices:
                device = self._record.devices[name]
                device.exposure = max(device.exposure, self.spent.least_exposure) + params.noise**-2
        self.spent.epsilon = self._epsilon(self._sampled(), self._greatest_cost)

    @property
    def _full_cohort(self) -> int:
        """The size of a cohort if every device that has samples is available."""
        with_samples = sum(1 for device in self._record.devices.values() if device.report.samples)
        return min(self._job.round.devices, with_samples)

    @property
    def _greatest_cost(self) -> float:
        """The greatest privacy cost that any device has paid in rounds with no sampling."""
        return max([self.spent.least_exposure, *(device.exposure for device in self._record.devices.values())])

    def _rate(self, eligible: int) -> float:
        """Return the sampling rate, rounded down to two digits so that the ledger has few different ones."""
        rate = min(1.0, self._job.round.devices / eligible)
        scale = 10.0 ** (1 - floor(log10(rate)))
        return floor(round(rate * scale, 6)) / scale

    def _sampled(self, *further: tuple[float, float, int]) -> Sampled:
        """Return the ledger's sampled rounds and any further ones, grouped by rate and noise."""
        counts = Counter[tuple[float, float]]()
        for rate, noise, rounds in (*self.spent.sampled, *further):
            counts[rate, noise] += rounds
        return tuple((*key, rounds) for key, rounds in sorted(counts.items()))

    def _epsilon(self, sampled: Sampled, cost: float) -> float:
        return epsilon(sampled, cost, self._rules.delta, self._rules.accountant)

    def _calibrated_noise(self, eligible: int) -> float:
        """Return the least noise that lasts for the rounds left, if the fleet stays as it is and takes turns."""
        rounds = max(1, self._record.rounds_planned - self._record.rounds)
        rate = self._rate(eligible)
        cost = self._greatest_cost
        turns = ceil(rounds * min(1.0, self._job.round.devices / eligible)) * (1 + 1e-9)

        def fits(noise: float) -> bool:
            if self._poisson:
                return self._epsilon(self._sampled((rate, noise, rounds)), cost) <= self.spent.budget
            return self._epsilon(self._sampled(), cost + turns / noise**2) <= self.spent.budget

        return least_noise(fits)
