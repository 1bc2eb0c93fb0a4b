"""The status at a size that grows with neither the fleet nor the rounds."""

from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import Any, TypeVar

from msgspec import to_builtins
from msgspec.structs import asdict

from tierfed_broker.status import OpenRound, RoundStatus, Status
from tierfed_broker.web.devices import count_states

MOST_POINTS = 120
MOST_TASKS = 48
MOST_VERSIONS = 50
T = TypeVar("T")


def overview(status: Status) -> dict[str, Any]:
    left_out = ("devices", "history", "current", "versions")
    found: dict[str, Any] = to_builtins({key: value for key, value in asdict(status).items() if key not in left_out})
    tiers = Counter([device.tier for device in status.devices.values()])
    return found | {
        "current": status.current and _current(status.current),
        "versions": to_builtins(status.versions[-MOST_VERSIONS:]),
        "states": count_states(status),
        "suspects": sum(bool(device.suspect) for device in status.devices.values()),
        "metric_title": status.measure.title,
        "tier_devices": {name: tiers[name] for name in status.tiers},
        "tier_order": list(status.tiers),  # JavaScript reorders keys that are numbers.
        "curves": _curves(status),
    }


def _current(current: OpenRound) -> dict[str, Any]:
    return {
        "title": current.title,
        "quorum": current.quorum,
        "seconds_left": current.seconds_left,
        "states": Counter([task.state for task in current.tasks.values()]),
        "tasks": [{"device": name, **to_builtins(task)} for name, task in islice(current.tasks.items(), MOST_TASKS)],
    }


def _curves(status: Status) -> dict[str, Any]:
    """A point is a round, its running seconds and bytes, and a value."""

    def curve(read: Callable[[RoundStatus], float | None]) -> list[tuple[int, float, int, float]]:
        known = _spread([(one, value) for one in status.history if (value := read(one)) is not None])
        return [(one.round, round(one.seconds, 2), one.bytes_up + one.bytes_down, _short(at)) for one, at in known]

    def scores(figure: str, tier: str) -> list[tuple[int, float, int, float]]:
        return curve(lambda one: getattr(one, figure).get(tier))

    by_tier = {
        figure: {tier: scores(figure, tier) for tier in status.tiers} for figure in ("accuracy", "rmse", "metric")
    }
    return by_tier | {"loss": curve(lambda one: one.loss)}


def _spread(points: list[T]) -> list[T]:
    """The stride is a power of two, so that a growing curve keeps its shape from one poll to the next."""
    stride = 1 << ((len(points) - 1) // MOST_POINTS).bit_length()
    return points[:-1:stride] + points[-1:]


def _short(value: float) -> float:
    return float(f"{value:.5g}")
