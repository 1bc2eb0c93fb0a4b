"""A child gateway's link to its parent, which knows it as a device. It is the same agent, whose work is a round.

`Broker` gives its gateway `Options(parent=str(server))`, and keeps an `Uplink` open for as long as that runs.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from msgspec import structs

from tierfed.card import MAIN
from tierfed.digests import digest
from tierfed.errors import UsageError
from tierfed.protocol.events import Event, Packet
from tierfed.protocol.messages import MAX_SAMPLES, PROTOCOL, WITHOUT_PASSES, Done, Ping, Report, Result, rounded
from tierfed.util.names import check_id
from tierfed_agent.client.consent import Consent
from tierfed_agent.client.machine import Action, Agent, Sleep
from tierfed_agent.hardware.interface import Readings
from tierfed_agent.mqtt_driver import AgentDriver
from tierfed_agent.storage.state import AgentState, Pending
from tierfed_agent.tasks.passes import heads_sent, norms_sent
from tierfed_agent.tasks.worker import Finished, Work
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.gateway.parent import Parent
from tierfed_broker.methods.hierarchy.events import ParentNews, ParentReply, ParentTask, ParentTaskDropped
from tierfed_broker.methods.method import MethodAction, MethodEvent
from tierfed_broker.stages.passes.base import all_can_sum

CAN = "train,measure,evaluate,relay"
"""The capabilities that a child gateway reports to its parent."""
RETRY = 3.0
"""The retry interval, in seconds, while the parent cannot be reached."""
SHARE_FOR_THE_FLEET = 0.9
"""The share of a task's time that the child's own devices get. The rest is for merging."""
log = logging.getLogger(__name__)


class Uplink:
    """Keeps a child gateway signed in to its parent, and turns the parent's tasks into events for its coordinator."""

    def __init__(
        self, gateway: Gateway, tell: Callable[[MethodEvent], None], replies: SimpleQueue[MethodAction], parent: Parent
    ) -> None:
        """Start to connect to the parent, and keep trying until `close`.

        `tell` queues an event for the gateway, which answers in `replies`.
        """
        try:
            self._connect = partial(
                AgentDriver, check_id(parent.id), parent.server, parent.topics, folder=gateway.folder
            )
            self._driver = self._connect()
        except ValueError as error:
            raise UsageError(f"the id {parent.id!r} cannot be part of a topic; {error}") from error
        self._gateway = gateway
        self._tell = tell
        self._replies = replies
        self._closing = threading.Event()
        self._agent = _FleetAgent(parent.id, gateway)
        loops = (self._stay_connected, self._watch_parent)
        self._threads = [threading.Thread(target=loop, name="uplink", daemon=True) for loop in loops]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closing.set()
        self._driver.stop()
        for thread in self._threads:
            thread.join(10)

    def perform(self, work: Work) -> Finished:
        """Hand the task to the coordinator, and wait for its round."""
        task = work.task
        norms = norms_sent(task, work.model, work.blobs)
        heads = heads_sent(task, work.model, work.blobs)
        ends = time.monotonic() + SHARE_FOR_THE_FLEET * (work.meter.ends - time.monotonic())
        self._tell(ParentTask(self._agent.state.run or "", task, work.weights, norms, heads, ends))
        while not (work.meter.stopped or self._closing.is_set()) and time.monotonic() < work.meter.ends:
            with suppress(Empty):
                reply = self._replies.get(timeout=0.1)
                if isinstance(reply, ParentReply) and reply.task == task.id:
                    return Finished(reply.failure or _pending(reply, work), work.meter.usage)
        self._tell(ParentTaskDropped())
        return Finished("its fleet did not answer in time", work.meter.usage)

    def _stay_connected(self) -> None:
        """Run the agent, and connect again whenever its link fails. A failure that repeats is logged once."""
        complaint = None
        while not self._closing.is_set():
            try:
                self._driver.run(self._agent, self, None, exit_when_done=False)
            except UsageError as error:
                if complaint != str(error):
                    log.warning("No link to the parent: %s", error)
                complaint = str(error)
                self._closing.wait(RETRY)
                self._driver = self._connect()

    def _watch_parent(self) -> None:
        """Tell the coordinator whenever the parent comes, goes or finishes its job.

        The parent is cut off after a deadline of silence, whether the link, its MQTT broker or its gateway is down.
        """
        started = time.monotonic()
        agent = self._agent
        was_cut_off = False
        told: object = None
        while not self._closing.wait(0.2):
            cut_off = time.monotonic() - (agent.heard_at or started) > self._gateway.bundle.job.round.deadline
            if cut_off != was_cut_off:
                log.warning("The parent is silent" if cut_off else "The parent is back")
            was_cut_off = cut_off
            news = ParentNews(online=bool(agent.heard_at) and not cut_off, cut_off=cut_off, done=agent.done)
            coordinator = self._gateway.coordinator  # An order may have replaced it, and the new one must hear too.
            if news.done or told != (coordinator, news):
                agent.done = False
                told = (coordinator, news)
                self._tell(news)


