"""Running an agent over MQTT: one thread for the network, one for the agent, and one for training."""

import logging
import threading
import time
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol

from tierfed.link.client import KEEPALIVE, Disconnected, Inbox, Link, Server
from tierfed.protocol.events import Connected, Event, Packet
from tierfed.protocol.messages import Done, Offline
from tierfed.protocol.topics import Topics
from tierfed.util.watchdog import watched
from tierfed_agent.client.duty_cycle import Asleep
from tierfed_agent.client.machine import Action, Save, Sleep
from tierfed_agent.standing import Standing
from tierfed_agent.storage.database import AgentStore
from tierfed_agent.storage.state import Keep
from tierfed_agent.tasks.worker import Finished, Work

log = logging.getLogger(__name__)


class Machine(Protocol):
    """An agent, or an emulator's wrapping of one."""

    id: str

    @property
    def wake_at(self) -> float: ...

    def handle(self, event: Event | Finished | Sleep, now: float) -> list[Action]: ...


class Performer(Protocol):
    """A `Worker`, or whatever else carries out an agent's tasks, such as a child gateway."""

    def perform(self, work: Work) -> Finished: ...


class AgentDriver:
    """Feeds an agent from an MQTT broker and carries out its actions."""

    def __init__(
        self,
        device: str,
        server: Server,
        topics: Topics,
        keepalive: int = KEEPALIVE,
        waits: bool = True,
        folder: Path | None = None,
    ) -> None:
        """Prepare the link. A driver that `waits` keeps trying an MQTT broker that it cannot reach at the start.

        The state `folder` takes the credentials that a rotation brings.
        """
        self._standing = Standing(server, folder)
        self._goodbye = Packet.of(device, Offline())
        self._new_link = partial(
            Link,
            topics=topics,
            name=device,
            subscription=topics.name("down", device, "+"),
            will=self._goodbye,
            keepalive=keepalive,
            waits=waits,
        )
        self._was_stopped = False
        self._is_changing_links = False
        self._prepare()

    def _prepare(self) -> None:
        """Make a link and a queue that hold nothing of an earlier wake-up."""
        self._events = Inbox[Finished | Sleep]()
        self._link = self._new_link(self._standing.server, deliver=self._deliver)

    def _deliver(self, event: Connected | Disconnected | Packet) -> None:
        """Queue what the link delivers, but not the end of one that is being replaced, which is no fault."""
        if not (self._is_changing_links and isinstance(event, Disconnected)):
            self._events.put(event)

    def _renew(self, packet: Packet) -> None:
        """Take a step in a rotation, and connect again once that has brought new credentials."""
        before = self._standing.server
        if answer := self._standing.receive(packet):
            self._link.send("up", answer)
        if self._standing.server is not before:
            self._is_changing_links = True
            self._link.close()
            self._is_changing_links = False
            self._link = self._new_link(self._standing.server, deliver=self._deliver)
            self._link.open()

    def stop(self) -> None:
        """Make `run` or `wait` return, from any thread."""
        self._was_stopped = True
        self._events.put(None)

    def wait(self, seconds: float) -> bool:
        """Wait between two wake-ups, and say whether the next is still wanted."""
        until = time.monotonic() + seconds
        while not self._was_stopped and time.monotonic() < until:
            self._events.next(self._link, until)
        return not self._was_stopped

    def sleep(self, seconds: float) -> None:
        """Tell the agent that the device is about to sleep, from any thread."""
        self._events.put(Sleep(seconds))

    def run(self, agent: Machine, worker: Performer, store: AgentStore | None, exit_when_done: bool) -> float | None:
        """Drive the agent until `stop` is called, or until it falls asleep: then return the seconds of that sleep.

        An emulated device has no `store`, and saves nothing.
        """
        self._link.open()
        log.info("%s is waiting for a job at %s", agent.id, self._link.server)
        works: SimpleQueue[Work | None] = SimpleQueue()
        trainer = threading.Thread(target=_work, args=(worker, works, self._events), name="trainer", daemon=True)
        trainer.start()
        meter = None
        sleep = None
        try:
            while sleep is None and (event := self._events.next(self._link, agent.wake_at)):
                if isinstance(event, Packet) and self._standing.takes(event):
                    self._renew(event)
                    continue
                with watched():
                    for action in agent.handle(event, time.monotonic()):
                        match action:
                            case Packet():
                                self._link.send("up", self._standing.stamped(action))
                            case Save() if store:
                                store.save(action.state)
                            case Keep() if store:
                                store.keep(action)
                            case Work():
                                meter = action.meter
                                works.put(action)
                            case Done() if exit_when_done:
                                log.info("%s: the job is done after %d rounds", agent.id, action.rounds)
                                return None
                            case Asleep():
                                sleep = action.seconds
        finally:
            if meter:
                meter.stopped = "the agent stopped"
            works.put(None)
            if sleep is None:  # A sleeper has said when it will be back, and is not gone.
                self._link.send("up", self._goodbye)
            self._link.close()
            trainer.join(timeout=5)
        if sleep is not None:
            log.info("%s sleeps for %d s", agent.id, sleep)
            self._prepare()
        return sleep


def _work(worker: Performer, works: SimpleQueue[Work | None], events: Inbox[Finished | Sleep]) -> None:
    """Perform each piece of work on the training thread, until None comes."""
    while work := works.get():
        with watched(work.task.seconds):
            events.put(worker.perform(work))
        del work  # Its weights and its residual must not outlast it.
