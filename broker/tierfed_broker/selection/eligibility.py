"""Whether a device may be chosen and for how much work, and if not, why not."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from msgspec import structs

from tierfed.card import FRONT, MAIN, Card, Tier
from tierfed.job import Job
from tierfed.protocol.messages import RESERVE_MARGIN, Report
from tierfed.screening.findings import WRONG_DATA, Severity
from tierfed.util import time_of_day
from tierfed.workload import (
    SMALLEST_BATCH,
    Allowance,
    Load,
    Plan,
    affordable,
    coding_for,
    fitted,
    full_plan,
    load_of,
    make_plan,
    round_seconds,
    stretched,
    thinned,
    time_allowed,
)
from tierfed_broker.selection import operator_rules
from tierfed_broker.selection.energy import Power
from tierfed_broker.selection.schedules import round_density
from tierfed_broker.stages.plan import Stage
from tierfed_broker.status import DeviceStatus, Status

JOINING = "still joining"


@dataclass(frozen=True)
class Candidate:
    device: str
    known: DeviceStatus
    own: Tier
    """The widest that its memory and speed allow."""
    plan: Plan
    load: Load
    power: Power
    seconds: float
    believed: Report
    """Its report, with the speed and link that the gateway believes."""
    room: float
    """The most bytes of update that its means allow beside the plan's steps."""
    model: str
    """Its name in the card."""
    score: float = 1.0

    @property
    def report(self) -> Report:
        return self.known.report

    @cached_property
    def joules(self) -> float:
        return self.power.joules(self.load)

    def replanned(self, plan: Plan, job: Job) -> "Candidate":
        load = load_of(plan, self.believed, job)
        seconds = round_seconds(plan, self.believed, job)
        return replace(self, plan=plan, load=load, seconds=seconds)


class Ineligible(NamedTuple):
    reason: str
    lasting: bool = False
    """Waiting is unlikely to change it."""


Memory = dict[str, tuple[Report, object, Candidate | Ineligible]]
"""For each device, a report, what else went into its assessment, and that."""


