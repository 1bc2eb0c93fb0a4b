"""The agent: a machine from (event, now) to actions. MQTT and the emulator drive the same one.

    hello -> fetch the card -> idle -> task -> fetch graphs and weights -> work -> result -> verdict -> idle

Work may pause for exchanges with the gateway, any number of times.

Nothing here depends on a message arriving once. A report says where the device stands, and the gateway
answers with whatever it has missed.
"""

import logging
from collections.abc import Callable, Collection, Sized
from dataclasses import dataclass, replace
from math import ceil, inf

import msgspec

from tierfed.boards import Board
from tierfed.card import Blob, Card
from tierfed.errors import ProtocolError, TierfedError
from tierfed.protocol import messages
from tierfed.protocol.events import Connected, Event, Packet
from tierfed.protocol.exchange import Conversation
from tierfed.protocol.messages import (
    Chunk,
    Decline,
    Done,
    Hello,
    Message,
    Note,
    Offer,
    Ping,
    Pull,
    Report,
    Task,
    Verdict,
    precedes,
)
from tierfed.protocol.transfer import BlobReceiver, chunk_for, serve
from tierfed.schema import Schema
from tierfed_agent.client.consent import Consent
from tierfed_agent.client.model_download import ModelFetcher
from tierfed_agent.client.reports import Reporter
from tierfed_agent.client.task_blobs import MAX_CARD_BYTES, TaskBlobs
from tierfed_agent.hardware.interface import Hardware
from tierfed_agent.storage.cache import Cache, KeptDownload
from tierfed_agent.storage.protection import Protection
from tierfed_agent.storage.state import AgentState, Keep, Pending
from tierfed_agent.tasks.meter import AT_THE_RESERVE, Meter
from tierfed_agent.tasks.worker import Finished, Paused, Work

