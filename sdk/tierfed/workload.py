"""Planning a device's task: the widest tier that its memory and speed allow, and how many steps it can afford."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf, sqrt
from typing import Literal, NamedTuple

from tierfed.agent_memory import Extras
from tierfed.card import IDLE_AGENT_BYTES, RUNTIME_BYTES, Model, Tier
from tierfed.compression.codec import FLOAT_BITS, Coding
from tierfed.compression.quantization import extra_bits
from tierfed.job import Job
from tierfed.protocol.messages import MAX_STEPS, Report
from tierfed.submodels.constants import travelling_size
from tierfed.training.batches import batches_per_epoch, count_steps
from tierfed.training.keeping import NOTHING_KEPT, Keeping
from tierfed.training.optimizers import ADAM_BETA2

SHARE_OF_DEADLINE = 0.7
"""A plan aims to end within this share of the deadline, because measured speeds vary."""
SMALLEST_BATCH = 2
USEFUL_BATCH = 8
"""A microcontroller gives up momentum for batches of this size, and then width."""
MOST_LEAN_FACTOR = 10
"""The most by which the learning rate is raised to make up for momentum."""
SECOND_MOMENT_BYTES = 4
"""What Adam takes for each parameter on an agent, beyond SGD with momentum."""
MESSAGE_BYTES = 1200
"""The bytes of a task's control messages."""
EXCHANGE_BYTES = 300
"""The bytes of the control messages in one step of split learning."""
SHARE_FOR_TRANSFERS = 0.5
"""Transfers that take less than this share of a task's time are not cut to make room for steps."""
SHARE_FOR_FIRST_DOWNLOAD = 0.1
"""A device gets a narrower tier if it would spend more than this share of the rounds on fetching constants."""
SHARE_OF_DATA = 0.25
"""A task that would take more than this share of a device's bytes left today is thinned, so that further ones fit."""
SHARE_OF_ROUNDS = 0.5
"""A device gets a tier only if it can make the features of all its samples within this share of the job's rounds."""
SHARE_FOR_A_BATCH = 0.5
"""A batch is halved while making its features would take more than this share of a task's time."""


class PassCost(NamedTuple):
    """The cost of a plan that goes once over some samples, and takes no local steps."""

    samples: int
    operations: int
    """The operations for each sample."""
    bytes: int
    """What it sends and receives beside the weights and any update."""
    has_update: bool


class Descent(NamedTuple):
    """The optimizer of a plan's local steps. Each of its numbers that is not zero takes a copy of the weights."""

    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.0
    beta2: float = 0.0
    proximal: float = 0.0

    @staticmethod
    def of(job: Job) -> "Descent":
        """Return all that the job asks for."""
        train = job.train
        return Descent(
            train.optimizer, train.momentum, ADAM_BETA2 if train.optimizer == "adam" else 0.0, train.proximal
        )

    @property
    def copies(self) -> int:
        """The further copies of the weights that the C client needs."""
        return len([setting for setting in (self.momentum, self.beta2, self.proximal) if setting])

    def agent_ram(self, tier: Tier, batch: int) -> int:
        """Return the bytes that an agent needs to train, beyond the runtime and the data."""
        return tier.ram(batch) + (SECOND_MOMENT_BYTES * tier.parameters if self.optimizer == "adam" else 0)


PLAIN_SGD = Descent()
NO_EXTRAS = Extras()


@dataclass(frozen=True)
class Plan:
    """The work that one device is to do in a round: its tier, batches and steps, and how its update is compressed."""

    tier: Tier
    batch: int
    lr: float
    epochs: int
    steps: int
    """The most steps to take. Zero sets no limit, here and in `epochs`."""
    coding: Coding
    nested: tuple[Tier, ...] = ()
    """The narrower tiers that ordered dropout also trains."""
    work: float = 1.0
    """Its steps, as a share of those that the job asks for."""
    descent: Descent = PLAIN_SGD
    """A lean plan has less of it than the job asks for."""
    one_pass: PassCost | None = None
    """If this is set, `steps` counts the batches of that pass."""
    ahead: int = 0
    """The samples up to which the device makes features, beyond those that its steps need."""
    extras: Extras = NO_EXTRAS


class Load(NamedTuple):
    """What a plan asks of a device."""

    steps: int
    step_operations: float
    norm_operations: int
    """The operations for batch-norm calibration."""
    bytes: int
    """The bytes that the task sends and receives."""
    upload: int
    """The update's part of `bytes`."""
    step_bytes: float = 0.0
    """In split learning, the further bytes that each step sends and receives."""
    first_operations: float = 0.0
    """What a step adds to make the features that the device lacks, while it draws samples for the first time."""
    first_steps: int = 0
    """The number of such steps, if it takes as many."""
    ahead_operations: int = 0
    """The operations for features that it makes ahead of need."""

    @property
    def operations(self) -> float:
        for_features = min(self.steps, self.first_steps) * self.first_operations + self.ahead_operations
        return self.steps * self.step_operations + self.norm_operations + for_features


