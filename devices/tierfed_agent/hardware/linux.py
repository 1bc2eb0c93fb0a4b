"""Readings from Linux, and from the files and commands through which battery HATs report."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

from tierfed.card import RUNTIME_BYTES
from tierfed.errors import UsageError
from tierfed_agent.hardware.interface import Readings
from tierfed_agent.storage.memory import SAMPLE_BYTES, bytes_held_for_tasks, bytes_resident

COMMAND_TIMEOUT = 5.0
SLOW_POLL = 2.0
"""The seconds between runs of a battery's command, and between looks for a battery where there is none."""
_BATTERY_TEXT = re.compile(
    r"(?:[a-z_ ]+[:=])?\s*(?P<percent>\d+(?:[.,]\d*)?)\s*%?[\s,;]*(?P<state>charging|discharging|mains)?"
    r"(?:[\s,;]*solar\s*(?P<watts>\d{1,6}(?:[.,]\d*)?)\s*W?)?",
    re.IGNORECASE,
)
log = logging.getLogger(__name__)


class LinuxHardware:
    """The sensors of a Linux device, read from `/sys` and `/proc`."""

    def __init__(
        self,
        battery_file: Path | str | None = None,
        battery_command: str | None = None,
        memory: int | None = None,
        root: Path = Path("/"),
        *,
        process_memory: int | None = None,
    ) -> None:
        """Take the battery from a file or a command if one is given, and else from the kernel.

        Either gives a percentage, then optionally `charging`, `discharging` or `mains`, then optionally `solar` and
        the panel's watts. `memory` caps the bytes that are offered for a task. With `process_memory`, they are so few
        that the whole process stays within that. `root` is where `sys` and `proc` lie.
        """
        if battery_file and battery_command:
            raise UsageError("give --battery-file or --battery-command, not both")
        self._file = Path(battery_file) if battery_file else None
        self._command = _split_command(battery_command) if battery_command else None
        self._memory_limit = memory
        self._process_limit = process_memory
        self._idle_bytes: int | None = None
        """The process's memory at the first reading, without any samples."""
        self._root = root
        self._poll_every = SLOW_POLL if battery_command else 0.1
        self._charge: float | None = None
        self._poll_at = 0.0
        self._complaint = ""
        """The last error that was logged, so that it is not logged again."""

    def read(self) -> Readings:
        return replace(self._power(), memory=self._memory(), load=self._load(), temperature=self._temperature())

    def battery(self) -> float | None:
        if self.clock() >= self._poll_at:
            return self._power().battery
        return self._charge

    def clock(self) -> float:
        return time.monotonic()

    def worked(self, operations: int) -> None:
        """Do nothing, since real work takes its own time and charge."""

    def _power(self) -> Readings:
        """Read the battery and power supply, and remember the charge until the next poll."""
        power = self._hat() if self._file or self._command else self._power_supplies()
        self._charge = power.battery
        self._poll_at = self.clock() + (SLOW_POLL if power.battery is None and not self._file else self._poll_every)
        return power

    def _hat(self) -> Readings:
        """Read the battery's file or command. If that fails, the battery is unknown."""
        try:
            power = _parse_battery(self._hat_text())
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            if str(error) != self._complaint:
                log.warning("The battery is unknown: %s: %s", self._file or "--battery-command", error)
            self._complaint = str(error)
            return Readings()
        self._complaint = ""
        return power

    def _hat_text(self) -> str:
        if self._command:
            return subprocess.check_output(self._command, text=True, stdin=subprocess.DEVNULL, timeout=COMMAND_TIMEOUT)
        assert self._file
        with self._file.open(encoding="utf-8-sig") as file:
            return file.read(200)

    def _power_supplies(self) -> Readings:
        """Read the batteries and chargers that the kernel knows."""
        supplies = [
            supply
            for supply in sorted(self._root.glob("sys/class/power_supply/*"))
            if _text(supply / "scope") != "Device" and _text(supply / "present") != "0"  # Not a mouse's, or absent.
        ]
        batteries = [supply for supply in supplies if _text(supply / "type") in ("Battery", "UPS")]
        online = [_number(supply / "online") for supply in supplies if supply not in batteries]
        charges = [charge for charge in map(_charge, batteries) if charge is not None]
        states = {_text(battery / "status") for battery in batteries} - {"", "Unknown"}
        if any(state is not None for state in online):
            mains = any(online)
        elif "Full" in states and "Discharging" not in states:  # A battery says so only while its charger is attached.
            mains = True
        else:
            mains = None
        return Readings(
            battery=sum(charges) / len(charges) if charges else None,
            charging="Charging" in states if states else None,
            mains=mains,
        )

    def _memory(self) -> int | None:
        """Return the bytes that a task may take: the least that the system and the user's limits leave."""
        offers = [] if self._memory_limit is None else [self._memory_limit]
        if found := re.search(r"MemAvailable:\s*(\d+) kB", _text(self._root / "proc/meminfo")):
            # What a plan counts and is in memory already must not count against it again.
            offers.append(int(found[1]) * 1024 + bytes_held_for_tasks())
        if self._process_limit is not None:
            samples = sum(SAMPLE_BYTES.values())
            if self._idle_bytes is None:
                self._idle_bytes = bytes_resident() - samples
            offers.append(max(0, self._process_limit - self._idle_bytes - samples - RUNTIME_BYTES))
        return min(offers, default=None)

    def _load(self) -> float | None:
        found = re.match(r"\d+\.\d+", _text(self._root / "proc/loadavg"))
        return float(found[0]) / (os.cpu_count() or 1) if found else None

    def _temperature(self) -> float | None:
        """Return the temperature of the hottest zone whose reading is plausible."""
        zones = map(_number, self._root.glob("sys/class/thermal/thermal_zone*/temp"))
        degrees = [millidegrees / 1000 for millidegrees in zones if millidegrees is not None]
        return max((reading for reading in degrees if -60 < reading < 150), default=None)


def _split_command(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"--battery-command: {error}") from error
    if not words or not shutil.which(words[0]):
        raise UsageError(f"--battery-command: cannot run {command!r}; name a program that prints a percentage")
    return words


def _parse_battery(text: str) -> Readings:
    """Read what a battery's file or command gives, such as `87% charging`."""
    found = _BATTERY_TEXT.fullmatch(text.strip())
    if not found or _decimal(found["percent"]) > 100:
        raise ValueError(f"expected a percentage from 0 to 100, and found {text.strip()[:40]!r}")
    harvest = _decimal(found["watts"]) if found["watts"] else None
    power = Readings(battery=_decimal(found["percent"]) / 100, harvest=harvest)
    if not found["state"]:
        return power
    state = found["state"].lower()
    return replace(power, charging=state == "charging", mains=state == "mains")


def _decimal(text: str) -> float:
    """Read a number whose decimal mark is a point or a comma."""
    return float(text.replace(",", "."))


def _charge(battery: Path) -> float | None:
    """Return a battery's charge, from 0 to 1.

    Drivers differ in which files they offer, and some give readings that cannot be true.
    """
    percent = _number(battery / "capacity")
    if percent is not None:
        return percent / 100 if 0 <= percent <= 100 else None
    for unit in ("energy", "charge"):
        now = _number(battery / f"{unit}_now")
        full = _number(battery / f"{unit}_full")
        if now is not None and full and 0 <= now / full <= 1.1:
            return min(1.0, now / full)
    return None


def _text(path: Path) -> str:
    """Return a file's text, which is empty if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    """Return the whole number in a file, if it holds one."""
    text = _text(path)
    return int(text) if re.fullmatch(r"-?\d+", text) else None