@dataclass(frozen=True)
class EligibilityCheck:
    status: Status
    stage: Stage
    card: Card
    job: Job
    clock: float
    memory: Memory = field(default_factory=dict)

    def __call__(self, name: str, device: DeviceStatus) -> Candidate | Ineligible:
        """Most of a large fleet has said nothing new since the last round, and is not planned for again."""
        if refusal := self._obstacle(name, device):
            return refusal
        energy = self.job.energy
        stage = self.stage
        if energy.data_cap or energy.quiet_hours or device.report.harvest is not None:
            return self._assess(name, device)  # The time of day matters.
        density = round_density(self.job, stage, self.status.rounds)
        key = stage.kind, stage.tier and stage.tier.name, device.estimate.graphs, density
        known = self.memory.get(name)
        if not (known and known[0] is device.report and known[1] == key):
            known = self.memory[name] = device.report, key, self._assess(name, device)
        return known[2]

    def _assess(self, name: str, device: DeviceStatus) -> Candidate | Ineligible:
        report = structs.replace(device.report, speed=device.estimate.speed, link=device.estimate.link)
        job = self.job
        group = self.job.group_of(name)
        plan = make_plan(report, self.card.models[group], job)
        if plan is None and FRONT in self.card.models and report.knows("split"):
            group = FRONT
            report = structs.replace(report, tier=None)
            plan = make_plan(report, self.card.models[group], job)
        if plan is None:
            return Ineligible(self._too_small(report, group), True)
        if group == FRONT and self.stage.kind not in ("train", "measure"):
            return Ineligible("it runs only the first layers", True)
        power = Power.of(report, device.estimate, job, self.clock)
        if report.battery is not None and power.spare <= 0:
            if report.battery > job.round.reserve + RESERVE_MARGIN:
                purpose = "to idle through a round" if report.harvest is None else "for the night"
                return Ineligible(f"battery at {report.battery:.0%}, and it keeps {power.floor:.0%} {purpose}")
            return Ineligible(f"battery at {report.battery:.0%}, and the reserve is {job.round.reserve:.0%}")
        if reason := operator_rules.forbids(device, power, job, self.clock):
            return Ineligible(reason)
        return self._afford(name, device, report, plan, power, group)

    def _too_small(self, report: Report, group: str) -> str:
        model = self.card.models[group]
        tier = model.tier(report.tier) if report.tier else model.tiers[-1]
        if report.runs_tables and not tier.table:
            return f"the C client cannot run this model: {model.no_table}"
        needed = (tier.arena if report.runs_tables else tier.ram)(min(SMALLEST_BATCH, self.job.train.batch))
        what = f"the front of {tier.name}" if tier.cut else tier.name
        return f"too little memory: {report.memory:,} bytes are free, and {what} needs {needed:,}"

    def _obstacle(self, name: str, device: DeviceStatus) -> Ineligible | None:
        report = device.report
        kind = self.stage.kind
        if name in self.job.round.exclude:
            return Ineligible("excluded by round.exclude", True)
        if device.excluded:
            return Ineligible("excluded by an order", True)
        if device.quarantine:
            return Ineligible(f"in quarantine: {device.quarantine}", True)
        doubt = None if device.trusted else device.doubt
        if doubt and doubt.severity == Severity.WRONG and self.status.rounds < doubt.recheck:
            return Ineligible(f"{WRONG_DATA}{device.suspect}", True)
        if device.wakes is not None and device.wakes > self.status.seconds:
            return Ineligible(f"asleep until {time_of_day.show(self.clock + device.wakes - self.status.seconds)}")
        if not device.online:
            return Ineligible("offline")
        if report.run != self.status.token:
            return Ineligible(JOINING)
        if report.problem:
            return Ineligible(report.problem, True)
        if report.relays and name not in self.job.sites.weights:
            return Ineligible("it is a gateway that sites.weights does not name", True)
        if report.samples > self.job.limits.samples and not report.relays:
            return Ineligible(
                f"it claims {report.samples:,} samples; limits.samples is {self.job.limits.samples:,}", True
            )
        if not report.knows(kind):
            return Ineligible(f"its client cannot {kind}", True)
        if lacking := next((what for word, what in self._needs.items() if not report.knows(word)), None):
            return Ineligible(f"its client cannot {lacking}", True)
        if kind == "keep" and not device.updates and self.job.personal.share != "all":
            return Ineligible("it has not trained its own layers yet", True)
        if report.busy:
            return Ineligible("still busy with an earlier task")
        if not report.samples:
            return Ineligible("it has no samples", True)
        if report.tier and all(tier.name != report.tier for tier in self.card.models[MAIN].tiers):
            return Ineligible(f"there is no tier {report.tier}", True)
        return None

    @cached_property
    def _needs(self) -> dict[str, str]:
        """The words that the job needs in a report's `can`."""
        privacy = self.job.privacy
        needs = (
            ("keep", "keep a personal model", self.job.is_personal),
            ("mask", "take part in secure aggregation", privacy.secure_aggregation),
            ("noise", "add noise", privacy.noise_on == "device"),
        )
        return {word: what for word, what, needed in needs if needed}

    def _tiers(self, own: Tier, report: Report, power: Power, group: str) -> tuple[Tier, ...]:
        """Those to try, widest first."""
        energy = self.job.energy
        if own.cut or self.stage.kind == "keep":
            return (own,)
        if self.stage.tier and self.stage.tier.width <= own.width:
            return (self.stage.tier,)
        if self.stage.tier or not energy.step_down:
            return (own,)
        tiers = tuple(tier for tier in self.card.models[group].tiers if tier.width <= own.width)
        hot = report.temperature is not None and report.temperature >= energy.hot
        low = not power.free and report.battery is not None and report.battery < self.job.round.reserve + energy.low
        return tiers[1:] if (hot or low) and len(tiers) > 1 else tiers

    def _afford(
        self, name: str, device: DeviceStatus, report: Report, own: Plan, power: Power, group: str
    ) -> Candidate | Ineligible:
        """The widest tier for which the battery, the budget and the data cap pay, with the steps that fit."""
        job = self.job
        time = time_allowed(report, self.job)
        data = Allowance(operator_rules.bytes_left(device, job, self.clock), 0, 1)
        means = {"reserve": power.above_floor(), "budget": power.within(job.energy.budget), "data": data}
        density = round_density(job, self.stage, self.status.rounds)
        for tier in self._tiers(own.tier, report, power, group):
            plan = own
            if tier is not own.tier or self.stage.tier:
                plan = (
                    fitted(full_plan(tier, () if self.stage.tier else self.card.models[group].tiers, job), report, job)
                    or own
                )
            if density != job.compress.density:
                plan = replace(plan, coding=coding_for(tier, job, density))
            plan = thinned(plan, report, job, data.amount)
            load = load_of(plan, report, job)
            graphs = 0 if tier.name in device.estimate.graphs else _graph_bytes(tier, report)
            first = load._replace(bytes=load.bytes + graphs)
            # Graphs come once, and so are no part of a budget for each task.
            shares = {key: affordable(load if key == "budget" else first, [one]) for key, one in means.items()}
            timely = affordable(load, [time])
            if min(shares.values()) >= min(timely, job.train.min_work):
                break
        scarce = min(shares, key=shares.__getitem__)
        if shares[scarce] < (1 / load.steps if job.energy.step_down else min(timely, 1)):
            return Ineligible(
                self._shortage(scarce, report, power, first), scarce == "budget" and report.harvest is None
            )
        most = job.train.max_work if report.speed and (power.free >= 1 or report.battery is None) else 1.0
        plan = stretched(plan, load, min(most, timely, shares[scarce]))
        load = load_of(plan, report, job) if plan.work != 1 else load
        first = load._replace(bytes=first.bytes)
        room = load.upload + min(one.spare_bytes(first) for one in [*means.values(), *[time] * job.compress.adapt])
        return Candidate(name, device, own.tier, plan, load, power, time.cost(load), report, room, group)

    def _shortage(self, scarce: str, report: Report, power: Power, load: Load) -> str:
        if scarce == "data":
            return f"a task would pass today's data cap of {self.job.energy.data_cap:g} MB"
        if scarce == "budget":
            return f"no task fits energy.budget = {self.job.energy.budget:g} J"
        cost = power.joules(load) / power.estimate.capacity
        return (
            f"battery at {report.battery:.1%} would fall below the reserve of {self.job.round.reserve:.0%}: "
            f"a task takes {cost:.1%}"
        )


def _graph_bytes(tier: Tier, report: Report) -> int:
    if report.runs_tables and tier.table:
        return tier.table.blob.size
    return sum(graph.size for name, graph in tier.graphs.items() if name in ("train", "norm", "forward"))
