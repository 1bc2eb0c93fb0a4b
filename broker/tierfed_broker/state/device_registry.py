"""The devices that a gateway knows: who is there, and what has gone wrong with whom."""

import logging
from collections.abc import Callable
from math import inf

from msgspec.structs import replace

from tierfed.card import MAIN
from tierfed.errors import ProtocolError
from tierfed.job import Job
from tierfed.protocol.messages import Report
from tierfed.util.names import check_id, printable
from tierfed.util.time_of_day import DAY
from tierfed_broker.state.gateway_state import GatewayState
from tierfed_broker.status import DeviceStatus

MISSED_REPORTS = 2
"""After this many beyond the longest silence that is allowed, a device is offline, last will or no."""
SLACK = 5.0
log = logging.getLogger(__name__)


class DeviceRegistry:
    def __init__(self, state: GatewayState, job: Job, clock: Callable[[float], float]) -> None:
        status = state.status
        rules = job.round
        self.clock = clock
        self.called_off: dict[str, str] = {}
        """Each device's last task that a round did not wait for."""
        self.devices = status.devices
        self._status = status
        self._touched = state.touched
        self._limits = job.limits
        self._silence = (rules.report_slowdown + MISSED_REPORTS) * rules.report_every + SLACK
        self._group_of = job.group_of
        self._heard: dict[str, float] = {}
        for device in self.devices.values():
            device.online = False

    def is_new(self, name: str) -> bool:
        """True until the device has reported to this start of the gateway."""
        return name not in self._heard

    def reported(self, name: str, report: Report, now: float) -> DeviceStatus:
        if name not in self.devices:
            try:
                check_id(name)
            except ValueError as error:
                raise ProtocolError(f"a device id must {error}") from error
            if len(self.devices) >= self._limits.devices:
                raise ProtocolError(f"the gateway already knows limits.devices = {self._limits.devices:,} devices")
            self.devices[name] = DeviceStatus()
            self._touched.add(name)
        device = self.devices[name]
        device.group = None if (group := self._group_of(name)) == MAIN else group
        if device.doubt and not device.online:
            device.doubt.recheck = 0  # It may have been mended while it was away.
        device.report = report
        device.online = True
        self._heard[name] = now
        device.wakes = self._status.seconds + report.wakes if report.wakes else None
        device.estimate.learn(report, self.clock(now))
        if report.battery is not None:
            device.battery_min = min(report.battery, 1.0 if device.battery_min is None else device.battery_min)
        if report.problem:
            device.error = report.problem
        return device

    def carried(self, name: str, size: int, now: float) -> None:
        if device := self.devices.get(name):
            day = int(self.clock(now) // DAY)
            device.day, device.bytes_that_day = day, size + device.bytes_that_day * (device.day == day)

    def call_off(self, name: str, task: str, reason: str) -> None:
        """Through no fault of its own. The device drops the task when it hears, and can take the next."""
        self.called_off[name] = task
        self.rest(name)
        self.pass_over(name, reason)

    def rest(self, name: str) -> None:
        """Its task has ended, though the report that says so may still be on its way."""
        self.devices[name].report = replace(self.devices[name].report, busy=False)

    def expire(self, now: float) -> None:
        for name, device in self.devices.items():
            if device.wakes is not None or now > self._heard.get(name, -inf) + self._silence:
                device.online = False
            if device.quarantine_ends is not None and self._status.seconds >= device.quarantine_ends:
                device.quarantine = device.quarantine_ends = None  # Its strikes stand: one more sends it back.

    def judge(self, name: str, bad: str | None) -> None:
        """Count a device's update toward quarantine, or else clear its record."""
        device = self.devices[name]
        limits = self._limits
        device.strikes = device.strikes + 1 if bad else 0
        if not device.doubt:
            device.suspect = f"its last update was bad ({printable(bad)})" if bad else None
        if bad and device.strikes >= limits.strikes:
            device.quarantine = f"{device.strikes} bad updates in a row (the last: {printable(bad)})"
            device.quarantine_ends = self._status.seconds + limits.quarantine
            self.pass_over(name, f"in quarantine: {device.quarantine}")
            log.warning("%s is in quarantine: %s", name, device.quarantine, extra={"facts": {"device": name}})

    def joined(self) -> int:
        return sum(name in self._heard and one.report.run == self._status.token for name, one in self.devices.items())

    def pass_over(self, name: str, reason: str) -> None:
        self.devices[name].reason = reason
        self.devices[name].reason_round = self._round()

    def blame(self, name: str, reason: str) -> None:
        """A device was chosen, and gave nothing usable."""
        log.warning("%s: %s", name, reason, extra={"facts": {"device": name}})
        self.pass_over(name, reason)
        self.devices[name].error = reason

    def refuse(self, name: str, error: ProtocolError) -> None:
        self._status.refused += 1
        if device := self.devices.get(name):
            device.refused += 1
            device.error = f"refused: {printable(str(error))}"
        log.debug("Refused a message from %r: %s", name[:80], error)

    def _round(self) -> int:
        return min(self._status.rounds + 1, self._status.rounds_planned)
