"""Asking every eligible device for its loss before a round, as HeteRo-Select does."""

from dataclasses import dataclass

from msgspec.structs import replace

from tierfed.job import Job
from tierfed.protocol.messages import MAX_SAMPLES, Task
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.stage import Stage
from tierfed_broker.selection.candidate import Candidate
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.stages.history import note_losses
from tierfed_broker.state.device_registry import DeviceRegistry
from tierfed_broker.state.records import RunRecord


@dataclass(frozen=True, eq=False, kw_only=True)
class PollLoss(Stage):
    """A stage in which each device takes the shared model's loss on a few batches."""

    task_kind = "poll"
    phase = "training"
    precedes_round = True

    def __str__(self) -> str:
        return "asking for losses"

    def complete(self, record: RunRecord) -> None:
        record.polled = record.rounds + 1

    def devices_needed(self, job: Job) -> int:
        return job.round.quorum or 1

    def draw(self, selection: SelectionContext, context: RunContext) -> list[Candidate]:
        return list(selection.candidates)

    def configure(self, round: Round, member: Candidate, task: Task) -> Task:
        job = round.context.job
        return replace(task, samples=min(job.score.poll * task.batch, MAX_SAMPLES), mask_loss=job.train.masked_loss)

    def commit(self, round: Round, registry: DeviceRegistry) -> None:
        note_losses(round, registry)
