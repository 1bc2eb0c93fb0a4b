"""When a round opens, who is in it, and when waiting for devices is hopeless."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, inf

import numpy as np

from tierfed.compression import codec
from tierfed.job.tables.server import FEWEST_HOLDERS
from tierfed.privacy.bands import FEWEST_SURVIVORS
from tierfed.protocol.messages import Message
from tierfed_broker.aggregation.broadcast import DeltaCache
from tierfed_broker.coordinator.commit import Ledger
from tierfed_broker.coordinator.dispatch import Dispatch
from tierfed_broker.coordinator.options import Options
from tierfed_broker.methods.assembly import Rounds
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.round import Round
from tierfed_broker.selection.cohort import draw_cohort
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.selection.eligibility import JOINING, Candidate, EligibilityCheck, Ineligible, Memory
from tierfed_broker.selection.policies.custom import PolicyError
from tierfed_broker.stages.plan import IDLE, Stage
from tierfed_broker.stages.training import is_masked
from tierfed_broker.state.device_registry import DeviceRegistry

LOOK_AFTER = 0.05
"""The least seconds from a report to the next attempt at a round, so that a burst of reports costs one attempt."""
SPENT = Ineligible("its privacy budget is spent", True)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class End:
    failure: str | None = None


class Scheduler:
    def __init__(
        self,
        ledger: Ledger,
        rounds: Rounds,
        fleet: DeviceRegistry,
        options: Options,
        chunk: int,
        send: Callable[[str, Message], None],
    ) -> None:
        self.look_at = inf
        self.round: Round | None = None
        self.failures = 0
        """Shared rounds that have failed in a row."""
        self._ledger = ledger
        self._fleet = fleet
        self._options = options
        self._agenda = ledger.agenda
        self._status = ledger.state.status
        self._job = ledger.agenda.job
        self._rounds = rounds
        compress = self._job.compress
        self.charged = False
        """The ledger must be saved before the tasks that have just been given go out."""
        self.downlink = DeltaCache(compress.weight_bits < codec.FLOAT_BITS, 1e6 * compress.history)
        self._dispatch = Dispatch(ledger, rounds, self.downlink, chunk, send)
        self._asked = 0
        """Calls of a user's policy since a round opened. One that declined by chance gets other numbers next."""
        self._assessed: Memory = {}
        self._gather_until: float | None = inf
        """When round 1 stops waiting for a full cohort. None once it has."""
        self._idle_since = inf
        self._rest_until = self._opened_at = -inf

    def nudge(self, now: float, at_once: bool = False) -> None:
        """Something has changed. The longer nobody has been eligible, the less hurry there is to look again."""
        if not self.round or self.round.vacancies > 0:
            delay = min(max(LOOK_AFTER, (now - self._idle_since) / 20), self._job.round.report_every)
            self.look_at = min(self.look_at, now if at_once else max(now + delay, self._rest_until))

    def closed(self, closed: Round, merged: bool, now: float) -> dict[str, Assignment]:
        """Move an asynchronous round's unfinished tasks on to the next, and return all the others."""
        self.round = None
        self.look_at = now
        ended = dict(closed.assignments)
        self.failures = 0 if merged else self.failures + closed.stage.shared
        if self.failures and closed.stage.shared:
            self.look_at = self._rest_until = now + min(2.0 ** min(self.failures - 2, 20), self._job.round.deadline)
        if closed.asynchronous and not self._agenda.rounds_are_over(self._status):
            for name, one in closed.open.items():
                if self._status.rounds - one.task.version <= self._job.server.max_staleness:
                    self.round = self.round or self._rounds.new(closed.stage)
                    self.round.adopt(name, ended.pop(name))
        return ended

    def look(self, now: float) -> End | None:
        """Give out tasks if enough devices are eligible, or else say what is missing."""
        try:
            return self._look(now)
        except PolicyError as error:
            if self._options.patience < inf:
                raise
            if self._status.note != str(error):  # A real gateway stays up for its dashboard and orders.
                log.error("%s", error)
            self._status.phase = "waiting"
            self._status.note = str(error)
            self.look_at = self._rest_until = now + self._job.round.report_every
            return None

    def _look(self, now: float) -> End | None:
        self.look_at = inf
        if self._status.paused:
            return None
        if not (stage := self._agenda.next(self._status)):
            return End()
        if stage is IDLE:
            self._status.phase = "waiting"
            self._status.note = "waiting for the parent"
            return None
        if self.round:  # A tier's own stage waits for the asynchronous tasks that are out.
            if stage.shared and (places := self.round.vacancies) > 0:
                candidates, refusals = self._assess(stage, now)
                if candidates := self._wanted(stage, candidates, places, refusals, now):
                    self._status.phase = "training"
                    self._status.note = None
                    self._dispatch.assign(self.round, self._draw(stage, candidates, places), now)
            return None
        if not stage.tier and stage.kind != "keep" and now < (due := self._opened_at + self._job.round.interval):
            self._status.phase = "waiting"
            self._status.note = "resting for round.interval"
            self.look_at = self._rest_until = due
            return None
        candidates, refusals = self._assess(stage, now)
        if self._gathering(len(candidates), now):
            return None
        candidates = [one for one in candidates if not stage.tier or one.plan.tier.name == stage.tier.name]
        if stage.shared and candidates and (budget := self._ledger.budget):
            solvent = budget.solvent(candidates)
            for name in {one.device for one in candidates} - {one.device for one in solvent}:
                self._fleet.pass_over(name, SPENT.reason)
                refusals[SPENT] += 1
            if budget.spent.exhausted:
                self._ledger.make_models()
                return self.look(now)
            candidates = solvent
        candidates = self._wanted(stage, candidates, self._places, refusals, now)
        alone = stage.tier or stage.kind == "keep" or self._job.server.mode != "sync"
        needed = 1 if alone else self._job.round.quorum or 1
        needed = max(needed, self._fewest(stage))
        if stage.kind == "poll" and len(candidates) < needed:
            self._agenda.tick_off(self._status, stage)
            return self.look(now)
        if len(candidates) < needed:
            return self._wait(stage, len(candidates), needed, refusals, now)
        self._open(stage, candidates, now)
        return None

    @property
    def _places(self) -> int:
        return ceil(round(self._job.round.devices * self._job.round.over_select, 6))

    def _wanted(
        self, stage: Stage, candidates: list[Candidate], places: int, refusals: Counter[Ineligible], now: float
    ) -> list[Candidate]:
        """Under a user's own policy, those that it ranks, in its order. The others join `refusals`."""
        policy = self._options.policy
        number = self._status.rounds + 1
        if not (policy and self._job.round.has_own_policy and stage.kind == "train" and candidates):
            return candidates
        self._asked += 1
        rng = np.random.default_rng([self._job.seed, number + stage.closing, self.failures, self._asked])
        ranked = policy.rank(candidates, places, number, self._fleet.clock(now), rng)
        left_out = Ineligible(f"left out by {policy.name}")
        for name in {one.device for one in candidates} - {one.device for one in ranked}:
            self._fleet.pass_over(name, left_out.reason)
            refusals[left_out] += 1
        return ranked

    def _fewest(self, stage: Stage) -> int:
        if self._job.privacy.secure_aggregation and stage.kind in ("train", "measure"):
            return FEWEST_SURVIVORS
        return FEWEST_HOLDERS if stage.kind == "train" and self._job.server.rule != "mean" else 0

    def _wait(self, stage: Stage, eligible: int, needed: int, refusals: Counter[Ineligible], now: float) -> End | None:
        job = self._job
        status = self._status
        patience = self._options.patience
        if not stage.shared:  # Only the last stages are worth a wait, and only for a device that has been wide enough.
            width = stage.tier.width if stage.tier else 0
            seen = any(one.tier and job.tiers[one.tier] >= width for one in self._fleet.devices.values())
            hopeless = refusals and all(refusal.lasting for refusal in refusals)
            patience = min(patience, job.round.deadline) if seen and stage.closing and not hopeless else 0.0
        elif patience < inf:
            lasting = sum(count for refusal, count in refusals.items() if refusal.lasting)
            if (self._options.wait_for or len(self._fleet.devices)) - lasting < needed:
                patience = min(patience, job.round.deadline)
        common = "; ".join(f"{refusal.reason} ({count})" for refusal, count in refusals.most_common(3))
        status.phase = "waiting"
        status.note = f"{eligible} devices are eligible, and {stage} needs {needed}. {common}".strip()
        self._idle_since = min(self._idle_since, now)
        self.look_at = min(self._idle_since + patience, now + job.round.report_every)
        if now < self._idle_since + patience:
            return None
        if stage.shared:
            return End(status.note)
        self._agenda.tick_off(status, stage, whole_tier=True)
        return self.look(now)

    def _assess(self, stage: Stage, now: float) -> tuple[list[Candidate], Counter[Ineligible]]:
        """The eligible devices, and how often each reason kept another out."""
        self._fleet.expire(now)
        assess = EligibilityCheck(
            self._status, stage, self._ledger.card, self._job, self._fleet.clock(now), self._assessed
        )
        candidates = []
        refusals = Counter[Ineligible]()
        for name, device in sorted(self._fleet.devices.items()):
            if self.round and name in self.round.assignments:
                continue
            found = assess(name, device)
            if isinstance(found, Candidate):
                candidates.append(found)
                device.tier = found.own.name
                device.split = bool(found.own.cut)
            elif found.reason != JOINING:
                self._fleet.pass_over(name, found.reason)
                refusals[found] += 1
        return candidates, refusals

    def _gathering(self, eligible: int, now: float) -> bool:
        """The first round waits for a full cohort, or for one deadline from the first device's arrival."""
        if self._gather_until is None:
            return False
        wanted = self._job.round.devices
        present = eligible
        if self._options.wait_for:
            wanted = self._options.wait_for
            present = self._fleet.joined()
        elif self._status.history:
            wanted = min(wanted, len(self._status.history[-1].devices))
        patience = self._job.round.deadline / 4 if self._status.parent else self._job.round.deadline
        self._gather_until = min(self._gather_until, now + patience)
        if present >= wanted or now >= self._gather_until:
            self._gather_until = None
            return False
        self._status.note = f"{present} of {wanted} devices are ready; starting with all, or after one deadline"
        self.look_at = self._gather_until
        return True

    def _open(self, stage: Stage, candidates: list[Candidate], now: float) -> None:
        rules = self._job.round
        status = self._status
        budget = self._ledger.budget if stage.shared else None
        self._idle_since = inf
        self._opened_at = now if stage.shared else self._opened_at
        self._asked = 0
        cohort = self._draw(stage, candidates, self._places, budget.rate(len(candidates)) if budget else None)
        terms = budget.terms(candidates, cohort) if budget else None
        masked = is_masked(self._job, self._ledger.card.data, stage, cohort)
        self.round = opened = self._rounds.new(stage, terms, masked)
        self._dispatch.assign(opened, cohort, now)
        if budget and opened.terms and self._job.privacy.noise_on == "device":  # Spent even if the round fails.
            budget.charge(opened.terms, opened.assignments)
            self._ledger.state.touched.update(opened.assignments)
            self.charged = True
        half = -(-min(len(opened.assignments), rules.devices) // 2)
        if stage.tier or stage.kind == "keep":
            status.phase = "finishing" if stage.kind == "train" else "measuring"
            status.note = str(stage)
            opened.quorum = half if stage.kind == "train" else 0
        else:
            status.phase = "training"
            status.note = None
            opened.quorum = (1 if opened.asynchronous else rules.quorum or half) * stage.shared
        opened.quorum = 0 if rules.selection == "poisson" else max(opened.quorum, self._fewest(stage))

    def _draw(
        self, stage: Stage, candidates: list[Candidate], places: int, rate: float | None = None
    ) -> list[Candidate]:
        job = self._job
        status = self._status
        entropy = [
            job.seed,
            status.rounds + stage.closing,
            self.failures,
            len(self.round.assignments) if self.round else 0,
        ]
        draw = SelectionContext(
            candidates, places, job, status.history, np.random.default_rng(entropy), self._ledger.traces, rate
        )
        cohort = draw_cohort(stage, draw, self._agenda.model)
        if stage.shared:
            chosen = {one.device for one in cohort}
            for one in cohort:
                one.known.chosen = one.known.chosen + 1
                one.known.last_chosen = status.rounds + 1
                one.known.score = one.score if job.scored else None
            for one in candidates:
                one.known.waited = 0 if one.device in chosen else one.known.waited + 1
                if one.known.waited:
                    self._fleet.pass_over(one.device, "eligible, but not drawn")
        return cohort
