"""Carrying out a task: from downloaded weights to an upload. This is the slow part, and runs off the network thread."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tierfed.card import FRONT, Card, Model
from tierfed.compression import codec
from tierfed.data import Dataset
from tierfed.digests import digest
from tierfed.errors import RunError, TierfedError
from tierfed.protocol import upload
from tierfed.protocol.messages import Result, Task, brief, rounded
from tierfed.protocol.split_learning import SQUARES
from tierfed.schema import Schema
from tierfed.scoring import Tally
from tierfed.screening.findings import Finding, is_odd
from tierfed.training.feeds import labels_held
from tierfed.training.norm_statistics import NormStatistics
from tierfed.util.onnx_session import Session
from tierfed_agent.client.model_download import Keep
from tierfed_agent.data.screening import Screened, screen
from tierfed_agent.methods import personal
from tierfed_agent.methods.split import measure_front, train_front
from tierfed_agent.storage.residual import Residual
from tierfed_agent.storage.state import AgentState, Pending
from tierfed_agent.tasks.asking import Ask, Asking
from tierfed_agent.tasks.compress import compress
from tierfed_agent.tasks.context import TaskContext
from tierfed_agent.tasks.evaluate import guess, measure_norms, measure_ranges, poll, score
from tierfed_agent.tasks.meter import Meter, Usage
from tierfed_agent.tasks.self_check import check_inputs, check_labels
from tierfed_agent.tasks.train import DIVERGED, Trained, Trainer, sgd

DataSource = Callable[[Schema], Dataset]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Paused:
    ask: Ask
    steps: Asking[Pending]
    context: TaskContext


@dataclass(frozen=True)
class Work:
    """An action: give this to a `Worker`, and feed back what it returns."""

    device: str
    task: Task
    card: Card
    blobs: Mapping[str, bytes]
    """The task's weights as float32, its norm statistics and its graphs, by the digests that name them."""
    state: AgentState
    meter: Meter
    paused: Paused | None = None
    """With the gateway's `answer`, where a task goes on from."""
    answer: bytes = b""

    @property
    def model(self) -> Model:
        return self.card.models[self.task.model]


@dataclass(frozen=True)
class Finished:
    outcome: Pending | Paused | str
    """The result, a question for the gateway, or why there is neither."""
    usage: Usage
    keep: Keep | None = None


