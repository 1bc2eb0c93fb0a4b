"""Whether a device may be chosen for a stage, and if not, why not."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from tierfed.card import MAIN, Card
from tierfed.heads.sampling import FEWEST_SUMMED
from tierfed.job import Job
from tierfed.protocol.messages import Report
from tierfed.screening.findings import WRONG_DATA, Severity
from tierfed.util import time_of_day
from tierfed.workload import SMALLEST_BATCH, full_plan, make_plan, ram_bytes
from tierfed_broker.selection import operator_rules
from tierfed_broker.selection.affording import Affording
from tierfed_broker.selection.candidate import Candidate, Demand, Ineligible
from tierfed_broker.selection.energy import Power
from tierfed_broker.selection.passes import pass_plan
from tierfed_broker.selection.readiness import why_no_samples, why_resting
from tierfed_broker.state.exclusions import why_excluded
from tierfed_broker.state.records import DeviceRecord, RunRecord
from tierfed_broker.status.devices import ASLEEP, OFFLINE

JOINING = "still joining"

Memory = dict[str, tuple[Report, object, Candidate | Ineligible]]
"""For each device: a report, what else went into its last check, and the outcome."""


class EligibilityRule:
    """The hooks through which a method has a say in who is eligible. Each changes nothing by default."""

    def objection(self, name: str, device: DeviceRecord, demand: Demand) -> Ineligible | None:
        """Return why the device cannot take part under this method."""
        return None

    def model_for(self, name: str) -> str | None:
        """Name the card's model that the device trains, if that is not the main one."""
        return None

    def smaller_model(self, report: Report, demand: Demand) -> str | Ineligible | None:
        """Name the card's model to try for a device that cannot hold any tier, or say why it must sit out."""
        return None


def model_for(name: str, rules: Sequence[EligibilityRule]) -> str:
    """Name the card's model that a device trains."""
    return next(filter(None, (rule.model_for(name) for rule in rules)), MAIN)


