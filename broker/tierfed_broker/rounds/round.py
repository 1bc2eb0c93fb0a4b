"""One open round: its tasks, the uploads on their way in, and the sums so far."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf
from statistics import fmean

from msgspec.structs import replace

from tierfed.card import Blob, Model
from tierfed.errors import ProtocolError
from tierfed.job import Job
from tierfed.protocol.messages import Chunk, Message, Note, Pull, Result, rounded
from tierfed.protocol.transfer import BlobReceiver
from tierfed.scoring import Tally
from tierfed.screening.findings import WRONG_DATA, Severity
from tierfed.training.norm_statistics import NormStatistics
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation import Aggregator, Update
from tierfed_broker.aggregation.staleness import aged, discount
from tierfed_broker.aggregation.trimmed_mean import TrimmedMean
from tierfed_broker.aggregation.update_sketches import UpdateSketches
from tierfed_broker.methods.dp.budget import DPRoundParams
from tierfed_broker.rounds.alarms import Alarms
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.clipping import GROSS, Clipping, Ready
from tierfed_broker.rounds.screening.outsized import restrained
from tierfed_broker.rounds.screening.pooling import Pooling
from tierfed_broker.rounds.screening.suspects import Suspects
from tierfed_broker.rounds.uploads import DecodedUpload, check_result, read_upload
from tierfed_broker.rounds.weighting import reach, weighed
from tierfed_broker.stages.plan import Stage
from tierfed_broker.status import OpenRound, Status, TaskStatus

GRACE = 10.0
"""Seconds that a round waits for a chosen device to come back after its connection drops."""


@dataclass
class Round:
    stage: Stage
    version: int
    weights: Floats
    sent: Floats
    """Those weights at the precision that devices get."""
    job: Job
    model: Model
    aggregator: Aggregator
    status: Status
    traces: UpdateSketches
    send: Callable[[str, Message], None]
    suspects: Suspects
    terms: DPRoundParams | None = None
    """Of differential privacy."""
    quorum: int = 1

    def __post_init__(self) -> None:
        self.clipping = Clipping(self.status, self.job)
        self.asynchronous = self.job.server.mode != "sync" and self.stage.shared
        self.assignments: dict[str, Assignment] = {}
        self.open: dict[str, Assignment] = {}
        self.alarms = Alarms(self.open)
        self.accepted: dict[str, Assignment] = {}
        self.blobs: dict[str, bytes] = {}
        """The weights and norm statistics that the cohort may pull, by digest."""
        self.norms: dict[tuple[int, str], tuple[NormStatistics, Floats]] = {}
        """By version and tier: statistics, and the model at which they were taken."""
        self.traced: dict[str, Floats] = {}
        """What its updates leave in the traces, if they are used."""
        self.found: dict[str, DecodedUpload] = {}
        """What each device sent. Its update is here only while it waits to be judged."""
        self.tally = Tally()
        self.ranges: Floats | None = None
        self._longest = 0.0
        self._enough = False

    @property
    def complete(self) -> bool:
        return self._enough or not self.open

    @property
    def vacancies(self) -> int:
        """An asynchronous round replaces each device as it ends."""
        return self.job.round.devices - len(self.open) if self.asynchronous else 0

    def advance(self, now: float) -> None:
        """After each event, for a round whose devices move in step."""

    def describe(self, now: float) -> OpenRound:
        tasks = {
            name: TaskStatus(tier=one.task.tier, state=one.state, reason=one.failure)
            for name, one in self.assignments.items()
        }
        left = max((one.ends - now for one in self.open.values()), default=0.0)
        title = f"round {self.version + 1}" if self.stage.shared else str(self.stage)
        return OpenRound(title=title, quorum=self.quorum, seconds_left=max(0.0, left), tasks=tasks)

    def close(self) -> None:
        self.suspects.review(self.assignments, self.found)
        for name, found in sorted(self.found.items()):
            if found.update and self.suspects.severity(name) == Severity.WRONG:
                assignment = self.accepted.pop(name)
                assignment.accepted = False
                assignment.failure = f"{WRONG_DATA}{self.status.devices[name].suspect}"
            elif found.update:
                assignment = self.assignments[name]
                update = restrained(found.update, assignment, self.found, self.job.limits.share)
                self._add(self.clipping.take(update, assignment))
        self._pool()
        self._add(self.clipping.release())
        for name, excess in self.clipping.excess.items():
            if excess >= GROSS:
                self.assignments[name].bad = f"{excess * self.job.limits.clip:.3g} times as long as the fleet's"
        if isinstance(self.aggregator, TrimmedMean):
            for name in self.aggregator.silence(self.status.devices):
                self.assignments[name].bad = self.assignments[name].bad or "it opposes the fleet's"

    def adopt(self, device: str, assignment: Assignment) -> None:
        self.assignments[device] = self.open[device] = assignment
        self.alarms.watch(device)
        self.blobs |= assignment.blobs
        self._longest = max(self._longest, reach(assignment.task, assignment.steps))

    def holds(self, device: str, task: str | None) -> bool:
        return device in self.assignments and self.assignments[device].task.id == task

    def reported(self, device: str, task: str | None, busy: bool, now: float) -> None:
        """Repeat the task to a device that has missed it, or whose result was lost."""
        if not (assignment := self.open.get(device)):
            return
        came_back = assignment.lost_at < inf
        assignment.lost_at = inf
        if assignment.download and task != assignment.task.id:
            assignment.result = assignment.download = None  # It restarted and lost its upload.
        if assignment.conversation and assignment.conversation.heard and task != assignment.task.id:
            self.fail(device, "restarted during its task")
        elif assignment.download:
            if came_back:
                self.send(device, assignment.download.pull(now))
        elif not (busy and task == assignment.task.id) and assignment.ends - now > 0.1:
            self.send(device, replace(assignment.task, seconds=round(assignment.ends - now, 2)))

    def went_offline(self, device: str, now: float) -> None:
        if assignment := self.open.get(device):
            assignment.lost_at = min(assignment.lost_at, now + GRACE)

    def fail(self, device: str, reason: str) -> None:
        if assignment := self.open.pop(device, None):
            assignment.failure = reason
            assignment.download = None
            self._enough = self._has_enough()

    def announce(self, device: str, result: Result, now: float) -> None:
        assignment = self.assignments[device]
        if assignment.result or not assignment.open:
            raise ProtocolError(f"a repeated result for task {result.task}")
        try:
            self._check(device, result)
        except ProtocolError as error:
            self._refuse(device, error)
            raise
        losses = assignment.back.losses if assignment.back else None
        loss = rounded(fmean(losses)) if losses else None if assignment.task.quiet else result.loss
        assignment.result = replace(result, loss=loss)
        if not result.size:
            self._accept(device, assignment, b"")
            return
        assignment.download = BlobReceiver(Blob(digest=result.upload, size=result.size), assignment.chunk, now)
        self.send(device, assignment.download.pull(now))

    def converse(self, device: str, message: Note | Chunk | Pull, now: float) -> bool:
        """Whether the message belonged to the exchanges of the device's task."""
        if not ((assignment := self.open.get(device)) and (conversation := assignment.conversation)):
            return False
        if not (message.task == assignment.task.id if isinstance(message, Note) else conversation.wants(message)):
            return False
        try:
            if isinstance(message, Note):
                conversation.noted(message, self._largest_note(device, assignment, message.step), now)
            elif note := conversation.receive(message, now):
                self._hear(device, assignment, note, now)
        except ProtocolError as error:
            self._refuse(device, error)
            raise
        return True

    def receive(self, device: str, chunk: Chunk, now: float) -> None:
        assignment = self.open.get(device)
        if not assignment or not (download := assignment.download):
            return
        try:
            if pull := download.receive(chunk, now):
                self.send(device, pull)
            if download.complete:
                assignment.seconds = now - assignment.started
                self._accept(device, assignment, download.contents())
        except ProtocolError as error:
            self._refuse(device, error)
            raise

    def tick(self, now: float) -> None:
        for device, assignment in list(self.open.items()):
            if now >= assignment.lost_at:
                self.fail(device, "went offline during its task")
            elif now >= assignment.ends and not assignment.waiting:
                self.fail(device, "missed the deadline")
            elif assignment.download and now >= assignment.download.retry_at:
                self.send(device, assignment.download.retry(now))
            elif assignment.conversation:
                assignment.conversation.tick(now)

    def _largest_note(self, device: str, assignment: Assignment, step: int) -> int:
        return assignment.back.largest_note if assignment.back else 0

    def _hear(self, device: str, assignment: Assignment, note: bytes, now: float) -> None:
        assert assignment.conversation and assignment.back
        assignment.conversation.answer(assignment.back.answer(note))

    def _check(self, device: str, result: Result) -> None:
        check_result(result, self.assignments[device], self.job)

    def _refuse(self, device: str, error: ProtocolError) -> None:
        self.assignments[device].bad = str(error)
        self.fail(device, f"refused: {error}")

    def _accept(self, device: str, assignment: Assignment, blob: bytes) -> None:
        task = assignment.task
        traffic = self.status.traffic
        found = read_upload(blob, device, assignment, self.job, self.model)
        self.found[device] = dataclasses.replace(found, partials=[])
        if found.update and not self.suspects.must_wait(device, found, assignment):
            self._add(self.clipping.take(found.update, assignment))
            self.found[device].update = None
        for partial in found.partials:
            scale = discount(self.version - task.version, self.job.server)
            self.aggregator.add_partial(partial, assignment.site or 1.0, scale)
        for change in [found.update.change] if found.update else [one.mean for one in found.partials]:
            traffic.values += len(change.values)
            traffic.updates_float32 += 4 * change.length
        traffic.updates += found.update_bytes
        traffic.norm += found.norm_bytes
        traffic.activations += assignment.conversation.bytes if assignment.conversation else 0
        assignment.accepted = True
        assignment.download = None
        self.accepted[device] = self.open.pop(device)
        self._enough = self._has_enough()

    def _pool(self) -> None:
        """Pool all that the devices sent beside their updates."""
        accepted = self.accepted
        found = {name: self.found[name] for name in accepted}
        pooling = Pooling(
            self.suspects,
            vouched=frozenset(name for name in found if found[name].survey or accepted[name].site),
            counted={name: assignment.counted for name, assignment in accepted.items()},
            enabled=self.job.limits.screen,
        )
        norms = defaultdict[tuple[int, str], dict[str, NormStatistics]](dict)
        for name, contribution in found.items():
            for tier, statistics in contribution.norms.items():
                norms[accepted[name].task.version, tier][name] = statistics
        for key, by_device in norms.items():
            if pooled := pooling.norms(by_device, last_resort=not self.stage.shared):
                self.norms[key] = pooled, accepted[next(iter(by_device))].base
        if self.stage.kind == "evaluate" and found:
            ranges = {name: sent.ranges for name, sent in found.items() if sent.ranges is not None}
            self.ranges = pooling.ranges(ranges)
            schema = next(iter(accepted.values())).schema
            self.tally = pooling.tally(
                {name: sent.tally for name, sent in found.items()}, schema, self.job.limits.share
            )

    def _add(self, ready: Iterable[Ready]) -> None:
        for update, assignment in ready:
            self.aggregator.add(self._weighed(update, assignment))
            self.traced |= self.traces.left_by(update) if self.stage.shared else {}

    def _weighed(self, update: Update, assignment: Assignment) -> Update:
        update = weighed(update, assignment, self.job.round.weighting, self._longest)
        if not self.asynchronous:
            return update
        age = self.version - assignment.task.version
        return aged(update, age, assignment.base, self.weights, self.model, self.job.server)

    def _has_enough(self) -> bool:
        """Whether to close without those that are still at work."""
        rules = self.job.round
        server = self.job.server
        count = len(self.accepted)
        if self.asynchronous:
            return count >= (1 if server.mode == "per-arrival" else server.buffer or -(-rules.devices // 2))
        if self.stage.kind != "train" or count < self.quorum or rules.close_at == rules.over_select == 1:
            return False
        arrived, expected = (
            sum(one.samples * one.work for one in some.values()) for some in (self.accepted, self.assignments)
        )
        tiers = Counter(one.task.tier for one in self.accepted.values())
        return (count >= rules.devices or arrived >= rules.close_at * expected) and all(
            tiers[one.task.tier] >= rules.per_tier for one in self.open.values()
        )
