"""The two types that say how a task is carried out: its kind, and the steps that a method may replace."""

from collections.abc import Callable
from dataclasses import dataclass

from tierfed.protocol.messages import Task
from tierfed.training.norm_statistics import NormStatistics
from tierfed.util.arrays import Floats
from tierfed_agent.storage.residual import Residual
from tierfed_agent.tasks.asking import MayAsk
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.outcome import Draft, Outcome
from tierfed_agent.tasks.train import Trained

Exposure = Callable[[Task], str | None]
"""Names what a task would reveal in spite of a protection, such as "a loss", or returns None if there is nothing."""


@dataclass(frozen=True)
class TaskKind:
    """One kind of task: the function that carries it out, the graphs that it needs, and what it reveals."""

    run: "Callable[[TaskContext, Procedure], MayAsk[Outcome]]"
    graphs: tuple[str, ...] = ()
    """The graphs of the task's tier that are fetched first. Those for `measure` and `nested` are fetched anyway."""
    nested_graph: str = "train"
    """The graph of each `nested` tier."""
    reveals_unmasked: Exposure | None = None
    """What it reveals that secure aggregation should hide. If unstated, a device that demands masking declines it."""
    reveals_without_noise: Exposure | None = None
    """What it reveals that the device's noise does not cover. If unstated, a device that demands noise declines it."""
    trains: bool = False
    """It changes weights, so the amount of masking and noise in the task must be what the device demands."""
    retains_weights: bool = False
    """The next task may well be on the same weights, so they stay in memory."""


@dataclass(frozen=True)
class Procedure:
    """How one task is carried out: its kind, and the steps that the kind's function calls.

    `plain.plain_procedure` gives the steps of plain federated learning, and each method replaces some of them.
    """

    kind: TaskKind
    graphs: tuple[str, ...]
    """The kind's graphs, and those that methods add."""
    preparations: tuple[Callable[[TaskContext], None], ...]
    """Each of these adjusts the context before the task starts."""
    calibrate: Callable[[TaskContext], MayAsk[dict[str, NormStatistics]]]
    """Measures the batch-norm statistics that the task asks for, by tier."""
    train: Callable[[TaskContext], MayAsk[Trained]]
    own_weights: Callable[[TaskContext, Floats], Residual | None]
    """Picks from the trained weights those that stay on the device, if any do."""
    guess: Callable[[TaskContext], bytes]
    """Predicts the classes of some samples, if the task asks for that and training has not done it."""
    add_update: Callable[[TaskContext, Draft], None]
    """Adds what the device has learned to an upload that is not masked."""
    deliver: "Callable[[TaskContext, Procedure, Draft], MayAsk[Outcome]]"
    """Turns all that was computed into the upload."""
