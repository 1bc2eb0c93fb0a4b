"""Listening to what devices send, on a real MQTT server."""

import json
from queue import SimpleQueue

from tierfed.link.client import Link, Server
from tierfed.protocol.events import Connected, Packet
from tierfed.protocol.topics import Topics


class Watcher:
    def __init__(self, url, site=""):
        self._events = SimpleQueue()
        topics = Topics(site)
        everything = topics.name("up", "+", "+")
        self._link = Link(Server.from_url(url), topics, self._events.put, name="_watcher", subscription=everything)

    def __enter__(self):
        self._link.open()
        assert isinstance(self._events.get(timeout=30), Connected)
        return self

    def __exit__(self, *_):
        self._link.close()

    def next(self):
        while not isinstance(event := self._events.get(timeout=30), Packet):
            pass
        return event

    def message(self, device, kind):
        """The next of that kind, passing over any others."""
        while ((packet := self.next()).device, packet.kind) != (device, kind):
            pass
        return json.loads(packet.payload)

    def send(self, device, kind, **fields):
        self._link.send("down", Packet(device, kind, json.dumps(fields).encode()))