class Allowance(NamedTuple):
    """Time, energy or data: how much there is, and what work uses of it."""

    amount: float
    per_operation: float
    per_byte: float

    def cost(self, load: Load) -> float:
        """Return how much of the allowance the load uses."""
        return load.operations * self.per_operation + (load.bytes + load.steps * load.step_bytes) * self.per_byte

    def spare_bytes(self, load: Load) -> float:
        """Return how many more bytes the allowance pays for, after the load."""
        return max(0.0, self.amount - self.cost(load)) / self.per_byte if self.per_byte else inf

    def steps(self, load: Load) -> float:
        """Return how many of the load's steps the allowance pays for, after its fixed costs."""
        left = self.amount - load.norm_operations * self.per_operation - load.bytes * self.per_byte
        each = load.step_operations * self.per_operation + load.step_bytes * self.per_byte
        if left < 0:
            return 0.0
        first = load.first_operations * self.per_operation
        if left < load.first_steps * (each + first):
            return left / (each + first)
        return (left - load.first_steps * first) / each if each else inf

    def spare_operations(self, load: Load) -> float:
        """Return how many more operations the allowance pays for, after the load."""
        return max(0.0, self.amount - self.cost(load)) / self.per_operation if self.per_operation else inf


def pace(report: Report, job: Job) -> float:
    """Return the seconds that a task is planned to take. A sleeper's must also fit into one wake-up."""
    return min(job.round.pace or inf, SHARE_OF_DEADLINE * min(job.round.deadline, report.awake or inf))


def time_allowed(report: Report, job: Job) -> Allowance:
    """Return a task's time, and what the device needs of it for an operation and for a byte.

    A device whose speed is not known is taken to be fast: it stops at the deadline by itself, and its next report has
    the measurement.
    """
    return Allowance(pace(report, job), 1 / (report.speed or inf), 1 / (report.link or inf))


def make_plan(report: Report, model: Model, job: Job) -> Plan | None:
    """Plan all the job's steps, at the widest tier where memory and time allow `train.min_work` of them.

    An agent must also be able to fetch the tier's constants early in the job. Failing that, plan the narrowest
    tier in batches that fit. Return None if no batch does.
    """
    tiers = [model.tier(report.tier)] if report.tier else model.tiers
    time = [time_allowed(report, job)]
    least = min(job.train.batch, USEFUL_BATCH if report.runs_tables else inf)
    for tier in tiers[:-1]:
        plan = fitted(full_plan(tier, model.tiers, job), report, job)
        if plan and plan.batch >= least:
            load = load_of(thinned(plan, report, job), report, job)
            # Features are made once, so their cost is spread over the rounds in which that may be done.
            load = load._replace(first_operations=load.first_operations / max(1, SHARE_OF_ROUNDS * job.rounds))
            if affordable(load, time) >= job.train.min_work and _arrives_early(plan, report, job):
                return plan
    return fitted(full_plan(tiers[-1], model.tiers, job), report, job)


def _arrives_early(plan: Plan, report: Report, job: Job) -> bool:
    """Say whether the constants that the device lacks take no longer than one task, or a small share of the job."""
    tasks = 1 if report.runs_tables else max(1, SHARE_FOR_FIRST_DOWNLOAD * job.rounds)
    return first_download(plan, report) <= tasks * pace(report, job) * (report.link or inf)


