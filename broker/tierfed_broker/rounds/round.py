"""One open round: its tasks, the uploads on their way in, and closing it."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf
from zlib import crc32

import numpy as np
from msgspec.structs import replace

from tierfed.card import Blob
from tierfed.errors import ProtocolError
from tierfed.protocol import upload
from tierfed.protocol.messages import Chunk, Message, Note, Pull, Result
from tierfed.protocol.transfer import BlobReceiver
from tierfed.screening.findings import WRONG_DATA
from tierfed.util.arrays import Floats
from tierfed.workload import first_download
from tierfed_broker.aggregation import Aggregator, Update
from tierfed_broker.rounds.alarms import Alarms
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.clipping import Clipping
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.screening.suspects import Suspects
from tierfed_broker.rounds.stage import Stage
from tierfed_broker.rounds.sums import RoundSums
from tierfed_broker.rounds.weighting import reach, weighed
from tierfed_broker.status import OpenRound, TaskStatus

GRACE = 10.0
"""The seconds that a round waits for a chosen device to come back after its connection drops."""

Send = Callable[[str, Message], None]


@dataclass
class Round:
    """A plain, synchronous round. It takes each device's result, and closes once it has all or enough of them."""

    stage: Stage
    context: RunContext
    version: int
    """The number of rounds that are merged into its weights."""
    position: int
    """The rounds done, as the schedules and the tasks' seeds count them. Only a child gateway counts otherwise."""
    weights: Floats
    sent: Floats
    """Those weights at the precision that devices get."""
    aggregator: Aggregator
    suspects: Suspects
    send: Send
    quorum: int = 1
    assignments: dict[str, Assignment] = field(default_factory=dict)
    open: dict[str, Assignment] = field(default_factory=dict)
    accepted: dict[str, Assignment] = field(default_factory=dict)
    blobs: dict[str, bytes] = field(default_factory=dict)
    """The weights and batch-norm statistics that the cohort may pull, by digest."""

    def __post_init__(self) -> None:
        self.alarms = Alarms(self.open)
        clipping = self.stage.clipping(self.context) or Clipping(self.context.record, self.context.job)
        # In a cycle with its sums, a closed round would hold its copies of the model until garbage was next collected.
        weigh = partial(type(self)._weighed, weakref.proxy(self))
        self.sums = RoundSums(self.context, self.aggregator, self.suspects, self.assignments, weigh, clipping)
        self._longest_reach = 0.0
        self._may_close_early = False

    @property
    def is_complete(self) -> bool:
        return self._may_close_early or not self.open

    @property
    def vacancies(self) -> int:
        """The number of further devices that could join the round now."""
        return 0

    def seed_for(self, device: str) -> int:
        """Return the seed of a device's task. It follows from the job's seed, so a run can be repeated."""
        number = self.position + self.stage.closing if self.stage.trains else self.position
        entropy = [self.context.job.seed, number, crc32(device.encode())]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def carried_over(self) -> dict[str, Assignment]:
        """Return the unfinished tasks that go on into the next round, once this one has been committed."""
        return {}

    def paid_for(self) -> list[Assignment]:
        """Return the tasks whose energy counts toward this round."""
        return list(self.assignments.values())

    def ends_at(self, now: float) -> float:
        """Return the last of the open tasks' deadlines, if every sleeper wakes when it should."""
        ends = (
            assignment.ends if assignment.due is None else assignment.due + assignment.task.seconds
            for assignment in self.open.values()
        )
        return max((now, *ends))

    def describe(self, now: float) -> OpenRound:
        tasks = {
            name: TaskStatus(tier=assignment.task.tier, state=assignment.state, reason=assignment.failure)
            for name, assignment in self.assignments.items()
        }
        left = self.ends_at(now) - now
        title = f"round {self.version + 1}" if self.stage.is_numbered else str(self.stage)
        return OpenRound(title=title, quorum=self.quorum, seconds_left=left, tasks=tasks)

    def adopt(self, device: str, assignment: Assignment) -> None:
        """Make a task part of the round."""
        self.assignments[device] = assignment
        self.open[device] = assignment
        self.alarms.watch(device)
        self.blobs |= assignment.payload.blobs
        self._longest_reach = max(self._longest_reach, reach(assignment.task, assignment.steps))

    def holds(self, device: str, task: str | None) -> bool:
        """Say whether that is the device's task in this round."""
        return device in self.assignments and self.assignments[device].task.id == task

    def reported(self, device: str, task: str | None, busy: bool, now: float) -> None:
        """Repeat the task to a device that has missed it, or whose result was lost."""
        assignment = self.open.get(device)
        if not assignment:
            return
        came_back = assignment.lost_at < inf
        knows_task = task == assignment.task.id
        assignment.lost_at = inf
        if assignment.download and not knows_task:  # It restarted, and lost its upload.
            assignment.result = None
            assignment.download = None
        if assignment.conversation and assignment.conversation.heard and not knows_task:
            self.fail(device, "restarted during its task")
        elif assignment.download:
            if came_back:
                self.send(device, assignment.download.pull(now))
        elif not (busy and knows_task) and assignment.ends - now > 0.1:
            assignment.was_repeated = True
            self.send(device, replace(assignment.task, seconds=round(assignment.ends - now, 2)))

    def put_off(self, device: str, due: float, given_up_at: float) -> None:
        """Keep a task until its device wakes."""
        assignment = self.open[device]
        assignment.due = due
        assignment.ends = given_up_at
        assignment.lost_at = inf
        self.alarms.watch(device)

    def take_up(self, device: str, seconds: float, now: float) -> None:
        """Give a device that has woken so many seconds for its task. It counts as back from a lost connection."""
        assignment = self.open[device]
        assignment.due = None
        assignment.started = now
        assignment.ends = now + seconds
        assignment.lost_at = now

    def leave_seats_empty(self) -> None:
        """Note that nobody can be found for the round's vacancies."""

    def went_offline(self, device: str, now: float) -> None:
        if assignment := self.open.get(device):
            assignment.lost_at = min(assignment.lost_at, now + GRACE)

    def fail(self, device: str, reason: str) -> None:
        """End a device's task without a result."""
        if assignment := self.open.pop(device, None):
            assignment.failure = reason
            assignment.download = None
            self._may_close_early = self._has_enough()

    def announce(self, device: str, result: Result, now: float) -> None:
        """Take a device's result, and start to pull its upload."""
        assignment = self.assignments[device]
        if assignment.was_repeated and assignment.result and assignment.result.upload == result.upload:
            return
        if assignment.result or not assignment.open:
            raise ProtocolError(f"a repeated result for task {result.task}")
        reader = assignment.reader
        try:
            reader.check(assignment.task, result, self.context.job.limits, self._section_sizes(device))
        except ProtocolError as error:
            self._refuse(device, error)
            raise
        assignment.result = replace(result, loss=reader.loss(assignment.task, result))
        if not result.size:
            self._accept(device, b"")
            return
        assignment.download = BlobReceiver(Blob(digest=result.upload, size=result.size), assignment.chunk, now)
        self.send(device, assignment.download.pull(now))

    def receive(self, device: str, chunk: Chunk, now: float) -> None:
        """Take a chunk of an upload, and accept the upload once it is whole."""
        assignment = self.open.get(device)
        if not (assignment and assignment.download):
            return
        download = assignment.download
        try:
            if pull := download.receive(chunk, now):
                self.send(device, pull)
            if download.complete:
                assignment.seconds = now - assignment.started
                self._accept(device, download.contents())
        except ProtocolError as error:
            self._refuse(device, error)
            raise

    def converse(self, device: str, message: Note | Chunk | Pull, now: float) -> bool:
        """Take a message if it belongs to the exchanges within the device's task, and say whether it did."""
        assignment = self.open.get(device)
        if not (assignment and assignment.conversation):
            return False
        conversation = assignment.conversation
        belongs = message.task == assignment.task.id if isinstance(message, Note) else conversation.wants(message)
        if not belongs:
            return False
        try:
            if isinstance(message, Note):
                conversation.noted(message, self._largest_note(device, message.step), now)
            elif note := conversation.receive(message, now):
                self._hear(device, note, now)
        except ProtocolError as error:
            self._refuse(device, error)
            raise
        return True

    def tick(self, now: float) -> None:
        """End the tasks whose time is up, and ask again for what has not arrived."""
        for device, assignment in list(self.open.items()):
            if now >= assignment.lost_at:
                self.fail(device, "went offline during its task")
            elif now >= assignment.ends and not assignment.waiting:
                self.fail(device, _why_late(assignment))
            elif assignment.due is not None:
                continue
            elif assignment.download and now >= assignment.download.retry_at:
                self.send(device, assignment.download.retry(now))
            elif assignment.conversation:
                assignment.conversation.tick(now)

    def advance(self, now: float) -> None:
        """Let a round whose devices move in step go on to its next phase. This is called after every event."""

    def close(self) -> None:
        """Judge the updates that were held back, and complete the sums."""
        for name in self.sums.close(self.stage.is_numbered):
            assignment = self.accepted.pop(name)
            assignment.accepted = False
            assignment.failure = f"{WRONG_DATA}{self.context.record.devices[name].suspect}"

    def _section_sizes(self, device: str) -> dict[str, int]:
        assignment = self.assignments[device]
        return assignment.reader.sizes(assignment.task)

    def _largest_note(self, device: str, step: int) -> int:
        return self.assignments[device].reader.largest_note()

    def _hear(self, device: str, note: bytes, now: float) -> None:
        assignment = self.assignments[device]
        assert assignment.conversation
        assignment.conversation.answer(assignment.reader.answer(note))

    def _refuse(self, device: str, error: ProtocolError) -> None:
        self.assignments[device].bad = str(error)
        self.fail(device, f"refused: {error}")

    def _accept(self, device: str, blob: bytes) -> None:
        assignment = self.assignments[device]
        decoded = assignment.reader.read(assignment.task, upload.unpack(blob))
        self.sums.add(device, decoded, self._staleness_discount(assignment))
        if assignment.conversation:
            self.context.record.traffic.activations += assignment.conversation.bytes
        assignment.accepted = True
        assignment.download = None
        self.accepted[device] = self.open.pop(device)
        self._may_close_early = self._has_enough()

    def _weighed(self, update: Update, assignment: Assignment) -> Update:
        job = self.context.job
        return weighed(update, assignment, job, self.stage.weighting(job), self._longest_reach)

    def _staleness_discount(self, assignment: Assignment) -> float:
        return 1.0

    def _has_enough(self) -> bool:
        """Say whether to close without the devices that are still at work."""
        rules = self.context.job.round
        waits_for_all = rules.close_at == 1 and rules.over_select == 1
        if waits_for_all or not (self.stage.trains or self.stage.is_prelude) or len(self.accepted) < self.quorum:
            return False
        arrived = sum(assignment.samples * assignment.work for assignment in self.accepted.values())
        expected = sum(assignment.samples * assignment.work for assignment in self.assignments.values())
        has_most = len(self.accepted) >= rules.devices or arrived >= rules.close_at * expected
        updates = Counter(assignment.task.tier for assignment in self.accepted.values())
        return has_most and all(updates[assignment.task.tier] >= rules.per_tier for assignment in self.open.values())


def _why_late(assignment: Assignment) -> str:
    """Say that a device has missed the deadline, and name a first download that may be the cause."""
    member = assignment.member
    if assignment.due is not None:
        return "did not wake for its task"
    if size := first_download(member.plan, member.report):
        return f"missed the deadline, with {size / 1e6:.3g} MB of frozen weights to fetch; raise round.deadline"
    return "missed the deadline"