@dataclass(frozen=True)
class EligibilityCheck:
    """Checks devices against one stage's demand, at one time of day."""

    record: RunRecord
    demand: Demand
    card: Card
    job: Job
    clock: float
    rules: Sequence[EligibilityRule] = ()
    memory: Memory = field(default_factory=dict)

    def __call__(self, name: str, device: DeviceRecord) -> Candidate | Ineligible:
        """Check one device. Most of a large fleet has said nothing new, and is not planned for again."""
        if obstacle := self._obstacle(name, device):
            return obstacle
        energy = self.job.energy
        if energy.data_cap or energy.quiet_hours or device.report.harvest is not None:
            return self._plan_for(name, device)  # The time of day matters.
        demand = self.demand
        tier = demand.tier and demand.tier.name
        terms = (demand.task_kind, tier, demand.density, demand.one_pass, device.estimate.graphs, device.estimate.awake)
        known = self.memory.get(name)
        if not (known and known[0] is device.report and known[1] == terms):
            known = (device.report, terms, self._plan_for(name, device))
            self.memory[name] = known
        return known[2]

    def _obstacle(self, name: str, device: DeviceRecord) -> Ineligible | None:
        """Return what keeps the device out, however much work it could afford."""
        if barred := self._bar(device):
            return barred
        report = device.report
        if not (device.online or device.sleeps):
            return self._why_away(device)
        if report.run != self.record.token:
            return Ineligible(JOINING)
        if report.problem:
            return Ineligible(report.problem, lasting=True)
        most_samples = self.job.limits.samples
        if report.samples > most_samples and not report.relays:
            return Ineligible(f"it claims {report.samples:,} samples; limits.samples is {most_samples:,}", lasting=True)
        if not report.knows(self.demand.task_kind):
            return Ineligible(f"its client cannot {self.demand.task_kind}", lasting=True)
        if self.demand.task_kind == "train" and self.job.train.optimizer == "adam" and not report.adam:
            return Ineligible('its client has no Adam; upgrade it, or set train.optimizer = "sgd"', lasting=True)
        narrowest = self.card.models[model_for(name, self.rules)].tiers[-1]
        if narrowest.constants and report.holds is None and not (report.runs_tables or report.relays):
            return Ineligible("its client cannot take frozen weights apart from the others; upgrade it", lasting=True)
        table = narrowest.table
        if report.runs_tables and table and (lacking := [word for word in table.needs if not report.knows(word)]):
            return Ineligible(f"its firmware was built without {lacking[0]}, which this model needs", lasting=True)
        for rule in self.rules:
            if objection := rule.objection(name, device, self.demand):
                return objection
        if report.busy and device.online:
            return Ineligible("still busy with an earlier task")
        if lack := why_no_samples(report):
            return Ineligible(lack, lasting=True)
        if self.demand.task_kind == "gradient" and report.samples <= device.too_few:
            return Ineligible(f"it has no class with {FEWEST_SUMMED} samples, which a gradient round needs", True)
        if report.tier and all(tier.name != report.tier for tier in self.card.models[MAIN].tiers):
            return Ineligible(f"there is no tier {report.tier}", lasting=True)
        return None

    def _why_away(self, device: DeviceRecord) -> Ineligible:
        if device.wakes is None:
            return Ineligible(OFFLINE)
        return Ineligible(f"{ASLEEP} {time_of_day.show(self.clock + device.wakes - self.record.seconds)}")

    def _bar(self, device: DeviceRecord) -> Ineligible | None:
        """Return why the operator, or the device's own record, keeps it out."""
        if device.excluded:
            return Ineligible(why_excluded(device), lasting=True)
        if device.quarantine:
            return Ineligible(f"in quarantine: {device.quarantine}", lasting=True)
        doubt = None if device.trusted else device.doubt
        if doubt and doubt.severity == Severity.WRONG and self.record.rounds < doubt.recheck:
            return Ineligible(f"{WRONG_DATA}{device.suspect}", lasting=True)
        return None

    def _plan_for(self, name: str, device: DeviceRecord) -> Candidate | Ineligible:
        job = self.job
        estimate = device.estimate
        report = structs.replace(device.report, speed=estimate.speed, link=estimate.link, awake=estimate.awake)
        model = model_for(name, self.rules)
        demand = self.demand
        if demand.is_forward_only:
            assert demand.one_pass and demand.tier
            plan = pass_plan(demand.one_pass, demand.tier, self.card.models[model], report, job)
            if plan is None:
                return Ineligible(f"too little memory to run {demand.tier.name}", lasting=True)
        else:
            plan = make_plan(report, self.card.models[model], job)
        if plan is None and (smaller := self._smaller_model(report)):
            if isinstance(smaller, Ineligible):
                return smaller
            model = smaller
            report = structs.replace(report, tier=None)
            plan = make_plan(report, self.card.models[model], job)
        if plan is None:
            return Ineligible(self._why_too_small(report, model), lasting=True)
        power = Power.of(report, estimate, job, self.clock)
        if reason := why_resting(device, power, job, self.clock):
            return Ineligible(reason)
        bytes_left = operator_rules.bytes_left(device, job, self.clock)
        affording = Affording(job, self.demand, self.card.models[model], device, report, power, bytes_left)
        return affording.candidate(name, model, plan)

    def _smaller_model(self, report: Report) -> str | Ineligible | None:
        return next(filter(None, (rule.smaller_model(report, self.demand) for rule in self.rules)), None)

    def _why_too_small(self, report: Report, model_name: str) -> str:
        model = self.card.models[model_name]
        tier = model.tier(report.tier) if report.tier else model.tiers[-1]
        if report.runs_tables and not tier.table:
            return f"the C client cannot run this model: {model.no_table}"
        batch = min(SMALLEST_BATCH, self.job.train.batch)
        plan = replace(full_plan(tier, model.tiers, self.job), batch=batch)
        needed = tier.arena(batch, accumulates=report.accumulates) if report.runs_tables else ram_bytes(plan, report)
        what = f"the front of {tier.name}" if tier.cut else tier.name
        return f"too little memory: {report.memory:,} bytes are free, and {what} needs {needed:,}"
