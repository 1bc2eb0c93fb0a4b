"""The self-test's tasks: two whose results must match the reference, and longer ones that are timed."""

from collections.abc import Sequence
from itertools import count
from math import ceil
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tierfed.card import MAIN, Tier
from tierfed.compression import codec, weight_delta
from tierfed.compression.deflate import deflate
from tierfed.digests import digest
from tierfed.errors import RunError
from tierfed.protocol import upload
from tierfed.protocol.messages import MAX_STEPS, Report, Task
from tierfed.util.arrays import Array
from tierfed_flash.self_test import known_model, reference
from tierfed_flash.self_test.gateway import PATIENCE, Gateway, Work
from tierfed_flash.self_test.known_model import SAMPLES

TOLERANCE = 1e-4
"""The largest error that passes, as a share of the largest value. The rounding of float32 stays far below it."""
TIMED_SECONDS = 3.0
CHECKED_TIER = "small"
CHECKED_STEPS = 4
DENSITY = 0.25
BITS = 8

_LOSS_TOLERANCE = 2e-3
"""A result gives its loss to four digits, and a timed task adds up thousands of losses in float32."""
_MOMENTUM_COPIES = 1
_SHORT_RUN = 256


class Findings(NamedTuple):
    """What the test has measured on a device that passed."""

    error: float
    """The largest error of an uncompressed result, as a share of the largest value."""
    speed: float
    memory: int | None
    timed: Tier


def examine(gateway: Gateway, timed_tiers: Sequence[str]) -> Findings:
    """Test a device that has connected, and time it on the first of these tiers that fits. A failure is a RunError."""
    for contents in known_model.tables_and_graphs():
        gateway.stock(contents)
    report = gateway.greet(deflate(known_model.card().encode()))
    timed = _first_that_fits([*timed_tiers, CHECKED_TIER], report)
    tasks = _Tasks(gateway, report)
    error = _check_training(tasks)
    _check_compression(tasks)
    return Findings(error, _measure_speed(tasks, timed), report.memory, timed)


def training_task(tier: Tier, steps: int) -> Task:
    """Return a task that uses every part of SGD. It has no id or weights yet."""
    return Task(
        id="0",
        kind="train",
        model=MAIN,
        version=0,
        tier=tier.name,
        weights="",
        size=0,
        seconds=PATIENCE,
        seed=0,
        reserve=0,
        batch=SAMPLES,
        samples=SAMPLES,
        steps=steps,
        lr=0.2,
        momentum=0.9,
        decay=0.01,
        clip=0.2,
    )


def known_answer(task: Task) -> reference.Answer:
    schema = known_model.card().data
    samples = known_model.samples()
    scaled = (np.asarray(samples.x, np.float64) - schema.mean) / schema.std
    return reference.train(known_model.tensors(known_model.tier(task.tier)), scaled, samples.y, task)


class _Tasks:
    """Numbers the tasks, and gives each the weights and table that the device needs."""

    def __init__(self, gateway: Gateway, report: Report) -> None:
        self._gateway = gateway
        self._runs_tables = report.runs_tables
        self._numbers = count(1)

    def run(self, task: Task, *, compresses_weights: bool) -> Work:
        tier = known_model.tier(task.tier)
        weights = reference.flat(known_model.tensors(tier)).astype("<f4")
        if compresses_weights:
            runs = self._run_sizes(tier)
            blob = self._gateway.stock(weight_delta.encode(weights, runs))
            task = replace(task, check=digest(weights.tobytes()))
        else:
            blob = self._gateway.stock(codec.encode(weights))
        if self._runs_tables and tier.table:
            task = replace(task, table=tier.table.blob.digest, table_size=tier.table.blob.size)
        work = self._gateway.assign(replace(task, id=str(next(self._numbers)), weights=blob.digest, size=blob.size))
        if work.result.steps != task.steps:
            raise RunError(f"it took {work.result.steps} of {task.steps} steps: {work.result.stopped}")
        return work

    def _run_sizes(self, tier: Tier) -> list[int]:
        """Return the sizes of the runs in which weights are compressed: short ones for the C client, else tensors."""
        if not self._runs_tables:
            return [tensor.size for tensor in known_model.tensors(tier)]
        return [min(_SHORT_RUN, tier.parameters - start) for start in range(0, tier.parameters, _SHORT_RUN)]