SHARE_FOR_WORK = 0.9
"""Of the time until the deadline. The rest is for the upload."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Save:
    """Make this state durable before carrying out the actions that follow."""

    state: AgentState


@dataclass(frozen=True)
class Sleep:
    """An event: the device is about to sleep, and says for how long."""

    seconds: float


Action = Packet | Work | Save | Keep | Done
"""`Done` means that the job has ended."""


class Agent:
    def __init__(
        self,
        device: str,
        hardware: Hardware,
        data: Callable[[Schema], Sized],
        state: AgentState,
        tier: str | None = None,
        formats: Collection[str] = ("onnx",),
        held: Collection[str] = (),
        profile: Board | None = None,
        cache: Cache | None = None,
        held_schema: Schema | None = None,
        consent: Consent | None = None,
    ) -> None:
        """It fetches finished models in these `formats`, except the files whose digests are `held`.

        `held_schema` describes the data that those files take.
        """
        self.id = device
        self._consent = consent or Consent()
        self.state = state.withholding() if self._consent.demands_more_than(state.protection) else state
        self._too_little_noise: str | None = None
        """The objection to a task with too little noise. It stands until the job changes."""
        self.cache = cache or Cache()
        self._hardware = hardware
        self._reporter = Reporter(device, hardware, data, tier, profile)
        self._hello: Hello | None = None
        self._card: Card | None = None
        self._supplies = TaskBlobs(self.cache)
        self._models = ModelFetcher(self._send, formats, held, self.cache, held_schema)
        self._done: Done | None = None
        self._download: BlobReceiver | None = None
        self._task: Task | None = None
        self._task_ends = inf
        self._last_task: str | None = None
        self._meter: Meter | None = None
        """Set while a worker has a task, which may be one that was abandoned."""
        self._working_on: Task | None = None
        self._conversation: Conversation | None = None
        self._paused: Paused | None = None
        self._work_ends = inf
        self._wakes_at = -inf
        self._actions: list[Action] = []

    @property
    def wake_at(self) -> float:
        asking = self._conversation.wake_at if self._conversation else inf
        return min(self._reporter.due_at, self._models.wake_at, self._download.retry_at if self._download else asking)

    @property
    def busy(self) -> bool:
        return bool(self._task or self._meter)

    def handle(self, event: Event | Finished | Sleep, now: float) -> list[Action]:
        try:
            match event:
                case Connected():
                    self._wakes_at = -inf
                    self._report(now)
                    if self._download:
                        self._send(self._download.pull(now))
                    elif self._conversation:
                        self._conversation.repeat(now)
                case Packet():
                    self._receive(messages.parse(messages.DOWN, event.kind, event.payload), now)
                case Finished():
                    self._finish(event, now)
                case Sleep():
                    self._sleep(event.seconds, now)
                case _:
                    self._tick(now)
        except ProtocolError as error:
            log.warning("%s ignored a message: %s", self.id, error)
        if self._done and not self._models.busy:
            self._actions.append(self._done)
            self._done = None
        actions = self._actions
        self._actions = []
        return actions

    def _send(self, message: Message) -> None:
        self._actions.append(Packet.of(self.id, message))

    def _save(self, state: AgentState) -> None:
        self.state = state
        self._actions.append(Save(state))

    def _receive(self, message: Message, now: float) -> None:
        pending = self.state.pending
        conversation = self._conversation
        match message:
            case Hello():
                self._greet(message, now)
            case Note() if conversation and self._paused and message.task == self._last_task:
                conversation.noted(message, self._paused.ask.largest_answer, now)
            case Chunk() | Pull() if conversation and conversation.wants(message):
                if answer := conversation.receive(message, now):
                    self._resume(answer, now)
            case Task() if pending and pending.result.task == message.id and not self._task:
                self._send(pending.result)
            case Task() if self._is_past(message.id):
                log.debug("%s ignored the late task %s", self.id, message.id)
            case Task() if message.id != self._last_task:
                self._accept(message, now)
            case Task() if not self._task:
                self._send(Decline(task=message.id, reason="it has already given up this task"))
            case Offer() if self._hello and self._takes_models():
                self._models.offered(message, chunk_for(self._reporter.link, self._hello.chunk), now)
            case Chunk() if self._models.wants(message):
                if keep := self._models.receive(message, now):
                    self._actions.append(keep)
                if not self._models.busy:
                    self._report(now)
            case Chunk() if self._download:
                self._take(self._download, message, now)
            case Pull() if pending and self._hello and pending.result.upload == message.blob:
                for chunk in serve(pending.upload, message, self._hello.chunk):
                    self._send(chunk)
            case Verdict() if pending and pending.result.task == message.task:
                self._save(self.state.settled(message.used))
                if self._task and self._task.id == message.task:
                    self._abandon(now)
            case Verdict() if self._task and self._task.id == message.task:
                self._abandon(now)
            case Done():
                self._done = message

    def _takes_models(self) -> bool:
        """A model that works here is not given up for one of a job that the device's data does not fit."""
        if self._models.schema is None:
            return True
        if not self._card:
            return False
        return self._card.data == self._models.schema or not self._reporter.misfit

    def _is_past(self, task: str) -> bool:
        """A late copy of a task must neither displace a newer one, nor be trained a second time."""
        done = self.state.pending.result.task if self.state.pending else self.state.last
        return task == done or any(precedes(task, other) for other in (done, self._last_task) if other)

    def _tick(self, now: float) -> None:
        self._models.tick(now)
        if self._conversation:
            self._conversation.tick(now)
        if self._download and now >= self._download.retry_at:
            if self._task and now >= self._task_ends:
                self._give_up("the download did not end before the deadline", now)
            else:
                self._send(self._download.retry(now))
        if now >= self._reporter.due_at:
            self._report(now, routine=True)

    def _greet(self, hello: Hello, now: float) -> None:
        if hello.size > MAX_CARD_BYTES:
            raise ProtocolError(f"a card of {hello.size:,} bytes is over the limit of {MAX_CARD_BYTES:,}")
        known = self._hello
        self._hello = hello
        if hello != known:
            self._too_little_noise = None
        if self.state.run is None:  # Its first job binds it, even if its data has yet to be mended.
            self._remember(self._consent.after_greeting(self.state.protection, hello))
        if known and (known.run, known.card) == (hello.run, hello.card) and (self._card or self._download):
            if self._card:
                self._report(now)
            return
        self._card = self._last_task = None
        if self._task:
            self._abandon(now)
        if hello.run != self.state.run:
            self._save(self.state.in_run(hello.run))
        if contents := self._supplies.cached(card := Blob(digest=hello.card, size=hello.size)):
            self._download = None
            self._join(contents, now)
        else:
            self._fetch(card, now)

    def _remember(self, protection: Protection) -> None:
        """Save the protection that the device holds the gateway to, and send nothing that was made under less."""
        known = self.state.protection
        if protection == known:
            return
        state = replace(self.state, protection=protection)
        self._save(state.withholding() if known.shortfall(protection) else state)
        log.info("%s holds the gateway to this protection: %s", self.id, protection)

    def _fetch(self, blob: Blob, now: float) -> None:
        assert self._hello
        self._download = KeptDownload(blob, chunk_for(self._reporter.link, self._hello.chunk), now, self.cache)
        self._send(self._download.pull(now))

    def _take(self, download: BlobReceiver, chunk: Chunk, now: float) -> None:
        try:
            if pull := download.receive(chunk, now):
                self._send(pull)
            if not download.complete:
                return
            self._download = None
            contents = download.contents()
            if not self._task:
                self._join(contents, now)
                return
            assert self._card
            if download.blob.digest in (self._task.weights, self._task.patch):
                self._reporter.downloaded(len(contents) - download.resumed_at, now - download.started)
            self._supplies.take(self._task, self._card, download.blob.digest, contents)
            self._proceed(self._task, now)
        except ProtocolError as error:
            if not self._task:
                raise
            self._give_up(str(error), now)

    def _join(self, contents: bytes, now: float) -> None:
        """A device that does not fit the job stays in it, and reports why until the data or the job has changed."""
        self._card = self._supplies.join(contents)
        log.info("%s joined the job", self.id)
        self._report(now)

    def _accept(self, task: Task, now: float) -> None:
        if self._meter and self._task:
            self._send(Decline(task=task.id, reason="it is still busy with an earlier task"))
            return
        if not (self._card and self._hello):
            return  # The gateway repeats the task once this device reports that it has the card.
        if self.state.pending:
            self._save(self.state.settled(task.used == self.state.pending.result.task))
        self._drop_task()
        self._task = task
        self._last_task = task.id
        self._task_ends = now + task.seconds
        if objection := self._consent.objection_to_task(self.state.protection, self._hello, task):
            if task.noise:  # The gateway charges the budget for each such task, so it must hear that none will do.
                self._too_little_noise = objection
            self._give_up(objection, now)
            return
        self._remember(self._consent.after_task(self.state.protection, self._hello, task))
        if (charge := self._hardware.battery()) is not None and charge <= task.reserve:
            self._give_up(AT_THE_RESERVE, now)
            return
        try:
            self._proceed(task, now)
        except TierfedError as error:
            self._give_up(str(error), now)

    def _proceed(self, task: Task, now: float) -> None:
        """Fetch the next blob that the task lacks, or start work."""
        assert self._card
        if missing := self._supplies.lacking(task, self._card):
            self._fetch(missing, now)
            return
        self._download = None
        if self._meter:
            return  # An abandoned task has a batch to end.
        self._working_on = task
        self._work_ends = now + SHARE_FOR_WORK * (self._task_ends - now)
        self._meter = Meter(self._hardware, task.reserve, self._work_ends - now)
        blobs = self._supplies.hand_over(task, self._card)
        self._actions.append(Work(self.id, task, self._card, blobs, self.state, self._meter))

    def _ask(self, task: Task, paused: Paused, now: float) -> None:
        assert self._hello
        if paused.ask.pending:
            self._save(replace(self.state, pending=paused.ask.pending))
        chunk = chunk_for(self._reporter.link, self._hello.chunk)
        self._conversation = self._conversation or Conversation(task.id, chunk, self._send)
        self._paused = paused
        self._conversation.ask(paused.ask.contents, now)

    def _resume(self, answer: bytes, now: float) -> None:
        assert self._task and self._card
        self._meter = Meter(self._hardware, self._task.reserve, self._work_ends - now)
        paused = self._paused
        self._paused = None
        self._actions.append(Work(self.id, self._task, self._card, {}, self.state, self._meter, paused, answer))

    def _drop_task(self) -> None:
        self._task = self._download = self._conversation = self._paused = None

    def _finish(self, finished: Finished, now: float) -> None:
        self._reporter.worked(finished.usage)
        task = self._task
        self._meter = None
        if task and task is not self._working_on:
            if not self._download:
                self._proceed(task, now)
            return
        if task and isinstance(finished.outcome, str):
            self._give_up(finished.outcome, now)
            return
        if task and isinstance(finished.outcome, Paused):
            self._ask(task, finished.outcome, now)
            return
        self._drop_task()
        if task and isinstance(finished.outcome, Pending):
            result = finished.outcome.result
            self._actions += [finished.keep] if finished.keep else []
            self._save(replace(self.state, pending=finished.outcome))
            self._send(result)
            if result.steps:
                loss = "" if result.loss is None else f", loss {result.loss}"
                log.info("%s trained %s for %d steps%s", self.id, task.tier, result.steps, loss)
        self._report(now)

    def _give_up(self, reason: str, now: float) -> None:
        assert self._task
        log.warning("%s declined a task: %s", self.id, reason)
        self._send(Decline(task=self._task.id, reason=messages.brief(reason)))
        self._drop_task()
        self._report(now)

    def _abandon(self, now: float) -> None:
        """Drop a task that the gateway no longer wants."""
        self._drop_task()
        if self._meter:
            self._meter.stopped = "the round closed"
        else:
            self._report(now)

    def _sleep(self, seconds: float, now: float) -> None:
        self._wakes_at = now + seconds
        if self._task:
            self._send(Decline(task=self._task.id, reason="it is going to sleep"))
        self._drop_task()
        if self._meter:
            self._meter.stopped = "it is going to sleep"
        self._report(now)

    def _describe(self, report: Report) -> Report:
        """For a client that is more than a device."""
        return report

    def _review_job(self) -> str | None:
        """Look at the data and at the job's protection, and return any objection to that protection.

        A job that the data does not fit leaves no mark, so that the operator can switch back from it.
        """
        self._reporter.check_data(self._card)
        if not (self._card and self._hello):
            return None
        if not self._reporter.misfit:
            self._remember(self._consent.after_greeting(self.state.protection, self._hello))
        protection = self.state.protection
        if self._task and self._consent.objection_to_task(protection, self._hello, self._task):
            self._drop_task()
            if self._meter:
                self._meter.stopped = "the job's protection has changed"
        return self._consent.objection_to_job(protection, self._hello) or self._too_little_noise

    def _report(self, now: float, routine: bool = False) -> None:
        objection = self._review_job()
        if objection and routine:  # A ping is answered with a greeting, in case one with better terms was lost.
            self._send(Ping())
        awaited = self.state.pending.result.task if self.state.pending else None
        report = msgspec.structs.replace(
            self._describe(self._reporter.read(bool(self._card) and not self._last_task, objection)),
            run=self.state.run if self._card else None,
            task=self._task.id if self._task else awaited,
            busy=self.busy,
            models=self._models.dealt_with,
            wakes=ceil(self._wakes_at - now) if now < self._wakes_at else None,
        )
        if self._reporter.should_send(report, self._hello if self._card else None, routine, now):
            self._send(report)
        if report.wakes:
            self._reporter.due_at = self._wakes_at
