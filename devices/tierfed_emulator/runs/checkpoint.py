"""The fleet's part of a saved run: each device's condition and residual, and the battery curves."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path

import msgspec
import numpy as np

from tierfed.errors import UsageError
from tierfed.submodels.runs import EDGE, Runs
from tierfed_agent.storage.residual import Residual
from tierfed_agent.storage.state import AgentState
from tierfed_broker.state.database import read_emulation
from tierfed_broker.state.records import RunRecord
from tierfed_emulator.clients.agent import EmulatedDevice
from tierfed_emulator.physics.hardware import Condition

FORMAT = 1
SAVE_EVERY = 5.0
"""The real seconds between saves, and so the most that an interruption costs beside the round that was open."""
MOST_CURVES = 48
MOST_POINTS = 600


class Curve(msgspec.Struct):
    """A battery's charge over time. When it is full, every other point is dropped."""

    points: list[tuple[float, float]] = []
    step: float = 0.1

    def add(self, seconds: float, charge: float) -> None:
        """Keep the point if enough time has passed since the last one, or if the charge has jumped."""
        if not self.points or seconds >= self.points[-1][0] + self.step or abs(charge - self.points[-1][1]) > 0.02:
            self.points.append((seconds, charge))
        if len(self.points) > MOST_POINTS:
            self.points = self.points[::2]
            self.step = 2 * seconds / MOST_POINTS


class Saved(msgspec.Struct):
    """The fleet's stored record: each device's physical state, and the battery curves, by device id."""

    format: int
    conditions: dict[str, Condition]
    curves: dict[str, Curve]


class _SavedResidual(msgspec.Struct):
    """A sparse vector as it is stored: an error-feedback residual, or a device's personal weights."""

    held: bytes
    """A bit for each coordinate, which is set if that coordinate has a value."""
    values: bytes
    tier: str


def read_saved(folder: Path) -> Saved | None:
    """Read the fleet's record from a run's folder, if it has one."""
    contents = read_emulation(folder, "fleet")
    if contents and msgspec.msgpack.decode(contents)["format"] > FORMAT:
        raise UsageError(f"{folder} was emulated by a newer tierfed; upgrade this one")
    return msgspec.msgpack.decode(contents, type=Saved) if contents else None


class Checkpoints:
    """Saves the fleet's state with the gateway's, so that an interrupted run can be resumed."""

    def __init__(self, folder: Path, devices: Sequence[EmulatedDevice]) -> None:
        self._folder = folder
        self._devices = devices
        self._saved_at = time.monotonic()
        self._written: dict[str, Residual] = {}
        self._own: dict[str, Residual] = {}
        batteries = [device.id for device in devices if device.entry.battery is not None]
        stride = max(1, ceil(len(batteries) / MOST_CURVES))
        self._curves = {name: Curve() for name in batteries[::stride]}

    def restore(self, record: RunRecord) -> None:
        """Put the devices back as the folder has them, if it does."""
        if saved := read_saved(self._folder):
            self._curves = saved.curves
            for device in self._devices:
                device.hardware.state = saved.conditions[device.id]
                device.state = AgentState(record.run, own=self._residual(device.id, "own"))
                device.recall = partial(self._residual, device.id)

    def watch(self, device: EmulatedDevice) -> None:
        """Add the device's present charge to its curve, if it is one of those that have a curve."""
        state = device.hardware.state
        if state.charge is not None and device.id in self._curves:
            self._curves[device.id].add(state.seconds, state.charge)

    def due(self, record: RunRecord) -> bool:
        """Say whether it is time to save."""
        return record.has_ended or time.monotonic() >= self._saved_at + SAVE_EVERY

    def rows(self, record: RunRecord) -> Iterator[tuple[str, bytes]]:
        """Yield the records to save, each with its key.

        Residuals that the last save wrote also leave memory, which would otherwise fill as devices take turns.
        """
        written = self._written
        self._written = {}
        for device in self._devices:
            state = device.state
            if known := record.devices.get(device.id):
                state = state.settled(state.pending is not None and state.pending.result.task == known.last_used)
            if len(state.own.values) and state.own is not self._own.get(device.id):
                self._own[device.id] = state.own
                yield f"own/{device.id}", _encode(state.own)
            if state.residual is written.get(device.id):
                self._written[device.id] = state.residual
                if not (device.busy or device.state.pending):
                    device.state = replace(device.state, residual=Residual())
                    device.recall = partial(self._residual, device.id)
                    del self._written[device.id]
            elif len(state.residual.values):
                self._written[device.id] = state.residual
                yield f"residual/{device.id}", _encode(state.residual)
        conditions = {device.id: device.hardware.state for device in self._devices}
        yield "fleet", msgspec.msgpack.encode(Saved(FORMAT, conditions, self._curves))
        self._saved_at = time.monotonic()

    def _residual(self, name: str, kind: str = "residual") -> Residual:
        contents = read_emulation(self._folder, f"{kind}/{name}")
        if not contents:
            return Residual()
        saved = msgspec.msgpack.decode(contents, type=_SavedResidual)
        coordinates = np.flatnonzero(np.unpackbits(np.frombuffer(saved.held, np.uint8)))
        return Residual.of(coordinates, np.frombuffer(saved.values, "<f4"), saved.tier)


def _encode(residual: Residual) -> bytes:
    held = Runs(np.array([0, residual.runs.edges[-1]], EDGE)).among(residual.runs)
    values = residual.values.astype("<f4", copy=False)
    return msgspec.msgpack.encode(_SavedResidual(np.packbits(held).tobytes(), values.tobytes(), residual.tier))
