"""The C client on an emulated board. It takes the events that an agent takes, as the bytes of an MQTT connection."""

import ctypes
from math import ceil, inf

from tierfed.protocol.events import Connected, Event, Packet
from tierfed.protocol.messages import Done
from tierfed_agent.client.machine import Action, Sleep
from tierfed_agent.tasks.worker import Finished
from tierfed_emulator.clients.agent import EmulatedDevice
from tierfed_emulator.clients.hosted import DONE, WORKING, HostedClient
from tierfed_emulator.clients.peer import Peer, published


class NativeDevice(EmulatedDevice):
    """On the virtual clock, a batch is computed at once, and the device is then deaf for as long as its board would
    have taken. In real time the board is only charged for it.
    """

    storage: ctypes.Structure | None = None
    real_time = False

    def reboot(self) -> None:
        self.client = HostedClient(self.id, self.entry.tier, self.hardware.board, self.data, self.storage)
        self._peer: Peer | None = None
        self._mail: list[Packet] = []
        self._wake_at = inf
        self._deaf_until = -inf

    @property
    def wake_at(self) -> float:
        return self._wake_at

    @property
    def busy(self) -> bool:
        return bool(self.client.world.status == WORKING)

    def handle(self, event: Event | Finished | Sleep, now: float) -> list[Action]:
        match event:
            case Connected():
                self._peer = Peer()
                self.client.reconnect()
            case Packet():
                self._mail.append(event)
            case Sleep():
                self._deaf_until = -inf
                self.client.sleep(ceil(event.seconds))
        return self._run(self._peer, now) if self._peer and now >= self._deaf_until else []

    def _run(self, peer: Peer, now: float) -> list[Action]:
        world = self.client.world
        hardware = self.hardware
        milliseconds = int(1000 * now + 1e-3)
        actions: list[Action] = []
        while True:
            if peer.subscribed:
                peer.unread = peer.unread + b"".join(map(published, self._mail))
                self._mail = []
            peer.unread, written = self.client.run(peer.unread, milliseconds, hardware.read())
            actions += peer.hear(written)
            if world.operations or not written:
                break
        if self.real_time:
            hardware.worked(int(world.operations))
        else:
            hardware.working = world.operations > 0
            self._deaf_until = now + hardware.seconds_for(world.operations)
        self._wake_at = max(now, self._deaf_until) if world.operations else (milliseconds + world.idle_for) / 1000
        return actions + [Done(rounds=0)] * (world.status == DONE)
