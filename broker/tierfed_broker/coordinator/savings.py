"""What a training task would have cost with neither tiers nor compression."""

from dataclasses import replace

from tierfed.compression.codec import Coding
from tierfed.workload import MESSAGE_BYTES, full_plan, load_of
from tierfed_broker.selection.eligibility import Candidate
from tierfed_broker.stages.plan import Agenda, Stage
from tierfed_broker.status import Savings


def count_task(savings: Savings, member: Candidate, joules: float | None, stage: Stage, agenda: Agenda) -> None:
    savings.joules += joules or 0.0
    if not stage.shared:  # With one tier there would be nothing to finish.
        return
    widest = agenda.model.tiers[0]
    size = 2 * 4 * widest.parameters + MESSAGE_BYTES
    savings.plain_bytes += size
    if joules is not None:
        load = load_of(replace(full_plan(widest, (), agenda.job), coding=Coding()), member.report, agenda.job)
        savings.plain_joules += member.power.joules(load._replace(bytes=size))
