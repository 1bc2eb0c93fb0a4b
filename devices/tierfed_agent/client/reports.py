"""What a device says of itself, and how often."""

import logging
from collections.abc import Callable, Sized
from math import inf, log1p

from msgspec.structs import replace

from tierfed.boards import Board
from tierfed.card import Card
from tierfed.errors import UsageError
from tierfed.protocol import messages
from tierfed.protocol.messages import Hello, Report, rounded
from tierfed.schema import Schema
from tierfed_agent.hardware.interface import Hardware
from tierfed_agent.task_table import abilities
from tierfed_agent.tasks.meter import Rates, Usage

LONGEST_KNOCK = 30.0
TELLING_BYTES = 16_384
TELLING_SECONDS = 3.0
"""A download that is smaller and quicker than these shows the link's delay, and not its rate."""
log = logging.getLogger(__name__)


class Reporter:
    def __init__(
        self, device: str, hardware: Hardware, data: Callable[[Schema], Sized], pin: str | None, profile: Board | None
    ):
        self.rates = Rates()
        self.due_at = inf
        self.misfit: str | None = None
        """Why the device's data or pinned tier does not fit the job."""
        self._samples = 0
        self._logged: str | None = None
        self._device = device
        self._hardware = hardware
        self._data = data
        self._pin = pin
        self._profile = profile
        self._last = Report()
        self._skipped = 0
        self._knock_every = 1.0

    @property
    def link(self) -> float | None:
        return self.rates.link or (self._profile.link if self._profile else None)

    def downloaded(self, size: int, seconds: float) -> None:
        if size >= TELLING_BYTES or seconds >= TELLING_SECONDS or not self.link:
            self.rates.downloaded(size, seconds)

    def worked(self, usage: Usage) -> None:
        last = self._last
        inflow = None
        if last.harvest is not None and self._profile and not last.mains:
            inflow = last.harvest / (3600 * self._profile.battery_wh)
        elif not (last.mains or last.charging or last.harvest):
            inflow = 0.0
        self.rates.worked(usage, inflow)

    def check_data(self, card: Card | None) -> None:
        """Count the samples that fit the job, or note why none do."""
        self._samples = 0
        self.misfit = None
        if not card:
            self._logged = None
            return
        try:
            if self._pin:
                next(iter(card.models.values())).tier(self._pin)
            self._samples = len(self._data(card.data))
        except UsageError as error:
            self.misfit = str(error)

    def read(self, introduce: bool, objection: str | None) -> Report:
        """Make a report of the readings, with the device's profile if it is to `introduce` the device.

        An `objection` to the job's protection is reported as the device's problem, unless its data has one.
        """
        readings = self._hardware.read()
        profile = self._profile
        problem = self.misfit or objection
        self._log_change(problem)
        self.rates.saw_battery(readings.battery)
        report = Report(
            can=abilities(),
            protocol=messages.PROTOCOL,
            tier=self._pin,
            samples=min(self._samples, messages.MAX_SAMPLES),
            battery=rounded(readings.battery),
            charging=readings.charging,
            mains=readings.mains,
            harvest=rounded(readings.harvest),
            drain=rounded(self.rates.drain),
            memory=readings.memory,
            load=rounded(readings.load),
            temperature=rounded(readings.temperature),
            speed=rounded(self.rates.speed),
            link=rounded(self.rates.link),
            problem=messages.brief(problem) if problem else None,
        )
        if not (profile and introduce):
            return report
        return replace(
            report,
            rated_speed=rounded(profile.speed),
            rated_link=rounded(profile.link),
            battery_wh=rounded(profile.battery_wh),
            idle_watts=rounded(profile.idle_watts),
            work_watts=rounded(profile.work_watts),
            radio_watts=rounded(profile.radio_watts),
        )

    def should_send(self, report: Report, hello: Hello | None, routine: bool, now: float) -> bool:
        """A routine report is left out if it has no news. With no `hello`, the device knocks ever more slowly."""
        if hello:
            self.due_at = now + hello.every
        else:
            self._knock_every = min(2 * self._knock_every, LONGEST_KNOCK)
            self.due_at = now + self._knock_every
        self._skipped += 1
        dull = hello and routine and self._skipped < hello.slowdown and not (report.task or report.busy)
        if dull and not _has_news(report, self._last):
            return False
        self._last = report
        self._skipped = 0
        return True

    def _log_change(self, problem: str | None) -> None:
        if problem == self._logged:
            return
        self._logged = problem
        if problem:
            log.warning("%s cannot train: %s", self._device, problem)
        else:
            log.info("%s can train again", self._device)


def _has_news(new: Report, old: Report) -> bool:
    exact = ("run", "task", "busy", "models", "samples", "charging", "mains", "problem", "wakes")
    return (
        any(getattr(new, name) != getattr(old, name) for name in exact)
        or _moved(new.battery, old.battery, 0.005)
        or _moved(new.temperature, old.temperature, 3)
        or _moved(new.harvest and log1p(new.harvest), old.harvest and log1p(old.harvest), 0.1)
        or _moved(new.memory and log1p(new.memory), old.memory and log1p(old.memory), 0.2)
    )


def _moved(new: float | None, old: float | None, enough: float) -> bool:
    return new is not old if new is None or old is None else abs(new - old) >= enough
