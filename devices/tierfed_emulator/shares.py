"""Which devices an emulated fleet has, and which samples each of them holds."""

from collections import Counter
from collections.abc import Container, Sequence
from pathlib import Path, PureWindowsPath

from tierfed.data import Dataset, infer_schema, read_data
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.job.tables.emulation import FleetTable
from tierfed.util.names import check_id
from tierfed_emulator.splits import owners_in, split

DEFAULT_BOARD = "pi4"


def data_path(job: Job, key: str) -> Path:
    """Find the file or folder that `data.train` or `data.test` names."""
    if getattr(job.data, key) is None:
        raise UsageError(f'the emulator needs data: add {key} = "FILE" under [data]')
    path = job.locate(getattr(job.data, key))
    if not path.exists():
        raise UsageError(f"data.{key} is {path}, which does not exist; paths are relative to the job file")
    return path


def fleet_entries(job: Job, data: Dataset) -> tuple[FleetTable, ...]:
    """Return the job's fleet, or make one up if it has none.

    That has a device for each owner in the data, or else a cohort's worth, dealt to the tiers in turn from the widest.
    """
    if job.fleet:
        return job.fleet
    is_by_owner = data.owners is not None and job.data.split in (None, "device")
    size = len(owners_in(data)) if is_by_owner else job.round.devices
    tiers = sorted(job.tiers, key=lambda name: -job.tiers[name])
    return tuple(FleetTable(board=DEFAULT_BOARD, tier=tiers[index % len(tiers)]) for index in range(size))


def device_ids(job: Job, entries: Sequence[FleetTable], boards: Container[str] = (), prefix: str = "") -> list[str]:
    """Name each device after its board. `boards` are the names of any profiles that are not files."""
    size = sum(entry.count for entry in entries)
    if size > job.limits.devices:
        raise UsageError(f"the fleet has {size:,} devices, and a gateway takes limits.devices = {job.limits.devices:,}")
    counted = Counter[str]()
    names = []
    for entry in entries:
        kind = entry.board if entry.board in boards else PureWindowsPath(entry.board).stem
        for _ in range(entry.count):
            names.append(_checked(f"{prefix}{kind}-{counted[kind]}"))
            counted[kind] += 1
    return names


def share_out(job: Job, data: Dataset, names: list[str]) -> dict[str, Dataset]:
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


def _checked(name: str) -> str:
    try:
        return check_id(name)
    except ValueError as error:
        raise UsageError(f"a device would be called {name!r}; in the board's name and any prefix, {error}") from error
