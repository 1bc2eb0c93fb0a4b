"""The agent: a machine from (event, now) to actions. MQTT and the emulator drive the same one.

    hello -> fetch the card -> idle -> task -> fetch graphs and weights -> work -> result -> verdict -> idle

Work may pause for exchanges with the gateway, any number of times. An agent with a duty cycle lasts for one wake-up,
and ends with `Asleep`.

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
    PROTOCOL,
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
    Rest,
    Task,
    Verdict,
    precedes,
)
from tierfed.protocol.transfer import BlobReceiver, chunk_for, serve
from tierfed.schema import Schema
from tierfed_agent.client.bookmark import Bookmark
from tierfed_agent.client.consent import Consent
from tierfed_agent.client.drift_watch import DriftWatch
from tierfed_agent.client.duty_cycle import Asleep, DutyCycle, WakeUp
from tierfed_agent.client.kept_features import KeptFeatures
from tierfed_agent.client.model_download import ModelFetcher
from tierfed_agent.client.reports import Reporter
from tierfed_agent.client.task_blobs import MAX_CARD_BYTES, TaskBlobs
from tierfed_agent.hardware.interface import Hardware
from tierfed_agent.storage.cache import Cache, KeptDownload
from tierfed_agent.storage.features import FeatureStore
from tierfed_agent.storage.memory import note_held
from tierfed_agent.storage.protection import Protection
from tierfed_agent.storage.state import AgentState, Keep, Pending
from tierfed_agent.tasks.meter import AT_THE_RESERVE, Meter
from tierfed_agent.tasks.worker import Finished, Paused, Work

SHARE_FOR_WORK = 0.9
"""The share of the time until the deadline that work may take. The rest is for the upload."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Save:
    """An action: make this state durable before carrying out the actions that follow."""

    state: AgentState


@dataclass(frozen=True)
class Sleep:
    """An event: the device is about to sleep, and says for how long."""

    seconds: float


Action = Packet | Work | Save | Keep | Done | Asleep
"""`Done` means that the job has ended."""