def _pending(reply: ParentReply, work: Work) -> Pending:
    """Wrap the coordinator's reply as a result that the agent can upload."""
    result = Result(
        task=reply.task,
        upload=digest(reply.upload),
        size=len(reply.upload),
        samples=min(reply.samples, MAX_SAMPLES),
        steps=1,
        loss=rounded(reply.loss),
    )
    return Pending(result, reply.upload, work.state.residual)


class _Mains:
    """The hardware that a child gateway reports: always powered, and doing no work itself."""

    def read(self) -> Readings:
        return Readings(mains=True)

    def battery(self) -> None:
        return None

    def clock(self) -> float:
        return time.monotonic()

    def worked(self, operations: int) -> None:
        """Count nothing, since the child's devices do the work."""


class _FleetAgent(Agent):
    """Reports the whole fleet as one device, and pings the parent to know that it is there."""

    runs_graphs = False

    def __init__(self, name: str, gateway: Gateway) -> None:
        # A child can neither mask nor add noise, so it sits out such a job, and must be able to return after it.
        consent = Consent.stated(allow="none")
        super().__init__(name, _Mains(), self._samples, AgentState(), formats=(), consent=consent)
        self.heard_at: float | None = None
        """When the parent's last packet came."""
        self.done = False
        """The parent has said that its job is done, and the coordinator has yet to hear."""
        self._gateway = gateway
        self._ping_at = 0.0
        self._sample_count = 0

    @property
    def wake_at(self) -> float:
        return min(super().wake_at, self._ping_at)

    @property
    def same_bundle(self) -> bool:
        return bool(self._hello and self._hello.card == self._gateway.coordinator.messaging.hello.card)

    def handle(self, event: Event | Finished | Sleep, now: float) -> list[Action]:
        if isinstance(event, Packet):
            self.heard_at = now
        actions = super().handle(event, now)
        if now >= self._ping_at:  # The parent's hello, which follows, brings a fresh report.
            longest_interval = 30 if self._sample_count else 1
            self._ping_at = now + min(self._gateway.bundle.job.round.deadline / 3, longest_interval)
            actions.append(Packet.of(self.id, Ping()))
        if any(isinstance(action, Done) for action in actions):
            self.done = True
        return actions

    def _samples(self, _: object) -> range:
        """Return a stand-in for a data set, with as many samples as the available devices have together."""
        with self._gateway.lock:
            devices = () if self._gateway.record.paused else self._gateway.record.devices.values()
            self._sample_count = sum(
                device.report.samples
                for device in devices
                if device.online and not (device.excluded or device.quarantine)
            )
        return range(self._sample_count)

    def _describe(self, report: Report) -> Report:
        """Fill in the report: a child trains the widest tier, and only of its parent's own bundle.

        It takes the tasks of protocol 3 only while all of its devices do.
        """
        with self._gateway.lock:
            protocol = PROTOCOL if all_can_sum(self._gateway.record) else WITHOUT_PASSES
            unlabelled = sum(device.unlabelled for device in self._gateway.record.devices.values() if device.online)
        tier = None
        problem = None
        if self._card:
            tier = self._card.models[MAIN].tiers[0].name
            if not self.same_bundle:
                problem = "it runs another bundle than its parent"
        unlabelled = min(unlabelled, MAX_SAMPLES)
        return structs.replace(report, can=CAN, protocol=protocol, unlabelled=unlabelled, tier=tier, problem=problem)