def fitted(plan: Plan, report: Report, job: Job) -> Plan | None:
    """Return the plan in batches that fit the memory, or else None."""
    if report.runs_tables:
        return _for_the_arena(replace(plan, nested=()), report) if plan.tier.table else None
    while not _fits(plan, report):
        if plan.batch <= SMALLEST_BATCH:
            return None
        plan = _in_batches_of(max(SMALLEST_BATCH, plan.batch // 2), plan)
    return plan


def in_timely_batches(plan: Plan, report: Report, job: Job) -> Plan:
    """Return the plan in batches whose features the device can make well within a task, since it cannot stop in one."""
    seconds_each = keeping_for(plan, report).first_operations / (report.speed or inf)
    batch = plan.batch
    while batch > SMALLEST_BATCH and batch * seconds_each > SHARE_FOR_A_BATCH * pace(report, job):
        batch = max(SMALLEST_BATCH, batch // 2)
    if batch == plan.batch:
        return plan
    if plan.one_pass:
        return replace(plan, batch=batch, steps=max(1, ceil(plan.one_pass.samples / batch)))
    return _in_batches_of(batch, plan)


def _in_batches_of(batch: int, plan: Plan) -> Plan:
    """Return the plan in smaller batches. SGD's rate falls in proportion, and Adam's with the square root."""
    if plan.descent.optimizer == "adam":
        return replace(plan, batch=batch, lr=plan.lr * sqrt(batch / plan.batch))
    return replace(plan, batch=batch, lr=plan.lr * batch / plan.batch)


def _for_the_arena(plan: Plan, report: Report) -> Plan | None:
    """Fit a plan into the C client's arena, with a leaner optimizer if its batches would otherwise be too small."""
    plans = [plan, *_leaner(plan)]
    least = min(USEFUL_BATCH, _largest_batch(plans[-1], report))
    if least < min(SMALLEST_BATCH, plan.batch):
        return None
    chosen = next(plan for plan in plans if _largest_batch(plan, report) >= least)
    return _in_batches_of(_largest_batch(chosen, report), chosen)


def _leaner(plan: Plan) -> list[Plan]:
    """Return the plan with ever fewer copies of the weights, down to none.

    SGD gives up momentum, at a rate that is raised to cover the same ground. Adam first keeps only its second moment,
    as RMSprop does, and then steps by the gradient's sign. Both go about as far as Adam at the same rate, so that their
    updates can be averaged with the others'.
    """
    descent = plan.descent
    if descent.optimizer == "adam":
        return [replace(plan, descent=Descent("adam", beta2=beta2)) for beta2 in (descent.beta2, 0.0)]
    return [replace(plan, descent=PLAIN_SGD, lr=plan.lr * min(1 / (1 - descent.momentum), MOST_LEAN_FACTOR))]


def _largest_batch(plan: Plan, report: Report) -> int:
    """Return the largest batch, up to the plan's own, that fits the device's memory, or 0 if none does."""
    return bisect(range(1, plan.batch + 1), False, key=lambda batch: not _fits(replace(plan, batch=batch), report))


def full_plan(tier: Tier, tiers: Sequence[Tier], job: Job) -> Plan:
    """Plan all the work that the job asks for, at one of its tiers."""
    train = job.train
    nested = tuple(other for other in tiers if job.slicing.ordered_dropout and other.width < tier.width)
    epochs = train.epochs or 0
    if not epochs and not train.steps:
        epochs = 1
    coding = coding_for(tier, job, job.compress.density)
    plan = Plan(tier, train.batch, train.lr, epochs, train.steps or 0, coding, nested, descent=Descent.of(job))
    return replace(plan, extras=Extras.of(tier, tiers, job))


def coding_for(tier: Tier, job: Job, density: float) -> Coding:
    """Return the job's compression at this density, raised where a small tier would send too few values."""
    compress = job.compress
    bits = FLOAT_BITS if job.privacy.secure_aggregation else compress.bits
    return Coding(min(1.0, max(density, compress.min_values / tier.parameters)), bits, compress.codec)


def thinned(plan: Plan, report: Report, job: Job, data_left: float = inf) -> Plan:
    """Return the plan with an update that suits the device's link, the pace, and the bytes that it has left today."""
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
    """Return the coding with the greatest density, up to its own, that is expected to fit in `room` bytes.

    It stops at `compress.min_density`.
    """
    low = min(job.compress.min_density, coding.density)
    high = coding.density
    if coding.codec == "qsgd" or job.server.rule != "mean" or coding.expected_size(tier.parameters) <= room:
        return coding
    while high > 1.01 * low:
        middle = coding._replace(density=(low * high) ** 0.5)
        if middle.expected_size(tier.parameters) <= room:
            low = middle.density
        else:
            high = middle.density
    return coding._replace(density=low)


def affordable(load: Load, allowances: Iterable[Allowance]) -> float:
    """Return the share of the load's steps that all the allowances pay for."""
    return min((allowance.steps(load) for allowance in allowances), default=inf) / max(1, load.steps)


def stretched(plan: Plan, load: Load, share: float) -> Plan:
    """Return the plan with that share of its steps, and at least one."""
    steps = min(max(1, int(share * load.steps + 1e-9)), MAX_STEPS)
    if steps == load.steps:
        return plan
    work = plan.work * steps / max(1, load.steps)
    return replace(plan, steps=steps, epochs=plan.epochs if steps < load.steps else 0, work=work)


def load_of(plan: Plan, report: Report, job: Job) -> Load:
    """Estimate the operations and bytes that a plan asks of this device."""
    tier = plan.tier
    length = tier.table_parameters if report.runs_tables else tier.parameters
    keeping = keeping_for(plan, report)
    if cost := plan.one_pass:
        upload = plan.coding.expected_size(length) if cost.has_update else 0
        size = download_bytes(tier, job) + upload + cost.bytes + MESSAGE_BYTES
        batch = min(plan.batch, cost.samples)
        load = Load(plan.steps, max(1, batch * cost.operations), 0, size, upload)
        return load._replace(first_operations=batch * keeping.first_operations, first_steps=plan.steps)
    samples = report.samples
    spared = keeping.spared(tier)
    students = sum(student.train_operations - keeping.spared(student) for student in plan.nested)
    students //= len(plan.nested) + 1
    mean_batch = samples / max(1, batches_per_epoch(samples, plan.batch))
    upload = plan.coding.expected_size(length)
    norm_operations = 0
    if tier.norm_channels:
        norm_operations = min(samples, job.train.norm_samples) * (tier.infer_operations - spared)
    step_bytes = 0.0
    if tier.cut:  # Activations go up and their gradients come down, at 8 bits to a byte.
        step_bytes = mean_batch * tier.cut * job.split.bits / 4 + EXCHANGE_BYTES
    return Load(
        steps=count_steps(samples, plan.batch, plan.epochs, plan.steps),
        step_operations=max(1, mean_batch * (tier.train_operations - spared + students)),
        norm_operations=norm_operations,
        bytes=download_bytes(tier, job) + upload + 8 * tier.norm_channels + MESSAGE_BYTES,
        upload=upload,
        step_bytes=step_bytes,
        first_operations=mean_batch * keeping.first_operations,
        first_steps=batches_per_epoch(samples, plan.batch),
    )


def keeping_for(plan: Plan, report: Report) -> Keeping:
    """Say what kept features do for a plan. They do nothing for local steps on augmented samples."""
    front_end = plan.tier.front_end
    if not front_end or not (front_end.is_kept or plan.one_pass):
        return NOTHING_KEPT
    return keeping_of((plan.tier, *plan.nested), report)


def keeping_of(tiers: Sequence[Tier], report: Report) -> Keeping:
    """Say what a device keeps of these tiers' features. The C client keeps none, and a child gateway plans its own."""
    if report.runs_tables:
        return NOTHING_KEPT
    return Keeping.of(tiers, report.samples, report.ready_samples, None if report.relays else report.room)


def download_bytes(tier: Tier, job: Job) -> int:
    """Estimate the bytes of all the tier's weights. No plan counts on the device still holding earlier ones."""
    bits = job.compress.weight_bits
    if bits == FLOAT_BITS:
        return 4 * tier.parameters
    return min(4 * tier.parameters, int(tier.parameters * (bits + 1 + extra_bits(tier.parameters / 4)) / 8) + 200)


def constants_lacking(tier: Tier, report: Report) -> int:
    """Return the bytes of the tier's constants that a device has to fetch before it can run the tier.

    The C client is sent the frozen weights among the others, and holds them only while its arena has room.
    """
    if not tier.constants or report.relays:
        return 0
    if report.runs_tables:
        return 4 * (tier.table_parameters - tier.parameters)
    return 0 if tier.constants_name in (report.holds or "").split(",") else travelling_size(tier.constants)


def first_download(plan: Plan, report: Report) -> int:
    """Return the bytes that a plan takes beyond its load, because the device has yet to fetch some constants."""
    if plan.one_pass and not plan.one_pass.samples:  # A census runs no graph.
        return 0
    return sum(constants_lacking(tier, report) for tier in (plan.tier, *plan.nested))


def round_seconds(plan: Plan, report: Report, job: Job) -> float:
    """Estimate the seconds that the device needs for the plan."""
    return time_allowed(report, job).cost(load_of(plan, report, job))


def ram_bytes(plan: Plan, report: Report) -> int:
    """Return the memory that the device needs for the plan."""
    batch = min(plan.batch, report.samples)
    if report.runs_tables:
        return plan.tier.arena(batch, plan.descent.copies, report.accumulates)
    training = plan.descent.agent_ram(plan.tier, batch)
    return plan.extras.added_to(training) + sum(tier.constants_ram for tier in plan.nested)


def agent_peak(tier: Tier, model: Model, job: Job) -> int:
    """Return the most memory that an agent's process takes at this tier, apart from its samples."""
    task = ram_bytes(full_plan(tier, model.tiers, job), Report(samples=job.train.batch))
    return IDLE_AGENT_BYTES + RUNTIME_BYTES + task


def _fits(plan: Plan, report: Report) -> bool:
    return report.memory is None or ram_bytes(plan, report) <= report.memory
