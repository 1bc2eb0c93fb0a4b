"""A board, its battery and its temperature. Time and energy follow from the operations run and the bytes carried."""

from dataclasses import dataclass
from math import exp

from msgspec import Struct

from tierfed.boards import Board
from tierfed.job.tables.emulation import FleetTable
from tierfed.util import time_of_day
from tierfed_agent.hardware.interface import Readings
from tierfed_emulator.physics.sunshine import RATED, Sunshine

LONGEST_STEP = 60.0
CHARGING_SECONDS = 7200.0
"""From empty to full, plugged in."""
FULL = 0.99
"""From here a charger takes no more of the sunshine than it needs, and the rest is wasted."""
WARMING_SECONDS = 60.0
THROTTLE_FROM = 80.0
THROTTLE_TO = 85.0
SLOWEST = 0.4
"""A Raspberry Pi's limits. Between them speed, and the power of work, fall in a line."""


class Condition(Struct, kw_only=True):
    """All of a device's physical state, as a checkpoint holds it. Times are seconds into the run."""

    charge: float | None
    temperature: float
    ambient: float
    slowdown: float
    seconds: float = 0.0
    joules: float = 0.0
    battery_joules: float = 0.0
    lowest: float | None = None
    lowest_training: float | None = None
    off_until: float = 0.0
    asleep_until: float = 0.0
    cut_until: float = 0.0
    day: int = 0
    bytes_that_day: int = 0


@dataclass
class EmulatedHardware:
    board: Board
    entry: FleetTable
    start: float
    """The time of day at which the run began."""
    sunshine: Sunshine
    state: Condition
    working: bool = False

    def read(self) -> Readings:
        charge = self.state.charge
        clock = self.start + self.state.seconds
        plugged = self._plugged(clock)
        harvest = self._harvest(clock) if self.entry.solar else None
        filling = plugged or (harvest or 0) > self.board.idle_watts
        return Readings(
            battery=charge,
            charging=None if charge is None else filling and charge < 1,
            mains=plugged,
            harvest=harvest,
            memory=self.board.memory,
            temperature=round(self.state.temperature),
        )

    def battery(self) -> float | None:
        return self.state.charge

    def clock(self) -> float:
        return self.state.seconds

    def seconds_for(self, operations: float) -> float:
        return operations * self.state.slowdown / (self.board.speed * self._throttle())

    def worked(self, operations: int) -> None:
        self.working = True
        self.advance(self.state.seconds + self.seconds_for(operations))
        self.working = False

    def carried(self, airtime: float, training: bool) -> None:
        """A message's energy is taken at once."""
        self._pay(self.board.radio_watts * self.entry.cost, airtime, self.start + self.state.seconds, 0.0)
        self._note(training)

    def advance(self, to: float) -> None:
        state = self.state
        board = self.board
        while (left := to - state.seconds) > 0:
            step = min(left, LONGEST_STEP / 10 if self.working else LONGEST_STEP)
            middle = state.seconds + step / 2
            resting = board.sleep_watts if middle < state.asleep_until else board.idle_watts
            resting *= middle >= state.off_until
            work = board.work_watts * self.entry.cost * self._throttle() * self.working
            warm = state.ambient + board.heat * (resting + work)
            state.temperature = warm + (state.temperature - warm) * exp(-step / WARMING_SECONDS)
            self._pay(work, step, self.start + middle, resting, passing=True)
            state.seconds = to if step == left else state.seconds + step
            self._note(self.working)

    def _pay(self, watts: float, seconds: float, clock: float, resting: float, passing: bool = False) -> None:
        """For the job's watts. If the seconds are `passing`, the board also rests and charges in them."""
        state = self.state
        state.joules += watts * seconds
        if state.charge is None:
            return
        if self._plugged(clock):
            state.charge = min(1.0, state.charge + passing * seconds / CHARGING_SECONDS)
            return
        sun = self._harvest(clock)
        wasted = max(0.0, sun - self.board.idle_watts) if state.charge >= FULL else 0.0
        state.battery_joules += max(0.0, watts - wasted) * seconds
        net = sun - resting - watts if passing else -max(0.0, watts - wasted)
        state.charge = min(1.0, max(0.0, state.charge + net * seconds / (3600 * self.board.battery_wh)))

    def _note(self, training: bool) -> None:
        state = self.state
        if state.charge is not None:
            state.lowest = min(state.charge, 1.0 if state.lowest is None else state.lowest)
            if training:
                state.lowest_training = min(
                    state.charge, 1.0 if state.lowest_training is None else state.lowest_training
                )

    def _plugged(self, clock: float) -> bool:
        return self.state.charge is None or (
            bool(self.entry.charging) and time_of_day.within(self.entry.charging, clock)
        )

    def _harvest(self, clock: float) -> float:
        return self.entry.solar * self.sunshine(clock) / RATED if self.entry.solar else 0.0

    def _throttle(self) -> float:
        over = (self.state.temperature - THROTTLE_FROM) / (THROTTLE_TO - THROTTLE_FROM)
        return 1 - (1 - SLOWEST) * min(1.0, max(0.0, over))
