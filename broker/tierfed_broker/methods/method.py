"""The hooks through which a method varies the plain round."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from tierfed.protocol.messages import Hello, Task
from tierfed.submodels.extraction import Submodel
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation import Aggregator
from tierfed_broker.aggregation.broadcast import BroadcastWeights
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.stage import Stage
from tierfed_broker.selection.candidate import Candidate, Ineligible
from tierfed_broker.selection.eligibility import EligibilityRule

Outcome = Literal["committed", "discarded", "failed"]
"""How a round ended: its results were used, they were no longer wanted, or it had no quorum."""


@dataclass(frozen=True)
class Save:
    """An action: make the state durable before carrying out the actions that follow."""

    thorough: bool = False
    """Also write the devices that have only reported."""


class MethodEvent:
    """Something from outside the fleet that one of the job's methods understands."""


class MethodAction:
    """Something that one of the job's methods wants sent elsewhere than to the fleet."""


@dataclass(frozen=True)
class Admission:
    """Which of the eligible devices a method lets into a stage, and on what terms."""

    candidates: list[Candidate]
    needed: int
    """The fewest with which the round opens."""
    turned_away: dict[str, Ineligible] = field(default_factory=dict)
    sampling_rate: float | None = None
    """The chance of each device, if the cohort is drawn by Poisson sampling."""


class Method(EligibilityRule):
    """A job-wide variation on the plain round. The hooks stand in the order of a round, and do nothing by default."""

    def greet(self, hello: Hello) -> Hello:
        """Return the greeting with what devices should know about this method."""
        return hello

    def hear(self, event: MethodEvent) -> None:
        """Take an event from outside the fleet."""

    def admit(self, stage: Stage, admission: Admission) -> Admission:
        """Narrow down who may take part, or change how many must."""
        return admission

    def reorder(self, ranked: list[Candidate]) -> list[Candidate]:
        """Change the ranking from which a training cohort is taken."""
        return ranked

    def prepare(self, stage: Stage, candidates: Sequence[Candidate], cohort: Sequence[Candidate]) -> None:
        """Get ready for a round that is about to open."""

    def round_type(self, stage: Stage, cohort: Sequence[Candidate]) -> type[Round] | None:
        """Return the kind of round to open, if not a plain one."""
        return None

    def aggregator(self, stage: Stage, weights: Floats, sent: Floats) -> Aggregator | None:
        """Return what merges the round's updates, if not the partitioned average."""
        return None

    def quorum(self, round: Round, quorum: int) -> int:
        """Return the fewest results with which the round is committed."""
        return quorum

    def starting_weights(self, member: Candidate, submodel: Submodel, common: BroadcastWeights) -> BroadcastWeights:
        """Return what a member is sent, given its slice of the common model."""
        return common

    def configure(self, round: Round, assignments: Sequence[Assignment]) -> None:
        """Change the cohort's tasks, and how their uploads are read, before they are sent."""

    def opened(self, round: Round) -> Sequence[Save]:
        """Act on a new round, whose tasks are sent only after the actions that this returns."""
        return ()

    def closing(self, round: Round) -> None:
        """Look at a round whose sums are complete, before they are merged."""

    def closed(self, round: Round, outcome: Outcome) -> None:
        """Act on a round that has closed, before the state is saved."""

    def take_actions(self) -> Sequence[MethodAction]:
        """Return, and forget, what the method has to send."""
        return ()


def calibrating_all_it_holds(task: Task, round: Round) -> Task:
    """Have a task that gathers batch-norm statistics with its update do so for every tier that lies within its own."""
    if not (round.stage.is_numbered and task.measure):
        return task
    model = round.context.model
    width = model.tier(task.tier).width
    return replace(task, measure=",".join(tier.name for tier in model.tiers if tier.width <= width))