def _first_that_fits(names: Sequence[str], report: Report) -> Tier:
    for tier in map(known_model.tier, names):
        needed = tier.arena(SAMPLES, _MOMENTUM_COPIES, report.accumulates) if report.runs_tables else tier.ram(SAMPLES)
        if report.memory is None or needed <= report.memory:
            return tier
    raise RunError(f"it has {report.memory:,} bytes for training, and the test needs {needed:,}")


def _check_training(tasks: _Tasks) -> float:
    """Check the batch norm's statistics, the loss and the whole update. Return the arrays' largest error."""
    tier = known_model.tier(CHECKED_TIER)
    task = replace(training_task(tier, CHECKED_STEPS), measure=tier.name)
    work = tasks.run(task, compresses_weights=False)
    answer = known_answer(task)
    norm = upload.decode_norm(work.sections.get(upload.norm_section(tier.name), b""), tier.norm_channels, SAMPLES)
    norm_error = _compare("the batch norm's statistics", norm.moments, answer.norm, TOLERANCE)
    _compare("the loss", work.result.loss, answer.loss, _LOSS_TOLERANCE)
    return max(norm_error, _compare("the update", _update(work, tier), answer.update, TOLERANCE))


def _check_compression(tasks: _Tasks) -> None:
    """Check that the same task, compressed both ways, sends the update's largest entries to within half a level."""
    tier = known_model.tier(CHECKED_TIER)
    task = replace(training_task(tier, CHECKED_STEPS), density=DENSITY, bits=BITS)
    work = tasks.run(task, compresses_weights=True)
    update = known_answer(task).update
    least_kept = np.sort(np.abs(update))[-int(DENSITY * len(update))]
    largest_entries = np.where(np.abs(update) >= least_kept, update, 0)
    half_a_level = 0.5 / (2 ** (BITS - 1) - 1)
    _compare("the compressed update", _update(work, tier), largest_entries, half_a_level + TOLERANCE)


def _measure_speed(tasks: _Tasks, tier: Tier) -> float:
    """Return the operations a second, by this machine's clock, of a task that is long enough to hide its messages.

    The rate is zero, so that every step must give the first one's loss.
    """
    task = replace(training_task(tier, steps=1), lr=0.0, density=0.01)
    loss = known_answer(task).loss
    while True:
        work = tasks.run(task, compresses_weights=True)
        _compare(f"the loss of the {tier.name} tier", work.result.loss, loss, _LOSS_TOLERANCE)
        if work.seconds >= TIMED_SECONDS / 2 or task.steps == MAX_STEPS:
            return task.steps * SAMPLES * tier.train_operations / work.seconds
        task = replace(task, steps=min(ceil(task.steps * TIMED_SECONDS / work.seconds), MAX_STEPS))


def _update(work: Work, tier: Tier) -> Array:
    return codec.decode(work.sections.get(upload.UPDATE, b""), tier.parameters).dense()


def _compare(what: str, found: Array | float | None, known: Array | float, tolerance: float) -> float:
    """Return the largest error as a share of the largest known value, or raise if that is over the tolerance."""
    if found is None:
        raise RunError(f"it did not send {what}")
    error = float(np.abs(found - known).max() / np.abs(known).max())
    if not error <= tolerance:
        raise RunError(
            f"its arithmetic is wrong: the error in {what} is {error:.2g} of the known answer, and at most "
            f"{tolerance:.2g} passes. Check its compiler and flags (never -ffast-math), its power supply and its clock"
        )
    return error
