"""Running a gateway over MQTT."""

import time
from collections.abc import Callable
from math import inf

from tierfed.link.client import Disconnected, Inbox, Link, Server
from tierfed.protocol.events import Connected, Packet
from tierfed.protocol.topics import Topics
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.mqtt.rate_limit import RateLimiter

GLANCE_EVERY = 1.0
"""Seconds between looks at what has changed outside the rounds."""
SAVE_EVERY = 600.0
"""Seconds between saves of the devices that have only reported. An SD card would not last at every report."""
FAREWELL = 3.0
"""Seconds for which a gateway that is about to exit waits for its devices to leave."""


def drive(
    gateway: Gateway,
    server: Server,
    topics: Topics,
    inbox: Inbox[None],
    exit_when_done: bool,
    admits: Callable[[str], bool],
) -> None:
    gate = RateLimiter(admits, lambda: gateway.bundle.job.limits.rate)

    def deliver(event: Connected | Disconnected | Packet) -> None:
        if not isinstance(event, Packet):
            gateway.status.connected = isinstance(event, Connected)
        if not isinstance(event, Packet) or gate.passes(event, time.monotonic()):
            inbox.put(event)

    link = Link(server, topics, deliver, name="_gateway", subscription=topics.name("up", "+", "+"), waits=True)
    link.open()
    gateway.now = time.monotonic
    glance_at = 0.0
    save_at = time.monotonic() + SAVE_EVERY
    wake_at = inf
    farewell_ends = inf
    counted = 0
    try:
        while event := inbox.next(link, wake_at):
            with gateway.lock:
                for packet in gateway.handle(event, time.monotonic()):
                    if admits(packet.device):
                        link.send("down", packet)
                if isinstance(event, Packet):
                    gate.handled(event)
                coordinator = gateway.coordinator
                status = gateway.status
                now = time.monotonic()
                if now >= glance_at:
                    glance_at = now + GLANCE_EVERY
                    before = counted
                    counted = gate.dropped
                    status.dropped += counted - before
                    gateway.show_progress()
                    if now >= save_at or coordinator.state.touched:
                        gateway.save(thorough=now >= save_at)
                        save_at = now + SAVE_EVERY if now >= save_at else save_at
                wake_at = min(coordinator.wake_at, glance_at)
                if exit_when_done and coordinator.ended:
                    farewell_ends = min(farewell_ends, now + FAREWELL)
                    gone = not any(device.online for device in status.devices.values())
                    if gone or now >= max(farewell_ends, coordinator.handout.busy_until):
                        break
        with gateway.lock:
            gateway.save()
    finally:
        link.close()
