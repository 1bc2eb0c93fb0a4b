"""A state folder that this process has claimed: its bundle, its state, and writing both."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tierfed.bundle import Bundle, check_destination
from tierfed.catalog import CATALOG, Catalog
from tierfed.errors import UsageError
from tierfed.util.sqlite import saving_to
from tierfed_broker.gateway.backups import BUNDLE, install_bundle, replacing_models, stage_bundle
from tierfed_broker.gateway.job_changes import describe, not_excluding, record_changes
from tierfed_broker.gateway.noted_orders import apply_noted, read_noted, write_noted
from tierfed_broker.gateway.resuming import remember_command, resume
from tierfed_broker.gateway.stored_weights import StoredWeights
from tierfed_broker.models.folders import MODELS
from tierfed_broker.models.onnx_writer import write_models
from tierfed_broker.orders import Include, Order
from tierfed_broker.state import exclusions
from tierfed_broker.state.database import DATABASE, GatewayStore, remedy, version_file, write_copy
from tierfed_broker.state.gateway_state import GatewayState, first_state
from tierfed_broker.state.records import RunRecord
from tierfed_broker.status.settings import Change


class RunFolder:
    """The run in a state folder. A gateway works on one, and so does an order while no gateway is running."""

    def __init__(
        self, path: Path, given: Bundle | None = None, settings: Sequence[str] = (), run_name: str | None = None
    ) -> None:
        """Resume the run in the folder, or start one. With no bundle `given`, the one that is stored there runs."""
        self.path = path
        self.changes_at_start: list[Change] = []
        """The keys of the job that this start has changed."""
        self._run_name = run_name
        self._store = GatewayStore(path)
        try:
            self.bundle, self.state = self._load(given, settings)
            self._inherited_orders = read_noted(path)
            """The orders that the last gateway had noted when it was killed, until the saved state holds them."""
        except BaseException:
            self._store.close()
            raise
        apply_noted(self._inherited_orders, self.record)
        for noted in self._inherited_orders:
            self.readmit(noted.order)
        self._version_files = self._list_version_files()

    @property
    def record(self) -> RunRecord:
        return self.state.record

    def first_state(self, bundle: Bundle) -> GatewayState:
        """Return the state of a new run of that bundle."""
        return first_state(bundle.job, bundle.card, bundle.weights, self._run_name or secrets.token_hex(4))

    def readmit(self, order: Order) -> list[str]:
        """Take a device that the order includes out of `round.exclude`, and describe any change. `install` saves it.

        An open round can go on, since a coordinator goes by the devices' records and not by that key.
        """
        before = self.bundle.job
        if not (isinstance(order, Include) and order.device in before.round.exclude):
            return []
        self.bundle = not_excluding(self.bundle, order.device)
        self.record.switched = True
        return describe(record_changes(self.record, before, self.bundle.job, "an order"), in_force=())

    def install(self) -> None:
        """Write the bundle and the state, so that a crash leaves either both as they were or both as they are."""
        self.record.name = self.bundle.job.name
        self.record.settings.in_force = self.bundle.settings
        for name, device in self.record.devices.items():
            exclusions.follow_job(name, device, self.bundle.job)
        with saving_to(self.path):
            stage_bundle(self.path, self.bundle, self.record)
        self.save()
        install_bundle(self.path, self.record.bundles)
        self.bundle = replace(self.bundle, weights=StoredWeights(self.path / BUNDLE, self.bundle.weights))

    def save(self, thorough: bool = True, emulation: Iterable[tuple[str, bytes]] = ()) -> None:
        """Save the state in one transaction, and then remove the files of the versions that it no longer keeps."""
        self._store.save(self.state, thorough, emulation)
        if thorough and self._inherited_orders:
            write_noted(self.path, [])
            self._inherited_orders = []
        before = self._version_files
        self._version_files = self._list_version_files()
        for file in before - self._version_files:
            file.unlink(missing_ok=True)

    def write_version(self) -> None:
        """Write the state as the newest version's file, to roll back to."""
        record = self.record
        barred = [name for name, device in record.devices.items() if device.excluded or device.quarantine]
        file = version_file(self.path, record.run, record.rounds)
        with saving_to(self.path):
            self._store.ledger.write(record)  # No model may be on disk before its cost is.
            write_copy(file, self.state, barred)
        self._version_files.add(file)

    def write_models(self) -> Catalog | None:
        """Write each tier's model to `models/`, if the run has had a version."""
        if not (self.state.served or self.record.versions):
            return None
        with saving_to(self.path), replacing_models(self.path / MODELS):
            return write_models(self.bundle, self.state.as_written(), self.path / MODELS)

    def close(self) -> None:
        self._store.close()

    def _load(self, given: Bundle | None, settings: Sequence[str]) -> tuple[Bundle, GatewayState]:
        path = self.path
        if state := self._store.load():
            install_bundle(path, state.record.bundles)
            bundle, self.changes_at_start = resume(path, state.record, given, settings)
            return bundle, state
        if (path / MODELS / CATALOG).exists():
            raise UsageError(f"{path / DATABASE} is missing or empty; {remedy(path / DATABASE)}")
        if not given:
            raise UsageError(f"{path} holds no run yet; name the bundle to start it with")
        check_destination(path / BUNDLE)
        bundle = given.with_settings(settings) if settings else given
        state = self.first_state(bundle)
        remember_command(state.record, given, settings)
        self._store.ledger.charge_to(state.record)
        return bundle, state

    def _list_version_files(self) -> set[Path]:
        return {version_file(self.path, self.record.run, version.round) for version in self.record.versions}
