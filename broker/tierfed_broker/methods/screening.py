"""What each task asks a device to check and to tell, and how far the device's samples count."""

from collections.abc import Sequence
from heapq import nlargest
from math import inf

from msgspec.structs import replace

from tierfed.job import Job
from tierfed.protocol.messages import Task, rounded
from tierfed.schema import Schema
from tierfed.screening.guesses import EVIDENCE_IN_ALL, can_guess
from tierfed.training.batches import count_steps
from tierfed_broker.rounds.screening.suspects import Suspects
from tierfed_broker.selection.eligibility import Candidate
from tierfed_broker.stages.plan import Stage
from tierfed_broker.status import Status

FEWEST_TO_COMPARE = 3
FIRST_GUESS = 1
FIRST_MASKED_GUESS = 3
"""A masked device compares the model's answers with its own labels, so the model must have learnt something."""
EARLY_ROUNDS = 6
ROUNDS_BETWEEN_GUESSES = 4


class Checks:
    """The checks on one cohort."""

    def __init__(self, status: Status, job: Job, stage: Stage, cohort: Sequence[Candidate], suspects: Suspects) -> None:
        self._job = job
        self._suspects = suspects
        devices = [member for member in cohort if not member.report.relays]
        reports = [member.report for member in devices]
        if len(reports) < FEWEST_TO_COMPARE:
            reports = [device.report for device in status.devices.values() if not device.report.relays]
        largest = nlargest(2, (report.samples for report in reports if report.samples))
        self._next_largest = largest[1] if len(largest) == 2 else inf
        self._cap = job.limits.share * self._next_largest if job.limits.share else inf

        is_due = status.rounds <= EARLY_ROUNDS or status.rounds % ROUNDS_BETWEEN_GUESSES == 0
        is_urgent = any(member.known.doubt or member.report.samples > self._cap for member in devices)
        has_lead = any(lead.evidence >= EVIDENCE_IN_ALL / 2 for member in devices for lead in member.known.leads)
        first = FIRST_MASKED_GUESS if job.privacy.secure_aggregation else FIRST_GUESS
        self._guessing_tier = None
        if stage.kind == "train" and devices and status.rounds >= first and (is_due or is_urgent or has_lead):
            # Every device trains the narrowest tier, so no one device has taught it alone.
            self._guessing_tier = min((member.plan.tier for member in devices), key=lambda tier: tier.width).name

    def counted_samples(self, member: Candidate) -> float:
        """Return the most samples for which a device counts in averages and scores."""
        if member.report.relays:
            return inf
        if self._job.privacy.secure_aggregation and member.report.samples > self._cap:
            return self._next_largest  # Nobody can look at a masked update, so it gets no more say than another.
        return self._cap

    def added_to(self, task: Task, member: Candidate, schema: Schema) -> Task:
        job = self._job
        counted = self.counted_samples(member)
        if task.masked and task.kind == "train" and member.report.samples > counted:
            task = replace(task, steps=count_steps(int(counted), task.batch, task.epochs, task.steps))
        if not job.limits.screen or schema.has_tokens or member.report.relays:
            return task
        if member.known.trusted:
            return task
        if member.report.runs_tables or not (schema.usual or job.is_personal):  # Others have the limit in their card.
            task = replace(task, limit=rounded(self._suspects.limit) or 0.0)
        # Personal models differ on purpose, and what a device said of its data would be outside a privacy budget.
        if job.is_personal or job.privacy.epsilon or task.kind == "poll":
            return replace(task, screen="samples")
        guess = self._guessing_tier if can_guess(schema) else None
        if not job.privacy.secure_aggregation:
            return replace(task, survey=member.report.runs_tables or not guess, guess=guess)
        if self._suspects.trusts_card:
            return replace(task, screen="device", guess=guess)
        return replace(task, screen="samples")
