"""Building a job's `[[fleet]]`: a client for each device, on an emulated board, with its share of the data."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from tierfed.boards import Board, find_board
from tierfed.data import Dataset, infer_schema, read_data
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.job.tables.emulation import FleetTable
from tierfed.util import time_of_day
from tierfed.util.names import check_id
from tierfed_emulator.clients.agent import EmulatedDevice
from tierfed_emulator.clients.native import NativeDevice
from tierfed_emulator.physics.hardware import Condition, EmulatedHardware
from tierfed_emulator.physics.links import connected
from tierfed_emulator.physics.sunshine import sunshine_of
from tierfed_emulator.splits import split

DEFAULT_BOARD = "pi4"


def data_path(job: Job, key: str) -> Path:
    """Find the file or folder that `data.train` or `data.test` names."""
    if getattr(job.data, key) is None:
        raise UsageError(f'the emulator needs data: add {key} = "FILE" under [data]')
    path = job.locate(getattr(job.data, key))
    if not path.exists():
        raise UsageError(f"data.{key} is {path}, which does not exist; paths are relative to the job file")
    return path


def build_fleet(job: Job, data: Dataset, boards: Mapping[str, Board], prefix: str = "") -> list[EmulatedDevice]:
    """Make the job's devices, and share out `data`, which is that of `[data]`. Each id starts with `prefix`."""
    entries = job.fleet or _default_fleet(job, data)
    found = [connected(board_of(entry, job, boards), entry) for entry in entries]
    size = sum(entry.count for entry in entries)
    if size > job.limits.devices:
        raise UsageError(f"the fleet has {size:,} devices, and a gateway takes limits.devices = {job.limits.devices:,}")
    start = time_of_day.seconds_of(job.emulation.start)
    sunshine = sunshine_of(job)
    counted = Counter[str]()
    members = {}
    for entry, (board, loss) in zip(entries, found, strict=True):
        kind = entry.board if entry.board in boards else PureWindowsPath(entry.board).stem
        for _ in range(entry.count):
            warm = entry.ambient + board.heat * board.idle_watts
            state = Condition(charge=entry.battery, temperature=warm, ambient=entry.ambient, slowdown=entry.slowdown)
            name = _checked(f"{prefix}{kind}-{counted[kind]}")
            members[name] = (EmulatedHardware(board, entry, start, sunshine, state), loss)
            counted[kind] += 1
    shares = _shares(job, data, list(members))
    devices: list[EmulatedDevice] = []
    for name, (hardware, loss) in members.items():
        device_class = NativeDevice if hardware.entry.client == "native" else EmulatedDevice
        devices.append(device_class(name, hardware, loss, shares[name], job.seed))
    return devices


def _shares(job: Job, data: Dataset, names: list[str]) -> dict[str, Dataset]:
    """Split the data among the devices. A group with data of its own shares that out among its devices."""
    shares = dict[str, Dataset]()
    groups = {name: job.group_of(name) for name in names}
    for group, table in job.groups.items():
        members = [name for name in names if groups[name] == group]
        if not members:
            raise UsageError(f"groups.{group}.devices matches no device; the fleet's ids are like {names[-1]!r}")
        if table.data:
            own = job.for_group(group)
            own_data = read_data(data_path(own, "train"), infer_schema(own))
            parts = split(own_data, own.data.split, len(members), job.seed, _holds_out(own))
            shares |= zip(members, parts, strict=True)
    if rest := [name for name in names if name not in shares]:
        shares |= zip(rest, split(data, job.data.split, len(rest), job.seed, _holds_out(job)), strict=True)
    return shares


def _holds_out(job: Job) -> bool:
    """Say whether devices hold some of their samples out, to score models on."""
    return job.data.test is None or job.is_personal or bool(job.data.holdout)


def board_of(entry: FleetTable, job: Job, boards: Mapping[str, Board]) -> Board:
    """Find the profile of a `[[fleet]]` entry's board, with the entry's own battery if it names one."""
    try:
        board = find_board(entry.board, job.folder, boards)
    except UsageError as error:
        raise UsageError(f"fleet.board: {error}") from error
    return replace(board, battery_wh=entry.battery_wh or board.battery_wh)


def _checked(name: str) -> str:
    try:
        return check_id(name)
    except ValueError as error:
        raise UsageError(f"a device would be called {name!r}; in the board's name and any prefix, {error}") from error


def _default_fleet(job: Job, data: Dataset) -> tuple[FleetTable, ...]:
    """Make up a fleet for a job that has none.

    It has a device for each owner in the data, or else one cohort's worth, dealt to the tiers in turn from the widest.
    """
    if data.owners is not None and job.data.split in (None, "device"):
        size = len(np.unique(data.owners))
    else:
        size = job.round.devices
    tiers = sorted(job.tiers, key=lambda name: -job.tiers[name])
    return tuple(FleetTable(board=DEFAULT_BOARD, tier=tiers[index % len(tiers)]) for index in range(size))
