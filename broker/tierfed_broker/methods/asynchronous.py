"""Asynchronous merging: FedBuff's buffer (Nguyen et al., 2022), and FedAsync's merge on arrival (Xie et al., 2019).

A round is then one merge. Tasks that are still out go on into the next round, and each device that ends is replaced.
"""

import dataclasses
from collections.abc import Sequence
from math import ceil

from msgspec.structs import replace

from tierfed_broker.aggregation import Update
from tierfed_broker.aggregation.staleness import aged, discount
from tierfed_broker.methods.method import Admission, Method
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.stage import Stage
from tierfed_broker.selection.candidate import Candidate


class AsyncRound(Round):
    """A round that closes as soon as its buffer is full, and discounts the updates that come from older weights."""

    @property
    def vacancies(self) -> int:
        return self.context.job.round.devices - len(self.open)

    def carried_over(self) -> dict[str, Assignment]:
        oldest = self.context.record.rounds - self.context.job.server.max_staleness
        return {name: assignment for name, assignment in self.open.items() if assignment.task.version >= oldest}

    def paid_for(self) -> list[Assignment]:
        return [assignment for assignment in self.assignments.values() if not assignment.open]

    def _weighed(self, update: Update, assignment: Assignment) -> Update:
        update = super()._weighed(update, assignment)
        age = self.version - assignment.task.version
        return aged(update, age, assignment.base, self.weights, self.context.model, self.context.job.server)

    def _staleness_discount(self, assignment: Assignment) -> float:
        return discount(self.version - assignment.task.version, self.context.job.server)

    def _has_enough(self) -> bool:
        job = self.context.job
        buffer = 1 if job.server.mode == "per-arrival" else job.server.buffer or ceil(job.round.devices / 2)
        return len(self.accepted) >= buffer


class Asynchronous(Method):
    """Runs the job's rounds as `AsyncRound`. A tier's own stages stay synchronous."""

    def admit(self, stage: Stage, admission: Admission) -> Admission:
        return dataclasses.replace(admission, needed=1)

    def round_type(self, stage: Stage, cohort: Sequence[Candidate]) -> type[Round] | None:
        return AsyncRound if stage.is_numbered else None

    def quorum(self, round: Round, quorum: int) -> int:
        return 1 if round.stage.is_numbered else quorum

    def configure(self, round: Round, assignments: Sequence[Assignment]) -> None:
        """Tasks go out a few at a time, so a device calibrates only its own tier, and stands in for no other."""
        for assignment in assignments:
            if assignment.task.measure:
                assignment.task = replace(assignment.task, measure=assignment.task.tier)
