"""Carrying out a task: from downloaded weights to an upload. This is the slow part, and runs off the network thread."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tierfed.card import Card, Model
from tierfed.data import Dataset
from tierfed.errors import RunError, TierfedError
from tierfed.protocol.messages import Task, brief
from tierfed.schema import Schema
from tierfed.training.feeds import labels_held
from tierfed.util.onnx_session import Session
from tierfed_agent.data.screening import screen
from tierfed_agent.storage.state import AgentState, Keep, Pending
from tierfed_agent.tasks.asking import Ask, Asking, as_asking
from tierfed_agent.tasks.context import TaskContext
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
    graphs: TaskGraphs


@dataclass(frozen=True)
class Work:
    """An action of the agent: give this to a `Worker`, and feed back what it returns."""

    device: str
    task: Task
    card: Card
    blobs: Mapping[str, bytes]
    """The task's weights as float32, its norm statistics and its graphs, by the digests that name them."""
    state: AgentState
    meter: Meter
    paused: Paused | None = None
    """Where a paused task goes on from, now that the gateway's `answer` has come."""
    answer: bytes = b""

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


@dataclass(frozen=True)
class Worker:
    """Carries out tasks on the device's samples. No result depends on an earlier task."""

    data: DataSource
    sessions: Callable[[bytes], Session]
    """Loads a graph, or finds it loaded."""
    trainer: Trainer = sgd
    assemble: Callable[[Task, Trainer], Procedure] = field(kw_only=True)
    """Chooses the procedure for a task. It is `tierfed_agent.task_table.assemble`."""

    def perform(self, work: Work) -> Finished:
        """Run a task to its next question for the gateway, or to its end.

        This never raises: whatever goes wrong in one task, the device lives on and the gateway hears why.
        """
        try:
            with np.errstate(all="ignore"):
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
            graphs = work.paused.graphs
            graphs.meter = work.meter
            steps = work.paused.steps
        else:
            data = self.data(work.card.data)
            graphs = TaskGraphs(self.sessions, work.blobs, work.meter, len(data), work.task.batch)
            context = self._context(work, data, graphs)
            steps = self._start(context)
        try:
            ask = steps.send(work.answer) if work.paused else next(steps)
        except StopIteration as end:
            outcome: Outcome = end.value
            return Finished(outcome.as_pending(context), work.meter.usage, outcome.keep)
        return Finished(Paused(ask, steps, context, graphs), work.meter.usage)

    def _start(self, context: TaskContext) -> Asking[Outcome]:
        procedure = self.assemble(context.task, self.trainer)
        for prepare in procedure.preparations:
            prepare(context)
        return as_asking(procedure.kind.run(context, procedure))

    def _context(self, work: Work, data: Dataset, graphs: TaskGraphs) -> TaskContext:
        """Screen the device's samples, and gather all else that the task works on."""
        task = work.task
        schema = work.card.data
        if not len(data):
            raise RunError("it has no samples")
        screened = screen(data, schema, task, work.device)
        used = data.take(screened.rows) if len(screened.rows) < len(data) else data
        return TaskContext(
            task=task,
            model=work.model,
            schema=schema,
            weights=np.frombuffer(work.blobs[task.weights], "<f4"),
            data=data,
            rows=screened.rows,
            labels=labels_held(schema, used),
            session=graphs.load,
            meter=work.meter,
            held_out=screened.held_out,
            survey=screened.survey,
            state=work.state,
            blobs=work.blobs,
        )
