"""The privacy ledger's own file, which no version or backup holds, so that restoring one cannot lower it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from tierfed.digests import digest
from tierfed.errors import UsageError
from tierfed.util.atomic_write import write_atomically
from tierfed_broker.state.records import DeviceRecord, RunRecord
from tierfed_broker.status.privacy_ledger import PrivacyLedger

FORMAT = 1
LEDGER = "privacy-ledger.json"


class Costs(Struct, kw_only=True):
    """All that differential privacy has cost a state folder, over every run that it has held."""

    spending: PrivacyLedger
    exposures: dict[str, float]
    """The privacy cost of each device that has any."""

    @classmethod
    def of(cls, ledger: PrivacyLedger, devices: Mapping[str, DeviceRecord]) -> Self:
        """Gather the costs from a run's ledger and its devices."""
        exposures = {name: device.exposure for name, device in devices.items() if device.exposure}
        return cls(spending=ledger, exposures=exposures)

    def charge_to(self, record: RunRecord) -> None:
        """Raise each figure in a run's record to what the ledger has. None ever falls.

        A run that has trained with no noise can have no epsilon, and is refused.
        """
        recorded = self.spending
        if record.privacy is None:
            may_have_spent = self.exposures or recorded.sampled or recorded.least_exposure or recorded.lost
            if not may_have_spent:
                return
            if record.rounds:
                raise UsageError(
                    "that run has trained with no noise, and this state has a privacy ledger; "
                    "start a broker on a backup of that run, in a folder of its own"
                )
            record.privacy = PrivacyLedger(budget=recorded.budget, delta=recorded.delta, clip=recorded.clip)
        record.privacy.raise_to(recorded)
        for name, exposure in self.exposures.items():
            device = record.devices.setdefault(name, DeviceRecord(online=False))
            device.exposure = max(device.exposure, exposure)


class _Stored(Struct):
    """The contents of the ledger's file: the costs, with a checksum of their bytes."""

    format: int
    digest: str
    costs: msgspec.Raw


class LedgerFile:
    """Reads and writes the ledger of one state folder."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / LEDGER
        self._written = b""

    def read(self) -> Costs | None:
        """Return the saved costs, or None if the file is missing or damaged."""
        try:
            stored = msgspec.json.decode(self.path.read_bytes(), type=_Stored)
            if stored.format > FORMAT:
                raise UsageError(f"{self.path} is in format {stored.format}; upgrade tierfed to open it")
            if digest(bytes(stored.costs)) != stored.digest:
                return None
            return msgspec.json.decode(stored.costs, type=Costs)
        except (FileNotFoundError, ValueError, msgspec.DecodeError):
            return None

    def write(self, record: RunRecord) -> None:
        """Save what the run has spent, unless that is unknown or has not changed."""
        if record.privacy is None or record.privacy.lost:
            return
        costs = msgspec.json.encode(Costs.of(record.privacy, record.devices))
        if costs != self._written:
            write_atomically(self.path, msgspec.json.encode(_Stored(FORMAT, digest(costs), msgspec.Raw(costs))))
            self._written = costs

    def charge_to(self, record: RunRecord, is_only_record: bool = False) -> None:
        """Bring a record that may be old up to the ledger, or mark its spending as lost if there is no ledger.

        A record that `is_only_record` comes from a gateway that kept no ledger file, and needs none.
        """
        if costs := self.read():
            costs.charge_to(record)
        elif record.privacy and not is_only_record:
            record.privacy.lost = True
        elif self.path.exists() and not record.privacy:
            raise UsageError(
                f"{self.path} is damaged, and nothing else says what was spent. Delete it, start the broker with no "
                f"devices, and run `tierfed control {self.path.parent} spent EPSILON`"
            )


def how_to_recover(folder: Path) -> str:
    """Tell the operator of a folder whose ledger is lost what to do."""
    return (
        f"the privacy ledger {folder / LEDGER} is missing or damaged, and no backup holds one, so nothing is trained. "
        f"Copy it from the state folder that ran last, or state all that has been spent on these devices' data with "
        f"`tierfed control {folder} spent EPSILON`"
    )
