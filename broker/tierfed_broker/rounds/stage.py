"""What a round needs to know about the stage that it carries out. The kinds of stage are in `stages/`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

from tierfed.card import Tier
from tierfed.compression.quantization import quantize
from tierfed.job import Job
from tierfed.protocol.messages import Task
from tierfed.submodels.extraction import Submodel
from tierfed.util.arrays import Floats
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.uploads import UploadReader
from tierfed_broker.selection.candidate import Candidate, Demand
from tierfed_broker.selection.cohort import measuring_cohort
from tierfed_broker.selection.context import SelectionContext
from tierfed_broker.state.device_registry import DeviceRegistry
from tierfed_broker.state.records import RunRecord
from tierfed_broker.status import Phase

if TYPE_CHECKING:
    from tierfed_broker.rounds.clipping import Clipping
    from tierfed_broker.rounds.round import Round


@dataclass(frozen=True)
class Scoring:
    """What devices contribute to scoring a job's models."""

    holdout: float
    """The share of its samples that each device keeps out of training."""
    wants_ranges: bool
    """Devices send the ranges of their activations when the job ends."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage:
    """One step of a job, which takes one round of tasks.

    The defaults describe a stage that changes no weights, and is content with whichever devices answer.
    """

    task_kind: ClassVar[str]
    """The `kind` of its tasks, by which an agent knows what to do."""
    reader: ClassVar[type[UploadReader]] = UploadReader
    """The type that checks and decodes its uploads."""
    phase: ClassVar[Phase] = "measuring"
    """What the status shows while it runs."""
    trains: ClassVar[bool] = False
    """Its tasks change weights."""
    takes_steps: ClassVar[bool] = False
    """Its devices run SGD, and so do more the more samples they have."""
    calibrates: ClassVar[bool] = True
    """Batch-norm statistics that come with its uploads make a usable model of the weights that were sent."""
    is_numbered: ClassVar[bool] = False
    """It is one of the job's `rounds`, and is repeated until it succeeds. Any other stage gets one attempt."""
    precedes_round: ClassVar[bool] = False
    """It prepares one of the job's rounds, and so is paced like one and never waited for."""
    is_prelude: ClassVar[bool] = False
    """It is the first half of one of the job's rounds, which fails if this does."""

    tier: Tier | None = None
    """The one tier that all of its devices run, if it has one."""
    opening: int = 0
    """Its number among the stages before round 1, counted from 1."""
    between: int = 0
    """Its number among the stages before the next of the job's rounds, counted from 1."""
    closing: int = 0
    """Its number among the stages after the job's last round, counted from 1."""

    def __str__(self) -> str:
        """Say what the stage does, for the status."""
        return f"{self.task_kind} {self.tier.name}" if self.tier else self.task_kind

    # When it runs.

    @classmethod
    def at_end(cls, tier: Tier, context: RunContext, scoring: Scoring, rounds: int) -> list[Self]:
        """Return the stages of this kind that a tier goes through after a job of so many rounds."""
        return [cls(tier=tier)]

    def is_needed(self, record: RunRecord) -> bool:
        """Say whether a planned stage still has a purpose, now that its turn has come."""
        return True

    def complete(self, record: RunRecord) -> None:
        """Note in the record that the stage is over, whether or not it succeeded."""
        if self.opening:
            record.opening = self.opening
        elif self.between:
            record.between = self.between
        else:
            record.closing = self.closing

    # Who takes part.

    def demand(self, context: RunContext) -> Demand:
        return Demand(self.task_kind, context.job.compress.density, self.tier)

    def devices_needed(self, job: Job) -> int:
        """Return the fewest eligible devices with which its round opens."""
        return 1

    def admits(self, candidate: Candidate) -> bool:
        """Say whether an eligible device is of use to this stage."""
        return not self.tier or candidate.plan.tier.name == self.tier.name

    def prelude(self) -> "Stage | None":
        """Return the stage that a fresh cohort must go through before this one, if there is any."""
        return None

    def prepared(self, candidates: Sequence[Candidate], record: RunRecord) -> list[Candidate]:
        """Return the candidates that have been through the prelude."""
        return []

    def draw(self, selection: SelectionContext, context: RunContext) -> list[Candidate]:
        return measuring_cohort(selection)

    def quorum(self, job: Job, chosen: int) -> int:
        """Return the fewest results with which its round is committed."""
        return 0

    # What they are asked.

    def weights(self, context: RunContext) -> Floats:
        """Return the whole model that the round starts from."""
        if not self.tier:
            return context.state.weights
        return context.tier_models.with_tier(self.tier, context.tier_models.newest_weights(self.tier))

    def as_sent(self, weights: Floats, context: RunContext) -> Floats:
        """Return those weights at the precision that devices get."""
        return quantize(weights, context.model, context.job.compress.weight_bits)

    def submodel(self, round: "Round", member: Candidate) -> Submodel:
        """Return the units that a member holds."""
        return Submodel(member.plan.tier.name)

    def calibrations(self, round: "Round", cohort: Sequence[Candidate]) -> dict[str, list[str]]:
        """Return the tiers for which each member gathers batch-norm statistics."""
        return {}

    def configure(self, round: "Round", member: Candidate, task: Task) -> Task:
        """Return a member's task with the fields that belong to this stage."""
        return task

    # What comes of it.

    def weighting(self, job: Job) -> str:
        """Name the rule that gives each update its weight in the average."""
        return job.round.weighting

    def clipping(self, context: RunContext) -> "Clipping | None":
        """Return what bounds the round's updates, if not the usual L2 norm of local training."""
        return None

    def fail(self, record: RunRecord) -> None:
        """Note in the record that the stage's round had no quorum, or must be drawn anew."""

    def takes_effect(self, record: RunRecord) -> bool:
        """Say whether the results of a round that had its quorum are still wanted."""
        return True

    def commit(self, round: "Round", registry: DeviceRegistry) -> None:
        """Enter the closed round's results into the gateway's state."""