@dataclass(frozen=True)
class Worker:
    data: DataSource
    sessions: Callable[[bytes], Session]
    """Loads a graph, or finds it loaded."""
    trainer: Trainer = sgd

    def perform(self, work: Work) -> Finished:
        """Never raises: whatever goes wrong in one task, the device lives on and the gateway hears why."""
        try:
            with np.errstate(all="ignore"):
                return self._advance(work)
        except TierfedError as error:
            return Finished(brief(error), work.meter.usage)
        except Exception as error:
            log.debug("Task %s failed", work.task.id, exc_info=True)
            return Finished(brief(f"{type(error).__name__}: {error}"), work.meter.usage)

    def _advance(self, work: Work) -> Finished:
        """To the task's next question, or its end."""
        if work.paused:
            context = work.paused.context
            steps = work.paused.steps
            context.meter = work.meter
        else:
            context, screened = self._lesson(work)
            if work.task.kind == "keep":
                bare = work.blobs[context.tier.graphs["bare"].digest]
                keep, tally = personal.finish(context, bare, work.state.run or "", screened.held_out)
                sections = upload.encode_tally(tally, work.task.classes)
                return Finished(_pending(work, context, sections), work.meter.usage, keep)
            steps = self._steps(work, context, screened)
        try:
            return Finished(
                Paused(steps.send(work.answer) if work.paused else next(steps), steps, context), work.meter.usage
            )
        except StopIteration as end:
            return Finished(end.value, work.meter.usage)

    def _lesson(self, work: Work) -> tuple[TaskContext, Screened]:
        task = work.task
        data = self.data(work.card.data)
        if not len(data):
            raise RunError("it has no samples")
        screened = screen(data, work.card.data, task, work.device)
        rows = screened.rows
        context = TaskContext(
            task=task,
            model=work.model,
            schema=work.card.data,
            weights=personal.with_own(np.frombuffer(work.blobs[task.weights], "<f4"), work.state.own, task, work.model),
            data=data,
            rows=rows,
            labels=labels_held(work.card.data, data.take(rows) if len(rows) < len(data) else data),
            session=lambda owner, graph: self.sessions(work.blobs[owner.graphs[graph].digest]),
            meter=work.meter,
        )
        return context, screened

    def _steps(self, work: Work, context: TaskContext, screened: Screened) -> Asking[Pending]:
        task = work.task
        sections = {}
        trained = Trained(context.weights, 0, 0.0)
        is_front = task.model == FRONT
        residual = work.state.residual
        tally = Tally()
        checks_itself = task.screen == "device"
        finding = check_inputs(context, screened.survey) if checks_itself else None
        norms = (yield from measure_front(context)) if is_front and task.measure else measure_norms(context)
        if task.kind == "train":
            if is_front:
                trained, squares = yield from train_front(context)
                sections[upload.SQUARES] = SQUARES.pack(squares)
            else:
                trained = self.trainer(context)
            _check(trained, context)
        elif task.kind == "poll":
            trained = Trained(context.weights, 0, poll(context))
        elif task.kind == "evaluate":
            norm = codec.decode(work.blobs[task.norm], 2 * context.tier.norm_channels).dense() if task.norm else None
            norm = None if norm is None else norm.reshape(2, -1)
            tally = score(context, norm, screened.held_out)
            sections |= upload.encode_tally(tally, task.classes)
            if (ranges := measure_ranges(context, norm)) is not None:
                sections[upload.RANGES] = upload.encode_ranges(ranges)
        elif not norms:
            raise RunError(context.meter.stopped or "there was nothing to measure")
        guesses = trained.guesses or guess(context)
        if checks_itself:
            check_labels(context, guesses)
        if task.masked:
            from tierfed_agent.methods.secure_aggregation import (
                aggregate,  # Other jobs are spared the cryptography's memory.
            )

            def pending(shares: bytes, left: Residual) -> Pending:
                return _pending(work, context, {upload.SHARES: shares} if shares else {}, trained, left, finding)

            if is_odd(finding):
                norms = {name: NormStatistics(0, norm.moments) for name, norm in norms.items()}
            return (yield from aggregate(context, trained.weights, norms, tally.classes, residual, pending))
        if task.asks_for_survey and screened.survey:
            sections[upload.INPUTS] = screened.survey.pack()
        if guesses:
            sections[upload.GUESSES] = guesses
        short = task.kind == "train" and bool(task.check)
        sections |= {upload.norm_section(name): upload.encode_norm(one, short) for name, one in norms.items()}
        if task.means:
            sections |= personal.class_means(context, trained.weights)
        elif task.kind == "train" and task.share != "none":
            update, residual = compress(context, trained.weights, residual)
            sections |= update
        return _pending(work, context, sections, trained, residual, finding)


def _pending(
    work: Work,
    context: TaskContext,
    sections: Mapping[str, bytes],
    trained: Trained | None = None,
    left: Residual | None = None,
    finding: Finding | None = None,
) -> Pending:
    task = work.task
    blob = upload.pack(sections)
    state = work.state
    result = Result(
        task=task.id,
        upload=digest(blob),
        size=len(blob),
        samples=len(context.rows),
        steps=trained.steps if trained else 0,
        loss=rounded(trained.loss) if trained and task.kind in ("train", "poll") and not task.quiet else None,
        stopped=context.meter.stopped,
        suspect=brief(finding.cause) if finding else None,
        odd=is_odd(finding),
    )
    own = personal.own_part(context, trained.weights, state.own) if trained and trained.steps else state.own
    return Pending(result, blob, left or state.residual, own)


def _check(trained: Trained, context: TaskContext) -> None:
    tier = context.tier
    meter = context.meter
    if not trained.steps:
        raise RunError(f"{meter.stopped} before the first step")
    if trained.weights.shape != (tier.parameters,):
        raise RunError(f"the trainer returned shape {trained.weights.shape}, where ({tier.parameters},) is expected")
    if not (np.isfinite(trained.loss) and np.isfinite(trained.weights).all()):
        raise RunError(DIVERGED)
