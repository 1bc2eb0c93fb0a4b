"""What devices publish, heard as a gateway would hear it."""

import json
from contextlib import contextmanager

from support.sockets import wait_for
from tierfed.link.client import Link, Server
from tierfed.protocol.events import Connected, Packet
from tierfed.protocol.topics import Topics


@contextmanager
def overhearing(url, site=""):
    """Gives a function that waits for a device's message of some kind, with some fields."""
    events = []
    topics = Topics(site)
    link = Link(Server.from_url(url), topics, events.append, name="test", subscription=topics.name("up", "+", "+"))

    def message(device, kind="report", **fields):
        def arrived():
            packets = [event for event in list(events) if isinstance(event, Packet)]
            bodies = (
                json.loads(packet.payload or "{}")
                for packet in packets
                if (packet.device, packet.kind) == (device, kind)
            )
            return [body for body in bodies if fields.items() <= body.items()]

        return wait_for(arrived, 60)[-1]

    link.open()
    try:
        wait_for(lambda: Connected() in events)
        yield message
    finally:
        link.close()
