"""The fleet as a table that can be searched, filtered, sorted and paged."""

from collections import Counter
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from tierfed_broker.cli.status_table import consequence, in_number_order
from tierfed_broker.status import DeviceStatus, Status, TaskStatus

State = Literal["quarantined", "excluded", "working", "idle", "asleep", "offline"]
STATES: tuple[State, ...] = get_args(State)
Column = Literal["id", "state", "tier", "battery", "link", "samples", "updates", "reason"]


class Row(Struct, gc=False):
    id: str
    state: State
    tier: str | None
    battery: float | None
    charging: bool | None
    mains: bool | None
    link: float | None
    """Bytes a second, measured or from its profile."""
    samples: int
    updates: int
    reason: str | None
    reason_round: int | None
    error: str | None
    quarantine: str | None
    quarantine_left: float | None
    """Seconds."""
    suspect: str | None
    """Why it looks wrong, and what follows from that."""
    overrulable: bool
    """The doubt about it keeps it out of something, which an `include` order would end."""


class Query(Struct, forbid_unknown_fields=True):
    search: Annotated[str, Meta(max_length=200)] = ""
    state: State | None = None
    tier: str | None = None
    sort: Column = "id"
    descending: bool = False
    offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=1, le=500)] = 25


class Page(Struct):
    total: int
    """The devices that match."""
    offset: int
    states: dict[State, int]
    """How many would match with each `state`."""
    devices: list[Row]


def rows_of(status: Status) -> list[Row]:
    """This is all that the gateway waits for."""
    tasks = _tasks(status)
    now = status.seconds
    return [
        Row(
            name,
            _state(one, tasks.get(name)),
            one.tier,
            one.report.battery,
            one.report.charging,
            one.report.mains,
            one.estimate.link,
            one.report.samples,
            one.updates,
            one.reason,
            one.reason_round,
            one.error,
            one.quarantine,
            None if one.quarantine_ends is None else max(0.0, one.quarantine_ends - now),
            f"{one.suspect}{consequence(one)}" if one.suspect else None,
            one.suspicion_effect in ("not pooled", "kept out"),
        )
        for name, one in status.devices.items()
    ]


def count_states(status: Status) -> dict[State, int]:
    tasks = _tasks(status)
    return _in_full(Counter([_state(one, tasks.get(name)) for name, one in status.devices.items()]))


def page_of(rows: list[Row], query: Query) -> Page:
    """Unknown values sort last either way. An offset beyond the end gives the last page."""
    if words := query.search.strip().casefold():
        rows = [row for row in rows if words in _text(row)]
    rows = [row for row in rows if query.tier in (None, row.tier)]
    states = _in_full(Counter(row.state for row in rows))
    rows = sorted((row for row in rows if query.state in (None, row.state)), key=_KEYS["id"])
    key = _KEYS.get(query.sort) or attrgetter(query.sort)
    known = sorted((row for row in rows if key(row) is not None), key=key, reverse=query.descending)
    rows = known + [row for row in rows if key(row) is None]
    offset = query.offset if query.offset < len(rows) else max(0, len(rows) - 1) // query.limit * query.limit
    return Page(len(rows), offset, states, rows[offset : offset + query.limit])


_KEYS: dict[Column, Callable[[Row], Any]] = {
    "id": lambda row: in_number_order(row.id),
    "state": lambda row: STATES.index(row.state),
    "reason": lambda row: row.reason_round,
}


def _tasks(status: Status) -> Mapping[str, TaskStatus]:
    return status.current.tasks if status.current else {}


def _state(device: DeviceStatus, task: TaskStatus | None) -> State:
    if device.quarantine:
        return "quarantined"
    if device.excluded:
        return "excluded"
    if not device.online:
        return "offline" if device.wakes is None else "asleep"
    return "working" if task and task.state in ("working", "uploading") else "idle"


def _in_full(counts: Counter[State]) -> dict[State, int]:
    return {state: counts[state] for state in STATES}


def _text(row: Row) -> str:
    suspicion = row.suspect and f"suspect: {row.suspect}"
    return "\n".join(filter(None, (row.id, row.reason, row.error, row.quarantine, suspicion))).casefold()
