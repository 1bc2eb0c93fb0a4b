"""What the server does with each packet: who is let in, and where a message goes. It touches no socket."""

import logging
from collections.abc import Hashable
from math import inf

from tierfed.errors import ProtocolError
from tierfed.util.names import printable
from tierfed_broker.mqtt.server import packets
from tierfed_broker.mqtt.server.auth import Denial, Permit
from tierfed_broker.mqtt.server.connection import KEEPING, Connection
from tierfed_broker.mqtt.server.limits import Limits
from tierfed_broker.mqtt.server.packets import Answer, Fields, Message, frame
from tierfed_broker.mqtt.server.subscriptions import Subscriptions

_COMPLAINTS = 20
_EVERY = 60.0
log = logging.getLogger(__name__)


class Exchange:
    def __init__(self, limits: Limits) -> None:
        self.seats: dict[Hashable, Connection] = {}
        self.changed_devices: set[Connection] = set()
        """Those that have bytes to send, or must be closed."""
        self.congested = False
        """The gateway is behind, and nobody else is read until it has caught up."""
        self.backlog = 0
        self.now = 0.0
        self._limits = limits
        self._subscriptions = Subscriptions[Connection]()
        self._complaints = 0
        self._counted_from = -inf

    def handle(self, client: Connection, first: int, body: bytes) -> None:
        fields = Fields(body)
        if not client.permit:
            self._connect(client, body)
        elif first & 0xF0 == packets.PUBLISH:
            self._publish(client, client.permit, *packets.read_publish(first, body))
        elif first == packets.PUBACK:
            pass  # With no sessions, nothing is ever sent again.
        elif first == packets.PINGREQ:
            self._answer(client, packets.PINGRESP)
        elif first == packets.SUBSCRIBE:
            number = fields.take(2)
            codes = [self._subscribe(client, client.permit, fields)]
            while fields:
                codes.append(self._subscribe(client, client.permit, fields))
            self._answer(client, packets.SUBACK, number, bytes(codes))
        elif first == packets.UNSUBSCRIBE:
            number = fields.take(2)
            while fields:
                self._unsubscribe(client, fields.filter())
            self._answer(client, packets.UNSUBACK, number)
        elif first == packets.PUBREL:
            client.unreleased.discard(number := fields.take(2))
            self._answer(client, packets.PUBCOMP, number)
        elif first == packets.DISCONNECT:
            client.will = None
            self.end(client)
        else:
            raise ProtocolError(f"it sent a packet of type {first:#04x}")

    def end(self, client: Connection, why: str | None = None) -> None:
        if client.closed:
            return
        client.closed = True
        self.changed_devices.add(client)
        if why:
            self.complain(f"Hung up on {client}: {why}")
        for wanted in list(client.filters):
            self._unsubscribe(client, wanted)
        if client.permit:
            del self.seats[client.permit.seat]
        if client.will:
            self._route(client.will)

    def complain(self, text: str) -> None:
        """A stranger must not be able to fill the log."""
        if self.now > self._counted_from + _EVERY:
            self._complaints = 0
            self._counted_from = self.now
        self._complaints += 1
        if self._complaints <= _COMPLAINTS:
            log.warning("%s%s", printable(text), "; no more of these for a minute" * (self._complaints == _COMPLAINTS))

    def _connect(self, client: Connection, body: bytes) -> None:
        if not (connect := packets.read_connect(body)):
            return self._deny(client, Denial(Answer.OTHER_VERSION, "it does not speak MQTT 3.1.1"))
        permit = client.gate.admit(connect, client.certificate)
        if isinstance(permit, Denial):
            return self._deny(client, permit)
        if connect.will and not permit.may_write(connect.will.topic):
            why = f"{permit.name} may not leave a will at {connect.will.topic}"
            return self._deny(client, Denial(Answer.NOT_AUTHORIZED, why))
        if earlier := self.seats.get(permit.seat):
            self.end(earlier)
        elif len(self.seats) >= self._limits.clients and not permit.is_gateway:
            return self._deny(client, Denial(Answer.UNAVAILABLE, f"{len(self.seats):,} clients are connected"))
        client.permit = permit
        client.will = connect.will
        client.keepalive = connect.keepalive
        self.seats[permit.seat] = client
        self._answer(client, packets.CONNACK, bytes([0, Answer.WELCOME]))

    def _deny(self, client: Connection, denial: Denial) -> None:
        self._answer(client, packets.CONNACK, bytes([0, denial.answer]))
        self.complain(f"Refused {client}: {denial.why}")
        self.end(client)

    def _publish(self, client: Connection, permit: Permit, message: Message, number: bytes) -> None:
        """One that is forbidden is acknowledged too, or its sender would repeat it at every connection."""
        if not permit.may_write(message.topic):
            self.complain(f"Dropped a message from {client}, which may not write {message.topic}")
        elif not (message.qos == 2 and number in client.unreleased):
            self._route(message)
        if message.qos == 2:
            client.unreleased.add(number)
            if len(client.unreleased) > self._limits.unreleased:
                raise ProtocolError("it has too many messages under way at QoS 2")
        if message.qos:
            self._answer(client, packets.PUBACK if message.qos == 1 else packets.PUBREC, number)

    def _subscribe(self, client: Connection, permit: Permit, fields: Fields) -> int:
        wanted = fields.filter()
        qos = min(1, fields.take(1)[0])
        if not permit.may_read(wanted) or len(client.filters | {wanted}) > self._limits.filters:
            self.complain(f"Did not let {client} read {wanted}")
            return packets.DENIED
        if not client.closed:
            client.filters.add(wanted)
            self._subscriptions.add(wanted, client, qos)
        return qos

    def _unsubscribe(self, client: Connection, wanted: str) -> None:
        if wanted in client.filters:
            client.filters.remove(wanted)
            self._subscriptions.remove(wanted, client)

    def _route(self, message: Message) -> None:
        """A client that is behind misses messages, which the protocol repeats. The gateway's senders wait instead."""
        limits = self._limits
        for client, qos in self._subscriptions.match(message.topic).items():
            room = limits.backlog if self.backlog < limits.all_backlogs else limits.least_backlog
            if client.permit and client.permit.is_gateway:
                self.congested |= client.backlog > limits.backlog
            elif client.backlog + len(message.payload) > room:
                continue
            self._send(client, packets.publish(message, client.next_number() if qos and message.qos else None))

    def _answer(self, client: Connection, first: int, *parts: bytes) -> None:
        room = 2 * self._limits.backlog if self.backlog < 2 * self._limits.all_backlogs else self._limits.least_backlog
        if client.backlog > room and not (client.permit and client.permit.is_gateway):
            raise ProtocolError("it does not read its answers")
        self._send(client, frame(first, *parts))

    def _send(self, client: Connection, packet: bytes) -> None:
        client.queue(packet, self.now)
        self.backlog += len(packet) + KEEPING
        self.changed_devices.add(client)
