"""The stages in which a child gateway passes a `count`, `sum` or `gradient` task on to its fleet.

The child only pools what comes back. Solving heads and taking steps are the parent's business.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tierfed.job import Job
from tierfed.protocol import upload
from tierfed.protocol.messages import Task
from tierfed.util.arrays import Floats
from tierfed_broker.methods.hierarchy.events import ParentTask
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.stage import Stage
from tierfed_broker.selection.candidate import Candidate, Pass
from tierfed_broker.stages.blobs import offered
from tierfed_broker.stages.history import add_to_history
from tierfed_broker.stages.passes.base import PassStage
from tierfed_broker.stages.passes.census import Count, note_classes
from tierfed_broker.stages.passes.gradient import GradientRound, Probe, note_cohort
from tierfed_broker.state.device_registry import DeviceRegistry
from tierfed_broker.state.records import RunRecord


@dataclass(frozen=True, eq=False, kw_only=True)
class RelayCount(Count):
    """Counts the fleet's classes for the parent's census."""

    def commit(self, round: Round, registry: DeviceRegistry) -> None:
        for name, decoded in round.sums.uploads.items():
            if decoded.census:
                note_classes(round.context.record.devices[name], decoded.census.counts)


@dataclass(frozen=True, eq=False, kw_only=True)
class RelayPass(PassStage):
    """Has the devices that can run the parent's tier forward sum what the parent asks for."""

    given: ParentTask

    def __str__(self) -> str:
        return f"summing {self.tier.name} for the parent"

    def work(self, context: RunContext) -> Pass:
        return Pass(self.samples(context), by_class=not self.given.task.moments)

    def samples(self, context: RunContext) -> int:
        return self.given.task.samples

    def norm(self, context: RunContext) -> Floats | None:
        return self.given.norm

    def weights(self, context: RunContext) -> Floats:
        return context.tier_models.with_tier(self.tier, self.given.weights)

    def as_sent(self, weights: Floats, context: RunContext) -> Floats:
        return weights  # The parent has quantized them already.

    def configure(self, round: Round, member: Candidate, task: Task) -> Task:
        asked = self.given.task
        head = offered(round, [self.given.heads.get(self.tier.name)])
        task = super().configure(round, member, task)
        return replace(task, moments=asked.moments, features=asked.features, fit=asked.fit, head=head)


@dataclass(frozen=True, eq=False, kw_only=True)
class RelayProbe(Probe):
    """Has a cohort sum its features for the first half of the parent's gradient round."""

    def commit(self, round: Round, registry: DeviceRegistry) -> None:
        note_cohort(round)


@dataclass(frozen=True, eq=False, kw_only=True)
class DrawCohort(GradientRound):
    """Draws a cohort as any gradient round does, and runs only the first half. The parent asks for the second."""

    probe: RelayProbe

    def prelude(self) -> Stage:
        return self.probe

    def prepared(self, candidates: Sequence[Candidate], record: RunRecord) -> list[Candidate]:
        return []


@dataclass(frozen=True, eq=False, kw_only=True)
class RelayGradient(GradientRound):
    """Asks the cohort that sent the sums for its gradients. It counts as one of the child's rounds."""

    cohort: Mapping[str, str]
    """Those devices, each with its tier."""
    unit: float
    """The parent's factor on a gradient."""

    def admits(self, candidate: Candidate) -> bool:
        return self.cohort.get(candidate.device) == candidate.plan.tier.name

    def devices_needed(self, job: Job) -> int:
        return min(len(self.cohort), super().devices_needed(job))

    def quorum(self, job: Job, chosen: int) -> int:
        return min(len(self.cohort), super().quorum(job, chosen))

    def prepared(self, candidates: Sequence[Candidate], record: RunRecord) -> list[Candidate]:
        return list(candidates)

    def configure(self, round: Round, member: Candidate, task: Task) -> Task:
        return replace(super().configure(round, member, task), lr=self.unit)

    def commit(self, round: Round, registry: DeviceRegistry) -> None:
        add_to_history(round, registry)
        registry.clipped(round.sums.clipping.excess)


def half_of_round(given: ParentTask, context: RunContext) -> Stage | None:
    """Put the parent's weights, statistics and heads into the state, and return the stage that works on them.

    There is none for a gradient if the child has forgotten who sent the sums, as it does in a restart.
    """
    state = context.state
    state.weights = given.weights.copy()
    state.fitted = {f"norm/{tier}": norm.ravel() for tier, norm in given.norms.items()}
    state.fitted |= {f"round/{tier}": head for tier, head in given.heads.items()}
    if given.task.probe:
        return DrawCohort(probe=RelayProbe())
    cohort = dict(context.record.probed)
    return RelayGradient(cohort=cohort, unit=given.task.lr) if cohort else None


def pooled_sections(round: Round, task: Task) -> dict[str, bytes]:
    """Return the fleet's census, feature sums and fit, as far as the round has any."""
    sections = {}
    if census := round.sums.census():
        sections[upload.COUNTS] = census.encode(is_one_device=False)
    for tier in task.tiers:
        if sums := round.sums.features(tier):
            sections[upload.features_section(tier)] = sums.encode()
    if fit := round.sums.fit():
        sections[upload.FIT] = fit.encode()
    return sections
