"""Carrying out a task: from downloaded weights to an upload. This is the slow part, and runs off the network thread."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from tierfed.card import FRONT, Card, Model
from tierfed.data import Dataset
from tierfed.errors import RunError, TierfedError
from tierfed.protocol.messages import Task, brief
from tierfed.schema import Schema
from tierfed.training.feeds import labels_held
from tierfed.training.keeping import front_end_name
from tierfed.util.arrays import Floats
from tierfed.util.onnx_session import Session
from tierfed_agent.data.screening import screen
from tierfed_agent.storage.features import FeatureStore
from tierfed_agent.storage.state import AgentState, Keep, Pending
from tierfed_agent.tasks.asking import Ask, Asking, as_asking
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.front_ends import FrontEnds
from tierfed_agent.tasks.graphs import TaskGraphs
from tierfed_agent.tasks.meter import Meter, Usage
from tierfed_agent.tasks.outcome import Outcome
from tierfed_agent.tasks.procedure import Procedure
from tierfed_agent.tasks.train import Trainer, sgd

DataSource = Callable[[Schema], Dataset]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Paused:
    """A task that waits for the gateway's answer to a question."""

    ask: Ask
    steps: Asking[Outcome]
    context: TaskContext


@dataclass(frozen=True)
class Work:
    """An action of the agent: give this to a `Worker`, and feed back what it returns."""

    device: str
    task: Task
    card: Card
    weights: Floats
    blobs: Mapping[str, bytes]
    """The task's norm statistics, constants and graphs, by the digests that name them."""
    state: AgentState
    meter: Meter
    paused: Paused | None = None
    """Where a paused task goes on from, now that the gateway's `answer` has come."""
    answer: bytes = b""
    features: FeatureStore = field(default_factory=FeatureStore)
    """Where the device keeps features. A paused task goes on with the store that it began with."""

    @property
    def model(self) -> Model:
        return self.card.models[self.task.model]


@dataclass(frozen=True)
class Finished:
    """An event for the agent: a `Worker` has done its `Work`."""

    outcome: Pending | Paused | str
    """The result, a question for the gateway, or why there is neither."""
    usage: Usage
    keep: Keep | None = None


def _keep_memory() -> None:
    """An emulator's process goes straight on to another device's task."""


@dataclass(frozen=True)
class Worker:
    """Carries out tasks on the device's samples. No result depends on an earlier task."""

    data: DataSource
    sessions: Callable[[bytes], Session]
    """Loads a graph, or finds it loaded."""
    trainer: Trainer = sgd
    assemble: Callable[[Task, Trainer], Procedure] = field(kw_only=True)
    """Chooses the procedure for a task. It is `tierfed_agent.task_table.assemble`."""
    release_memory: Callable[[], None] = field(default=_keep_memory, kw_only=True)
    """Has the runtime give back what its runs have taken."""

    def perform(self, work: Work) -> Finished:
        """Run a task to its next question for the gateway, or to its end.

        This never raises: whatever goes wrong in one task, the device lives on and the gateway hears why.
        """
        try:
            with np.errstate(all="ignore"), ExitStack() as afterwards:
                if work.task.model != FRONT:  # Split learning pauses in every step.
                    afterwards.callback(self.release_memory)
                return self._advance(work)
        except TierfedError as error:
            return Finished(brief(error), work.meter.usage)
        except Exception as error:
            log.debug("Task %s failed", work.task.id, exc_info=True)
            return Finished(brief(f"{type(error).__name__}: {error}"), work.meter.usage)

    def _advance(self, work: Work) -> Finished:
        if work.paused:
            context = work.paused.context
            context.meter = work.meter
            if context.front_ends:
                context.front_ends.meter = work.meter
            steps = work.paused.steps
        else:
            context = self._context(work)
            steps = self._start(context)
        try:
            ask = steps.send(work.answer) if work.paused else next(steps)
        except StopIteration as end:
            outcome: Outcome = end.value
            return Finished(outcome.as_pending(context), work.meter.usage, outcome.keep)
        finally:
            if context.front_ends:
                context.front_ends.note_ready(context.tiers, context.used_rows)
        return Finished(Paused(ask, steps, context), work.meter.usage)

    def _start(self, context: TaskContext) -> Asking[Outcome]:
        procedure = self.assemble(context.task, self.trainer)
        for prepare in procedure.preparations:
            prepare(context)
        return as_asking(procedure.kind.run(context, procedure))

    def _context(self, work: Work) -> TaskContext:
        """Screen the device's samples, and gather all else that the task works on."""
        task = work.task
        schema = work.card.data
        data = self.data(schema)
        if not len(data):
            raise RunError("it has no samples")
        screened = screen(data, schema, task, work.device)
        used = data.view(screened.rows) if len(screened.rows) < len(data) else data
        graphs = TaskGraphs(self.sessions, work.blobs)
        if any(tier.front_end for tier in work.model.tiers):
            graphs.front_ends = _front_ends(work, data, graphs)
            data = replace(data, x=graphs.front_ends.samples)
        return TaskContext(
            task=task,
            model=work.model,
            schema=schema,
            weights=work.weights,
            data=data,
            rows=screened.rows,
            labels=labels_held(schema, used),
            session=graphs.load,
            meter=work.meter,
            held_out=screened.held_out,
            survey=screened.survey,
            state=work.state,
            blobs=work.blobs,
            front_ends=graphs.front_ends,
            release_memory=self.release_memory,
        )


def _front_ends(work: Work, data: Dataset, graphs: TaskGraphs) -> FrontEnds:
    """Bring the device's kept features up to date with its data and its disk, for one task."""
    task = work.task
    samples = work.features.follow(data)
    trained = map(work.model.tier, task.tiers if task.kind in ("train", "gradient") else ())
    work.features.begin_task([front_end_name(tier) for tier in trained if tier.front_end])
    return FrontEnds(graphs.front_end, work.features, work.meter, samples)