class Agent:
    """A device's side of the protocol. It does no I/O and no arithmetic, but returns actions for its driver."""

    runs_graphs = True
    """A subclass that hands its tasks on does not, and fetches no constants."""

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
        protocol: int = PROTOCOL,
        features: FeatureStore | None = None,
        duty_cycle: DutyCycle | None = None,
        wall_clock: Callable[[], float] | None = None,
        publish_rate: int | None = None,
    ) -> None:
        """Make an agent that fetches finished models in these `formats`, except those whose digests are `held`.

        `held_schema` describes the data that the held files take. A lower `protocol` keeps newer tasks away.
        """
        self.id = device
        self._consent = consent or Consent()
        if self._consent.demands_more_than(state.protection):
            state = state.withholding()
        self.state = state
        self._too_little_noise: str | None = None
        """The objection to a task with too little noise. It stands until the job changes."""
        self.cache = cache or Cache()
        self._features = KeptFeatures(features or FeatureStore())
        self._drift = DriftWatch(self.cache, wall_clock)
        self._hardware = hardware
        self._reporter = Reporter(device, hardware, data, tier, profile)
        self._reporter.protocol = protocol
        self._reporter.duty_cycle = duty_cycle
        self._reporter.publish_rate = publish_rate
        self._hello: Hello | None = None
        self._card: Card | None = None
        self._blobs = TaskBlobs(self.cache, self.runs_graphs)
        self._models = ModelFetcher(self._send, formats, held, self.cache, self._blobs.constants, held_schema)
        self._done: Done | None = None
        """The news that the job has ended, which is held back until the models have been fetched."""
        self._download: BlobReceiver | None = None
        """The download of the card, or of a blob for the task."""
        self._task: Task | None = None
        self._task_ends = inf
        self._last_task: str | None = None
        """The id of the newest task that it has accepted or declined."""
        self._meter: Meter | None = None
        """Set while a worker has a task, which may be one that was abandoned."""
        self._working_on: Task | None = None
        """The last task that was given to the worker."""
        self._conversation: Conversation | None = None
        """The exchanges with the gateway within the present task."""
        self._paused: Paused | None = None
        self._work_ends = inf
        self._asleep_until = -inf
        """When the device's sleep ends."""
        self._wake_up = WakeUp(duty_cycle)
        self._recalled_hello = self._read_bookmark() if duty_cycle else None
        """The greeting of an earlier wake-up, which is taken up when the device connects."""
        self._actions: list[Action] = []

    @property
    def wake_at(self) -> float:
        """The time at which the agent next needs a tick."""
        if self._wake_up.is_over:
            return inf
        due = [self._reporter.due_at, self._models.wake_at, self._wake_up.due_at]
        if self._download:
            due.append(self._download.retry_at)
        elif self._conversation:
            due.append(self._conversation.wake_at)
        return min(due)

    @property
    def busy(self) -> bool:
        """Whether it has a task, or its worker has yet to let go of one."""
        return bool(self._task or self._meter)

    def handle(self, event: Event | Finished | Sleep, now: float) -> list[Action]:
        """Take one event, and return the actions to carry out in order. A bad message is logged and ignored."""
        if self._wake_up.is_over:
            return []
        self._wake_up.note(now, isinstance(event, Connected))
        try:
            match event:
                case Connected():
                    self._on_connected(now)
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
        if self._models.is_waiting and not self._wake_up.is_over:
            self._take_models(now)
        if now >= self._wake_up.ends_at and not self._wake_up.is_over:
            self._fall_asleep(0, now)
        if self._download:
            self._models.give_way(self._download.blob)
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
        note_held(state.residual.values)
        if state.pending:
            note_held(state.pending.residual.values)
        self._actions.append(Save(state))

    def _on_connected(self, now: float) -> None:
        """Report, and repeat whatever the lost connection may have swallowed."""
        self._asleep_until = -inf
        self._drift.repeat()
        if hello := self._recalled_hello:
            self._recalled_hello = None
            self._greet(hello, now)
            return
        self._report(now)
        if self._download:
            self._send(self._download.pull(now))
        elif self._conversation:
            self._conversation.repeat(now)

    def _receive(self, message: Message, now: float) -> None:
        match message:
            case Hello():
                self._greet(message, now)
            case Task():
                self._on_task(message, now)
            case Note():
                if self._conversation and self._paused and message.task == self._last_task:
                    self._conversation.noted(message, self._paused.ask.largest_answer, now)
            case Chunk() | Pull() if self._conversation and self._conversation.wants(message):
                if answer := self._conversation.receive(message, now):
                    self._resume(answer, now)
            case Chunk():
                self._on_chunk(message, now)
            case Pull():
                self._serve_upload(message)
            case Verdict():
                self._on_verdict(message, now)
            case Offer() if self._hello and self._takes_models():
                self._models.offered(message, self._chunk_size(), now)
            case Done():
                self._done = message
            case Rest() if self._wake_up.cycle and not (self.busy or self._download or self._models.busy):
                self._fall_asleep(message.seconds, now)

    def _on_task(self, task: Task, now: float) -> None:
        """Accept a new task, or answer a repeated one with what has become of it."""
        pending = self.state.pending
        if pending and pending.result.task == task.id and not self._task:
            self._send(pending.result)
        elif self._is_past(task.id):
            log.debug("%s ignored the late task %s", self.id, task.id)
        elif task.id != self._last_task:
            self._accept(task, now)
        elif not self._task:
            self._send(Decline(task=task.id, reason="it has already given up this task"))

    def _on_chunk(self, chunk: Chunk, now: float) -> None:
        """Pass a chunk to the download of finished models, or else to that of the card or the task."""
        if self._models.wants(chunk):
            self._models.receive(chunk, now)
            self._take_models(now)
        elif self._download:
            self._take(self._download, chunk, now)

    def _take_models(self, now: float) -> None:
        """Go on with the finished models, if a blob of theirs is whole."""
        if keep := self._models.go_on(now, beside_a_task=bool(self._meter or self._paused)):
            self._actions.append(keep)
        if not self._models.busy:
            self._report(now)

    def _serve_upload(self, pull: Pull) -> None:
        pending = self.state.pending
        if pending and self._hello and pending.result.upload == pull.blob:
            for chunk in serve(pending.upload, pull, self._hello.chunk):
                self._send(chunk)

    def _on_verdict(self, verdict: Verdict, now: float) -> None:
        """Settle the pending result, and drop the task if it is still running."""
        pending = self.state.pending
        if pending and pending.result.task == verdict.task:
            self._save(self.state.settled(verdict.used))
        if self._task and self._task.id == verdict.task:
            self._abandon(now)

    def _chunk_size(self) -> int:
        """Return the size of chunk that suits the link, within the gateway's limit."""
        assert self._hello
        return chunk_for(self._reporter.link, self._hello.chunk)

    def _takes_models(self) -> bool:
        """Say whether to fetch offered models. One that works here is not given up for one that the data misfits."""
        if self._models.schema is None:
            return True
        if not self._card:
            return False
        return self._card.data == self._models.schema or not self._reporter.misfit

    def _is_past(self, task: str) -> bool:
        """Say whether a task is a late copy, which must neither displace a newer task nor be trained again."""
        done = self.state.pending.result.task if self.state.pending else self.state.last
        return task == done or any(precedes(task, other) for other in (done, self._last_task) if other)

    def _tick(self, now: float) -> None:
        """Retry whatever has timed out, and report if that is due."""
        self._models.tick(now)
        if self._conversation:
            self._conversation.tick(now)
        if self._download and now >= self._download.retry_at:
            if self._task and self._task_ends <= now < self._wake_up.ends_at:
                self._give_up("the download did not end before the deadline", now)
            else:
                self._send(self._download.retry(now))
        if now >= self._reporter.due_at:
            self._report(now, routine=True)

    def _greet(self, hello: Hello, now: float) -> None:
        """Take the gateway's greeting, and fetch the job's card unless the device has it."""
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
        self._card = None
        self._last_task = None
        if self._task:
            self._abandon(now)
        if hello.run != self.state.run:
            self._save(self.state.in_run(hello.run))
        card = Blob(digest=hello.card, size=hello.size)
        if contents := self._blobs.cached(card):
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
        self._download = KeptDownload(blob, self._chunk_size(), now, self.cache)
        self._send(self._download.pull(now))

    def _take(self, download: BlobReceiver, chunk: Chunk, now: float) -> None:
        """Take a chunk of the card or of a task's blob, and go on once the blob is whole."""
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
            self._learn_link(download, now)
            self._blobs.take(self._task, self._card, download.blob.digest, contents)
            self._proceed(self._task, now)
        except ProtocolError as error:
            if not self._task:
                raise
            self._give_up(str(error), now)

    def _learn_link(self, download: BlobReceiver | None, now: float) -> None:
        """Learn the link's rate from a task's weights, or from as much of its constants as has come."""
        task = self._task
        if not (download and download.pulled and task):
            return
        is_weights = download.complete and download.blob.digest in (task.weights, task.patch)
        if is_weights or download.blob.digest in self._blobs.constants.digests:
            self._reporter.downloaded(download.pulled, now - download.started)

    def _join(self, contents: bytes, now: float) -> None:
        """Read the card and join the job.

        A device that does not fit the job stays in it, and reports why until the data or the job has changed.
        """
        self._card = self._blobs.join(contents)
        self._features.join(self._card)
        for model in self._card.models.values():
            if (state := self.state.inheriting(model, self._card.data)) is not self.state:
                self._save(state)
        log.info("%s joined the job", self.id)
        self._report(now)

    def _accept(self, task: Task, now: float) -> None:
        """Start on a new task, or decline it for the device's protection or its battery."""
        if self._meter and self._task:
            self._send(Decline(task=task.id, reason="it is still busy with an earlier task"))
            return
        if not (self._card and self._hello):
            return  # The gateway repeats the task once this device reports that it has the card.
        if self.state.pending:
            self._save(self.state.settled(task.used == self.state.pending.result.task))
        self._drop_task()
        if self._wake_up.is_too_late_for(task.seconds, now):
            self._fall_asleep(0, now)
            return
        self._task = task
        self._last_task = task.id
        self._task_ends = min(now + task.seconds, self._wake_up.ends_at)
        if objection := self._consent.objection_to_task(self.state.protection, self._hello, task):
            if task.noise:  # The gateway charges the budget for each such task, so it must hear that none will do.
                self._too_little_noise = objection
            self._give_up(objection, now)
            return
        self._remember(self._consent.after_task(self.state.protection, self._hello, task))
        charge = self._hardware.battery()
        if charge is not None and charge <= task.reserve:
            self._give_up(AT_THE_RESERVE, now)
            return
        try:
            self._proceed(task, now)
        except TierfedError as error:
            self._give_up(str(error), now)

    def _proceed(self, task: Task, now: float) -> None:
        """Fetch the next blob that the task lacks, or start work."""
        assert self._card
        if missing := self._blobs.lacking(task, self._card):
            self._fetch(missing, now)
            return
        self._download = None
        if self._meter:
            return  # An abandoned task has a batch to end.
        self._working_on = task
        self._work_ends = now + SHARE_FOR_WORK * (self._task_ends - now)
        self._meter = Meter(self._hardware, task.reserve, self._work_ends - now)
        weights, blobs = self._blobs.hand_over(task, self._card)
        features = self._features.store
        work = Work(self.id, task, self._card, weights, blobs, self.state, self._meter, features=features)
        self._actions.append(work)

    def _ask(self, task: Task, paused: Paused, now: float) -> None:
        """Send the question of a paused task to the gateway."""
        if paused.ask.pending:
            self._save(replace(self.state, pending=paused.ask.pending))
        if not self._conversation:
            self._conversation = Conversation(task.id, self._chunk_size(), self._send)
        self._paused = paused
        self._conversation.ask(paused.ask.contents, now)

    def _resume(self, answer: bytes, now: float) -> None:
        """Give the paused task back to the worker, with the gateway's answer."""
        assert self._task and self._card and self._paused
        self._meter = Meter(self._hardware, self._task.reserve, self._work_ends - now)
        paused = self._paused
        self._paused = None
        weights = paused.context.weights
        work = Work(self.id, self._task, self._card, weights, {}, self.state, self._meter, paused, answer)
        self._actions.append(work)

    def _drop_task(self) -> None:
        self._task = None
        self._download = None
        self._conversation = None
        self._paused = None

    def _finish(self, finished: Finished, now: float) -> None:
        """Act on what the worker has returned."""
        self._reporter.worked(finished.usage)
        task = self._task
        self._meter = None
        outcome = finished.outcome
        if task is None:  # It was abandoned while the worker had it.
            self._drop_task()
            self._report(now)
        elif task is not self._working_on:  # A newer task has been waiting for the worker.
            if not self._download:
                self._proceed(task, now)
        elif isinstance(outcome, str):
            self._give_up(outcome, now)
        elif isinstance(outcome, Paused):
            self._ask(task, outcome, now)
        else:
            self._complete(task, outcome, finished.keep, now)

    def _complete(self, task: Task, pending: Pending, keep: Keep | None, now: float) -> None:
        """Save a task's result, and only then announce it."""
        self._drop_task()
        if keep:
            self._actions.append(keep)
        self._save(replace(self.state, pending=pending))
        result = pending.result
        self._send(result)
        if result.steps:
            loss = "" if result.loss is None else f", loss {result.loss}"
            log.info("%s trained %s for %d steps%s", self.id, task.tier, result.steps, loss)
        self._report(now)

    def _give_up(self, reason: str, now: float) -> None:
        """Decline the present task, and tell the gateway why."""
        assert self._task
        log.warning("%s declined a task: %s", self.id, reason)
        self._send(Decline(task=self._task.id, reason=messages.brief(reason)))
        self._learn_link(self._download, now)
        self._drop_task()
        self._report(now)

    def _abandon(self, now: float) -> None:
        """Drop a task that the gateway no longer wants."""
        self._learn_link(self._download, now)
        self._drop_task()
        if self._meter:
            self._meter.stopped = "the round closed"
        else:
            self._report(now)

    def _sleep(self, seconds: float, now: float) -> None:
        """Give up any task, and tell the gateway when the device will be back."""
        if self._wake_up.cycle:
            self._fall_asleep(seconds, now)
            return
        self._asleep_until = now + seconds
        if self._task:
            self._send(Decline(task=self._task.id, reason="it is going to sleep"))
        self._drop_task()
        if self._meter:
            self._meter.stopped = "it is going to sleep"
        self._report(now)

    def _fall_asleep(self, wanted: float, now: float) -> None:
        """End the wake-up. An unfinished task is not declined, since the gateway gives it again at the next."""
        seconds = ceil(self._wake_up.end(wanted, now))
        self._asleep_until = now + seconds
        self._learn_link(self._download, now)
        self._drop_task()
        if self._meter:
            self._meter.stopped = "it is going to sleep"
            self._meter = None
        self._report(now)
        self._models.set_aside()
        self._write_bookmark()
        self._actions.append(Asleep(seconds))

    def _write_bookmark(self) -> None:
        rates = self._reporter.rates
        Bookmark(
            hello=self._hello or self._recalled_hello,
            offer=self._models.dealt_with,
            held=frozenset(self._models.held),
            speed=rates.speed,
            link=rates.link,
        ).write(self.cache)

    def _read_bookmark(self) -> Hello | None:
        """Take up what the last wake-up noted down, and return its greeting if the device is still in that job."""
        bookmark = Bookmark.read(self.cache)
        self._reporter.rates.speed = bookmark.speed
        self._reporter.rates.link = bookmark.link
        if bookmark.held == self._models.held:
            self._models.dealt_with = bookmark.offer
        hello = bookmark.hello
        if hello and hello.run == self.state.run and self._blobs.cached(Blob(digest=hello.card, size=hello.size)):
            return hello
        return None

    def _describe(self, report: Report) -> Report:
        """Return the report to send. A subclass that is more than a device, such as a child gateway, amends it."""
        return report

    def _review_job(self, data: Sized | None, now: float) -> str | None:
        """Look at the data and at the job's protection, and return any objection to that protection.

        A job that the data does not fit leaves no mark, so that the operator can switch back from it.
        """
        if not (self._card and self._hello):
            return None
        if not self.busy:
            self._features.sweep(data, now)
        if not self._reporter.misfit:
            self._remember(self._consent.after_greeting(self.state.protection, self._hello))
        protection = self.state.protection
        if self._task and self._consent.objection_to_task(protection, self._hello, self._task):
            self._drop_task()
            if self._meter:
                self._meter.stopped = "the job's protection has changed"
        return self._consent.objection_to_job(protection, self._hello) or self._too_little_noise

    def _report(self, now: float, routine: bool = False) -> None:
        """Tell the gateway where the device stands. A `routine` report may be left out if it has no news."""
        data = self._reporter.check_data(self._card)
        objection = self._review_job(data, now)
        if objection and routine:  # A ping is answered with a greeting, in case one with better terms was lost.
            self._send(Ping())
        awaited = self.state.pending.result.task if self.state.pending else None
        introduce = bool(self._card) and not self._last_task
        report = msgspec.structs.replace(
            self._describe(self._features.added_to(self._reporter.read(introduce, objection), self._hello)),
            run=self.state.run if self._card else None,
            task=self._task.id if self._task else awaited,
            busy=self.busy,
            models=self._models.dealt_with,
            holds=self._blobs.constants.names,
            wakes=max(1, round(self._asleep_until - now)) if now < self._asleep_until else None,
        )
        if self._reporter.should_send(report, self._hello if self._card else None, routine, now):
            self._send(report)
        if report.wakes:
            self._reporter.due_at = self._asleep_until
        else:
            self._tell_of_drift(data, now)

    def _tell_of_drift(self, data: Sized | None, now: float) -> None:
        """Watch for drift if the gateway asks, the device's protection allows, and its model is one for this job."""
        if not (self._card and self._hello):
            return
        schema = self._card.data
        is_allowed = self._consent.allows_own_figures(self.state.protection, self._hello)
        self._drift.follow(self._hello.drift if is_allowed else 0, self._models.held)
        if self._models.suits(schema) and (drift := self._drift.look(schema, data, self._models.dealt_with, now)):
            self._send(drift)
