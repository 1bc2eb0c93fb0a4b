"""Planning a task that goes once over some samples: a census, sums, or one gradient."""

from bisect import bisect
from functools import partial
from math import ceil

from tierfed.agent_memory import forward_ram
from tierfed.card import Model, Tier
from tierfed.compression.codec import FLOAT_BITS, Coding
from tierfed.heads import arena
from tierfed.heads.features import FeatureSums
from tierfed.heads.fit import COLUMNS
from tierfed.heads.layout import MOST_FEATURES, HeadLayout
from tierfed.heads.sampling import most_rows
from tierfed.job import Job
from tierfed.protocol.messages import Report
from tierfed.submodels.layer_table import MOST_CLASSES
from tierfed.workload import MESSAGE_BYTES, PassCost, Plan, coding_for, in_timely_batches, keeping_of
from tierfed_broker.selection.candidate import Pass

DENSER = 5
FINER_BITS = 2
"""Under skew the devices' gradients mostly cancel, so each is sent so many times denser, with these further bits."""


def pass_plan(work: Pass, tier: Tier, model: Model, report: Report, job: Job) -> Plan | None:
    """Plan the pass at this tier in batches that fit the device's memory, or return None if none does."""
    nested: tuple[Tier, ...] = ()
    if work.gradient and not report.runs_tables:
        nested = tuple(other for other in model.tiers if other.width < tier.width)
    batch = _largest_batch(work, tier, model, report, job)
    if not batch:
        return None

    samples = work.samples
    operations = 0
    size = 0
    keeping = keeping_of((tier, *nested), report)
    for each in (tier, *nested):
        spared = keeping.spared(each)
        operations += each.infer_operations - spared
        size += 16 * each.norm_channels
        if work.gradient:
            operations += each.train_operations - spared
        if work.by_class:
            layout = HeadLayout.of(model, each)
            samples = most_rows(work.samples, layout.classes)
            size += _head_bytes(work, layout, report, job)
    if work.gradient:
        size += MESSAGE_BYTES  # The round has a task for the sums, and another for the gradient.
    samples = min(samples, report.samples)
    cost = PassCost(samples, operations, size, has_update=work.gradient)
    plan = Plan(tier, batch, 0.0, 0, max(1, ceil(samples / batch)), _coding(tier, job), nested, one_pass=cost)
    return in_timely_batches(plan, report, job)


def _largest_batch(work: Pass, tier: Tier, model: Model, report: Report, job: Job) -> int:
    """Return the batch to use, or 0 if not even one sample fits. No result depends on it."""
    if report.runs_tables:
        if work.by_class and HeadLayout.of(model, tier).folded > MOST_FEATURES:
            return 0
        fits = tier.table and (report.memory is None or _arena(work, tier, model) <= report.memory)
        return 1 if fits else 0
    if report.memory is None:
        return job.train.batch
    sums = 0
    if model.head:
        layout = HeadLayout.of(model, tier)
        sums = 2 * layout.classes
        if work.by_class:
            sums += FeatureSums.vector_length(layout) + layout.folded + COLUMNS * layout.classes
    room = report.memory - 4 * sums
    ram = partial(forward_ram, tier, summed_features=HeadLayout.of(model, tier).folded if work.by_class else 0)
    if work.gradient:
        room -= sum(other.constants_ram for other in model.tiers if other.width < tier.width)
    return bisect(range(1, job.train.batch + 1), room, key=tier.ram if work.gradient else ram)


def _arena(work: Pass, tier: Tier, model: Model) -> int:
    """Return the bytes that the C client needs. Both tasks of a gradient round must fit."""
    if work.by_class:
        layout = HeadLayout.of(model, tier)
        return max(arena.features_arena(tier, layout), arena.gradient_arena(tier, layout) if work.gradient else 0)
    if work.samples:
        return arena.moments_arena(tier)
    return arena.count_arena(tier, HeadLayout.of(model, tier).classes if model.head else MOST_CLASSES)


def _head_bytes(work: Pass, layout: HeadLayout, report: Report, job: Job) -> int:
    """Estimate the bytes of a tier's feature sums on their way up, and of its head on the way down."""
    if work.masked:
        return 12 * FeatureSums.vector_length(layout) + 4 * layout.size
    classes = min(layout.classes, report.samples)
    return FeatureSums.size(layout, classes, brief=job.compress.weight_bits < FLOAT_BITS) + 4 * layout.size


def _coding(tier: Tier, job: Job) -> Coding:
    coding = coding_for(tier, job, gradient_density(job))
    return coding._replace(bits=gradient_bits(coding.bits))


def gradient_density(job: Job) -> float:
    """Return the share of a gradient's values that a device sends."""
    return min(1.0, DENSER * job.compress.density)


def gradient_bits(update_bits: int) -> int:
    """Return the bits of each value of a gradient, on a link where an update has `update_bits`."""
    return FLOAT_BITS if update_bits == FLOAT_BITS else min(8, update_bits + FINER_BITS)
