"""What a training task would have cost with neither tiers nor compression."""

from dataclasses import replace

from tierfed.compression.codec import Coding
from tierfed.workload import MESSAGE_BYTES, full_plan, load_of
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.stage import Stage


def count_task(context: RunContext, assignment: Assignment, stage: Stage) -> None:
    """Add a training task to the run's savings."""
    savings = context.record.savings
    savings.joules += assignment.joules or 0.0
    if not stage.is_numbered:  # With one tier there would be nothing to fine-tune.
        return
    member = assignment.member
    widest = context.model.tiers[0]
    size = 2 * 4 * widest.parameters + MESSAGE_BYTES
    savings.plain_bytes += size
    if assignment.joules is not None:
        load = load_of(replace(full_plan(widest, (), context.job), coding=Coding()), member.report, context.job)
        savings.plain_joules += member.power.joules(load._replace(bytes=size))
