"""The public status: what `tierfed status --json` prints. `state/snapshot.py` makes one from the saved records."""

from tierfed_broker.status.devices import DeviceStatus, SuspicionEffect
from tierfed_broker.status.rounds import Forecast, OpenRound, RoundStatus, Scores, TaskState, TaskStatus
from tierfed_broker.status.run import ParentStatus, Phase, Status
from tierfed_broker.status.tiers import Candidacy, TierStatus, Version
from tierfed_broker.status.traffic import Savings, Traffic

__all__ = [
    "Candidacy",
    "DeviceStatus",
    "Forecast",
    "OpenRound",
    "ParentStatus",
    "Phase",
    "RoundStatus",
    "Savings",
    "Scores",
    "Status",
    "SuspicionEffect",
    "TaskState",
    "TaskStatus",
    "TierStatus",
    "Traffic",
    "Version",
]
