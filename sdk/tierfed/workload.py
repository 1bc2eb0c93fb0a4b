"""The widest tier that a device's memory and speed allow, and how many steps it can afford."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from tierfed.card import Model, Tier
from tierfed.compression.codec import FLOAT_BITS, Coding
from tierfed.compression.quantization import extra_bits
from tierfed.job import Job
from tierfed.protocol.messages import MAX_STEPS, Report
from tierfed.training.batches import batches_per_epoch, count_steps

SHARE_OF_DEADLINE = 0.7
"""A plan aims to end within this share of the deadline, because measured speeds vary."""
SMALLEST_BATCH = 2
USEFUL_BATCH = 8
"""A microcontroller gives up momentum for batches of this size, and then width."""
MOST_LEAN_FACTOR = 10
MESSAGE_BYTES = 1200
"""A task's control messages."""
EXCHANGE_BYTES = 300
"""Those of one step of split learning."""
SHARE_FOR_TRANSFERS = 0.5
"""Of a task's time. Transfers that take less are not cut to make room for steps."""
SHARE_OF_DATA = 0.25
"""Of what a device has left today. A task that would take more is thinned, so that further ones fit."""


@dataclass(frozen=True)
class Plan:
    tier: Tier
    batch: int
    lr: float
    epochs: int
    steps: int
    """Zero sets no limit, here and in `epochs`."""
    coding: Coding
    nested: tuple[Tier, ...] = ()
    """The narrower tiers that ordered dropout also trains."""
    work: float = 1.0
    """Its steps, as a share of those that the job asks for."""
    copies: int = 0
    """Of the weights, for momentum and the proximal term. A lean plan has neither."""


class Load(NamedTuple):
    """What a plan asks of a device."""

    steps: int
    step_operations: float
    norm_operations: int
    bytes: int
    upload: int
    """The update's part of those."""
    step_bytes: float = 0.0
    """In split learning, what each step sends and receives beside them."""

    @property
    def operations(self) -> float:
        return self.steps * self.step_operations + self.norm_operations


class Allowance(NamedTuple):
    """Time, energy or data: how much there is, and what work uses of it."""

    amount: float
    per_operation: float
    per_byte: float

    def cost(self, load: Load) -> float:
        return load.operations * self.per_operation + (load.bytes + load.steps * load.step_bytes) * self.per_byte

    def spare_bytes(self, load: Load) -> float:
        return max(0.0, self.amount - self.cost(load)) / self.per_byte if self.per_byte else inf

    def steps(self, load: Load) -> float:
        """How many it pays for."""
        left = self.amount - load.norm_operations * self.per_operation - load.bytes * self.per_byte
        each = load.step_operations * self.per_operation + load.step_bytes * self.per_byte
        return 0.0 if left < 0 else left / each if each else inf


def pace(job: Job) -> float:
    return min(job.round.pace or inf, SHARE_OF_DEADLINE * job.round.deadline)


def time_allowed(report: Report, job: Job) -> Allowance:
    """A device whose speed is not known is taken to be fast: it stops at the deadline by itself, and its next report
    has the measurement.
    """
    return Allowance(pace(job), 1 / (report.speed or inf), 1 / (report.link or inf))


def make_plan(report: Report, model: Model, job: Job) -> Plan | None:
    """All the job's steps, at the widest tier where memory and time allow `train.min_work` of them.

    Failing that it is the narrowest tier, in batches that fit. None if none do.
    """
    tiers = [model.tier(report.tier)] if report.tier else model.tiers
    time = [time_allowed(report, job)]
    least = min(job.train.batch, USEFUL_BATCH if report.runs_tables else inf)
    for tier in tiers[:-1]:
        plan = fitted(full_plan(tier, model.tiers, job), report, job)
        if plan and plan.batch >= least:
            load = load_of(thinned(plan, report, job), report, job)
            if affordable(load, time) >= job.train.min_work:
                return plan
    return fitted(full_plan(tiers[-1], model.tiers, job), report, job)


