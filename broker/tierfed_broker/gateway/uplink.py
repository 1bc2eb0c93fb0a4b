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

import numpy as np
from msgspec import structs

from tierfed.card import MAIN
from tierfed.compression import codec
from tierfed.digests import digest
from tierfed.errors import UsageError
from tierfed.link.client import Server
from tierfed.protocol.events import Event, Packet
from tierfed.protocol.messages import MAX_SAMPLES, Done, Ping, Report, Result, rounded
from tierfed.protocol.topics import Topics
from tierfed.util.names import check_id
from tierfed_agent.client.consent import Consent
from tierfed_agent.client.machine import Action, Agent, Sleep
from tierfed_agent.hardware.interface import Readings
from tierfed_agent.mqtt_driver import AgentDriver
from tierfed_agent.storage.state import AgentState, Pending
from tierfed_agent.tasks.worker import Finished, Work
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.methods.hierarchy.as_child import Answer, ChildAgenda, Errand

CAN = "train,measure,evaluate,relay"
RETRY = 3.0
SHARE_FOR_THE_FLEET = 0.9
"""Of the time that the agent gives the work. The rest is for merging."""
log = logging.getLogger(__name__)


class Uplink:
    def __init__(self, gateway: Gateway, wake: Callable[[], None], server: Server, name: str, topics: Topics) -> None:
        """`wake` makes the gateway's driver look again. A parent that cannot be reached is tried until `close`."""
        try:
            self._connect = partial(AgentDriver, check_id(name), server, topics)
            self._driver = self._connect()
        except ValueError as error:
            raise UsageError(f"the id {name!r} cannot be part of a topic; {error}") from error
        self._gateway = gateway
        self._wake = wake
        self._answers = SimpleQueue[Answer]()
        self._closing = threading.Event()
        self._site = _Site(name, gateway)
        gateway.answer = self._answers.put
        self._threads = [threading.Thread(target=one, name="uplink", daemon=True) for one in (self._run, self._watch)]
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
        tier = work.model.tier(work.task.tier)
        norm = codec.decode(work.blobs[task.norm], 2 * tier.norm_channels).dense().reshape(2, -1) if task.norm else None
        ends = time.monotonic() + SHARE_FOR_THE_FLEET * (work.meter.ends - time.monotonic())
        errand = Errand(self._site.state.run or "", task, np.frombuffer(work.blobs[task.weights], "<f4"), norm, ends)
        self._tell(lambda child: child.lead(errand))
        while not (work.meter.stopped or self._closing.is_set()) and time.monotonic() < work.meter.ends:
            with suppress(Empty):
                if (answer := self._answers.get(timeout=0.1)).task == task.id:
                    return Finished(answer.failure or _pending(answer, work), work.meter.usage)
        self._tell(lambda child: child.lead(None))
        return Finished("its fleet did not answer in time", work.meter.usage)

    def _tell(self, change: Callable[[ChildAgenda], None]) -> None:
        with self._gateway.lock:
            coordinator = self._gateway.coordinator
            assert coordinator.child
            change(coordinator.child)
            coordinator.reconsider(time.monotonic())
        self._wake()

    def _run(self) -> None:
        complaint = None
        while not self._closing.is_set():
            try:
                self._driver.run(self._site, self, None, exit_when_done=False)
            except UsageError as error:
                if complaint != (complaint := str(error)):
                    log.warning("No link to the parent: %s", error)
                self._closing.wait(RETRY)
                self._driver = self._connect()

    def _watch(self) -> None:
        """The parent is cut off after a deadline of silence, whether the link, its server or its broker is down."""
        started = time.monotonic()
        while not self._closing.wait(0.2):
            site = self._site
            child = self._gateway.coordinator.child
            cut_off = time.monotonic() - (site.heard_at or started) > self._gateway.bundle.job.round.deadline
            news = cut_off, bool(site.heard_at) and not cut_off, site.done
            if child and news != (child.cut_off, child.parent.online, None):
                if cut_off != child.cut_off:
                    log.warning("The parent is silent; training goes on here" if cut_off else "The parent is back")
                self._tell(site.pass_on(cut_off))


def _pending(answer: Answer, work: Work) -> Pending:
    result = Result(
        task=answer.task,
        upload=digest(answer.upload),
        size=len(answer.upload),
        samples=min(answer.samples, MAX_SAMPLES),
        steps=1,
        loss=rounded(answer.loss),
    )
    return Pending(result, answer.upload, work.state.residual)


class _Mains:
    def read(self) -> Readings:
        return Readings(mains=True)

    def battery(self) -> None:
        return None

    def clock(self) -> float:
        return time.monotonic()

    def worked(self, operations: int) -> None:
        """The work is its devices'."""


class _Site(Agent):
    """Reports the whole fleet as one device, and pings the parent to know that it is there."""

    def __init__(self, name: str, gateway: Gateway) -> None:
        # A child can neither mask nor add noise, so it sits out such a job, and must be able to return after it.
        consent = Consent.stated(allow="none")
        super().__init__(name, _Mains(), self._samples, AgentState(), formats=(), consent=consent)
        self.heard_at: float | None = None
        self.done: bool | None = None
        """The parent has said so, and the coordinator has yet to hear."""
        self._gateway = gateway
        self._ping_at = 0.0
        self._counted = 0

    @property
    def wake_at(self) -> float:
        return min(super().wake_at, self._ping_at)

    @property
    def same_bundle(self) -> bool:
        return bool(self._hello and self._hello.card == self._gateway.coordinator.hello.card)

    def handle(self, event: Event | Finished | Sleep, now: float) -> list[Action]:
        self.heard_at = now if isinstance(event, Packet) else self.heard_at
        actions = super().handle(event, now)
        if now >= self._ping_at:  # The parent's hello, which follows, brings a fresh report.
            self._ping_at = now + min(self._gateway.bundle.job.round.deadline / 3, 30 if self._counted else 1)
            actions.append(Packet.of(self.id, Ping()))
        self.done = self.done or any(isinstance(action, Done) for action in actions) or None
        return actions

    def pass_on(self, cut_off: bool) -> Callable[[ChildAgenda], None]:
        def change(child: ChildAgenda) -> None:
            child.cut_off = cut_off
            child.parent.online = bool(self.heard_at) and not cut_off
            child.parent.done = child.parent.done or bool(self.done)
            self.done = None

        return change

    def _samples(self, _: object) -> range:
        with self._gateway.lock:
            devices = () if self._gateway.status.paused else self._gateway.status.devices.values()
            self._counted = sum(
                one.report.samples for one in devices if one.online and not (one.excluded or one.quarantine)
            )
        return range(self._counted)

    def _describe(self, report: Report) -> Report:
        tier = self._card.models[MAIN].tiers[0].name if self._card else None
        problem = None if self.same_bundle or not self._card else "it runs another bundle than its parent"
        return structs.replace(report, can=CAN, tier=tier, problem=problem)