def fitted(plan: Plan, report: Report, job: Job) -> Plan | None:
    """In batches that fit the memory, at a learning rate lowered in proportion."""
    if report.runs_tables:
        return _for_the_arena(replace(plan, nested=()), report, job) if plan.tier.table else None
    while not _fits(plan, report):
        if plan.batch <= SMALLEST_BATCH:
            return None
        batch = max(SMALLEST_BATCH, plan.batch // 2)
        plan = replace(plan, batch=batch, lr=plan.lr * batch / plan.batch)
    return plan


def _for_the_arena(plan: Plan, report: Report, job: Job) -> Plan | None:
    """Without momentum, the rate is raised to cover the same ground."""
    lean = replace(plan, copies=0, lr=plan.lr * min(1 / (1 - job.train.momentum), MOST_LEAN_FACTOR))
    batches = [
        bisect(range(1, plan.batch + 1), False, key=lambda batch: not _fits(replace(one, batch=batch), report))
        for one in (plan, lean)
    ]
    chosen, batch = (lean, batches[1]) if batches[0] < min(USEFUL_BATCH, batches[1]) else (plan, batches[0])
    if batch < min(SMALLEST_BATCH, plan.batch):
        return None
    return replace(chosen, batch=batch, lr=chosen.lr * batch / plan.batch)


def extra_copies(job: Job) -> int:
    return bool(job.train.momentum) + bool(job.train.proximal)


def full_plan(tier: Tier, tiers: Sequence[Tier], job: Job) -> Plan:
    """All the work that the job asks for, at one of its tiers."""
    train = job.train
    nested = tuple(other for other in tiers if job.slicing.ordered_dropout and other.width < tier.width)
    epochs = train.epochs or (0 if train.steps else 1)
    coding = coding_for(tier, job, job.compress.density)
    return Plan(tier, train.batch, train.lr, epochs, train.steps or 0, coding, nested, copies=extra_copies(job))


def coding_for(tier: Tier, job: Job, density: float) -> Coding:
    compress = job.compress
    bits = FLOAT_BITS if job.privacy.secure_aggregation else compress.bits
    return Coding(min(1.0, max(density, compress.min_values / tier.parameters)), bits, compress.codec)


def thinned(plan: Plan, report: Report, job: Job, data_left: float = inf) -> Plan:
    """With an update that suits the device's link, the pace, and the bytes that it has left today."""
    if not job.compress.adapt or job.compress.coding.lossless or job.privacy.secure_aggregation:
        return plan
    load = load_of(plan, report, job)
    time = time_allowed(report, job)
    seconds = max(time.amount - load.operations * time.per_operation, SHARE_FOR_TRANSFERS * time.amount)
    room = min(seconds * (report.link or inf), SHARE_OF_DATA * data_left) - (load.bytes - load.upload)
    if load.upload <= room:
        return plan
    for bits in (8, 6, 4, 3, 2):  # With error feedback, coarse values cost less accuracy than missing ones.
        coding = plan.coding._replace(bits=min(bits, plan.coding.bits))
        if coding.expected_size(plan.tier.parameters) <= room:
            break
    return replace(plan, coding=sparser(coding, plan.tier, room, job))


def sparser(coding: Coding, tier: Tier, room: float, job: Job) -> Coding:
    """With the greatest density, up to its own, that is expected to fit so many bytes. It stops at the floor."""
    low = min(job.compress.min_density, coding.density)
    high = coding.density
    if coding.codec == "qsgd" or job.server.rule != "mean" or coding.expected_size(tier.parameters) <= room:
        return coding
    while high > 1.01 * low:
        middle = coding._replace(density=(low * high) ** 0.5)
        low, high = (middle.density, high) if middle.expected_size(tier.parameters) <= room else (low, middle.density)
    return coding._replace(density=low)


def affordable(load: Load, allowances: Iterable[Allowance]) -> float:
    """The share of the load's steps that all the allowances pay for."""
    return min((allowance.steps(load) for allowance in allowances), default=inf) / max(1, load.steps)


def stretched(plan: Plan, load: Load, share: float) -> Plan:
    """With that share of its steps, and at least one."""
    steps = min(max(1, int(share * load.steps + 1e-9)), MAX_STEPS)
    if steps == load.steps:
        return plan
    work = plan.work * steps / max(1, load.steps)
    return replace(plan, steps=steps, epochs=plan.epochs if steps < load.steps else 0, work=work)


def load_of(plan: Plan, report: Report, job: Job) -> Load:
    tier = plan.tier
    samples = report.samples
    students = sum(one.train_operations for one in plan.nested) // (len(plan.nested) + 1)
    mean_batch = samples / max(1, batches_per_epoch(samples, plan.batch))
    upload = plan.coding.expected_size(tier.parameters)
    return Load(
        steps=count_steps(samples, plan.batch, plan.epochs, plan.steps),
        step_operations=max(1, mean_batch * (tier.train_operations + students)),
        norm_operations=min(samples, job.train.norm_samples) * tier.infer_operations * bool(tier.norm_channels),
        bytes=download_bytes(tier, job) + upload + 8 * tier.norm_channels + MESSAGE_BYTES,
        upload=upload,
        step_bytes=mean_batch * tier.cut * job.split.bits / 4 + EXCHANGE_BYTES * bool(tier.cut),
    )


def download_bytes(tier: Tier, job: Job) -> int:
    """A whole slice. No plan counts on the device still holding an earlier one."""
    bits = job.compress.weight_bits
    if bits == FLOAT_BITS:
        return 4 * tier.parameters
    return min(4 * tier.parameters, int(tier.parameters * (bits + 1 + extra_bits(tier.parameters / 4)) / 8) + 200)


def round_seconds(plan: Plan, report: Report, job: Job) -> float:
    return time_allowed(report, job).cost(load_of(plan, report, job))


def ram_bytes(plan: Plan, report: Report) -> int:
    batch = min(plan.batch, report.samples)
    return plan.tier.arena(batch, plan.copies) if report.runs_tables else plan.tier.ram(batch)


def _fits(plan: Plan, report: Report) -> bool:
    return report.memory is None or ram_bytes(plan, report) <= report.memory
