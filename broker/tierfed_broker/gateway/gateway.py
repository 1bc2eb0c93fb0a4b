"""A coordinator joined to its state folder. Any transport can drive this: events in, packets out."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from tierfed.bundle import Bundle, check_destination
from tierfed.catalog import CATALOG, Catalog
from tierfed.compression.codec import FLOAT_BITS
from tierfed.errors import UsageError
from tierfed.protocol.events import Connected, Event, Packet
from tierfed.protocol.messages import MAX_CHUNK, Report
from tierfed.util.sqlite import cannot_save
from tierfed_broker.coordinator.machine import Coordinator, Release, Save
from tierfed_broker.coordinator.options import Options
from tierfed_broker.gateway.backups import BUNDLE, install_bundle, replacing_models, stage_bundle
from tierfed_broker.gateway.resuming import remember_command, resume
from tierfed_broker.methods.dp.budget import check_privacy
from tierfed_broker.methods.hierarchy.as_child import Answer, as_child, check_child
from tierfed_broker.models.evaluation import evaluator_for
from tierfed_broker.models.folders import MODELS, ModelFolders
from tierfed_broker.models.onnx_writer import for_tables, in_parts, write_models
from tierfed_broker.selection.policies.custom_loader import check_policy
from tierfed_broker.state.database import DATABASE, GatewayStore, remedy, version_file, write_copy
from tierfed_broker.state.gateway_state import GatewayState, first_state
from tierfed_broker.state.privacy_ledger_file import how_to_recover
from tierfed_broker.state.settings import Change
from tierfed_broker.status import Parent, Status

Progress = Callable[[Status], None]


class Checkpoints(Protocol):
    """An emulator's part in saving. Its devices stop when the gateway does, so it need not save every round."""

    def due(self, status: Status) -> bool: ...

    def rows(self, status: Status) -> Iterable[tuple[str, bytes]]:
        """Its own state, which is written in the same transaction."""


def _local_clock(_: float) -> float:
    return time.time() + time.localtime().tm_gmtoff


class Gateway:
    """Whoever shares it between threads holds its `lock`."""

    def __init__(
        self,
        bundle: Bundle | None,
        folder: Path,
        options: Options,
        progress: Progress | None = None,
        chunk: int = MAX_CHUNK,
    ) -> None:
        """Resume the run in `folder`, or start one. With no `bundle`, the one that is stored there runs."""
        self.folder = folder
        self.lock = threading.RLock()
        self.checkpoints: Checkpoints | None = None
        self.answer: Callable[[Answer], None] = lambda _: None
        """Takes what is to go to a parent."""
        self.now: Callable[[], float] = lambda: self._handled_at
        self._options = replace(options, clock=options.clock or _local_clock)
        self._progress = progress
        self._chunk = chunk
        self._handled_at = 0.0
        self._unsent: list[Packet] = []
        self._released = False
        self.changes_at_start: list[Change] = []
        """The keys of the job that this start has changed."""
        self._store = GatewayStore(folder)
        try:
            bundle, state = self._open(bundle)
            self._kept = _version_files(folder, state.status)
            self._start(bundle, state)
        except BaseException:
            self._store.close()
            raise

    @property
    def status(self) -> Status:
        return self.coordinator.state.status

    def handle(self, event: Event, now: float) -> Iterator[Packet]:
        """The packets to send. Each comes only once what it speaks of is on disk."""
        self._handled_at = now
        unsent = self._unsent
        self._unsent = []
        yield from unsent
        if isinstance(event, Packet) and event.kind == Report.KIND:
            yield from self._restock(now)
        for action in self.coordinator.handle(event, now):
            match action:
                case Save():
                    self.save(thorough=self.coordinator.ended)
                    if self._released:  # Before any `done`, on which a device may exit.
                        self._released = False
                        yield from self._restock(now)
                case Release():
                    self._release(action.new)
                case Answer():
                    self.answer(action)
                case Packet():
                    yield action

    def restart(self, bundle: Bundle, state: GatewayState) -> None:
        """Go on with this bundle and state, as after a start. An open round is run again."""
        self._start(bundle, state)
        self._unsent = list(self.handle(Connected(), self.now()))

    def first_state(self, bundle: Bundle) -> GatewayState:
        run = self._options.run or secrets.token_hex(4)
        return first_state(bundle.job, bundle.card, bundle.weights, run)

    def check(self, bundle: Bundle, status: Status) -> None:
        """Refuse a bundle that cannot go on from that status here."""
        evaluator_for(bundle, self._options.test)
        self._check_job(bundle, status)

    def live_status(self) -> Status:
        self.status.current = self.coordinator.describe_round(self.now())
        return self.status

    def show_progress(self) -> None:
        if self._progress:
            self._progress(self.status)

    def save(self, thorough: bool = True) -> None:
        status = self.status
        status.joules, status.battery_joules = self._options.energy()
        if not self.checkpoints:
            self._store.save(self.coordinator.state, thorough)
        elif self.checkpoints.due(status):
            self._store.save(self.coordinator.state, True, self.checkpoints.rows(status))
        kept = self._kept
        self._kept = _version_files(self.folder, status)
        for path in kept - self._kept:
            path.unlink(missing_ok=True)
        self.show_progress()

    def close(self) -> None:
        self._store.close()

    def _open(self, given: Bundle | None) -> tuple[Bundle, GatewayState]:
        folder = self.folder
        settings = self._options.settings
        if state := self._store.load():
            install_bundle(folder, state.status.bundles)
            bundle, self.changes_at_start = resume(folder, state.status, given, settings)
            return bundle, state
        if (folder / MODELS / CATALOG).exists():
            raise UsageError(f"{folder / DATABASE} is missing or empty; {remedy(folder / DATABASE)}")
        if not given:
            raise UsageError(f"{folder} holds no run yet; name the bundle to start it with")
        check_destination(folder / BUNDLE)
        bundle = given.with_settings(settings) if settings else given
        state = self.first_state(bundle)
        remember_command(state.status, given, settings)
        self._store.ledger.charge_to(state.status)
        return bundle, state

    def _check_job(self, bundle: Bundle, status: Status) -> None:
        check_privacy(bundle, status)
        if self._options.parent:
            check_child(bundle.job)
        if not self._options.orders_only:
            if status.privacy and status.privacy.lost:
                raise UsageError(how_to_recover(self.folder))
            check_policy(bundle.job, self._options.policy)

    def _start(self, bundle: Bundle, state: GatewayState) -> None:
        status = state.status
        options = self._options
        self._check_job(bundle, status)
        if options.test is not None:
            options = replace(options, evaluate=evaluator_for(bundle, options.test))
        try:
            stage_bundle(self.folder, bundle, status)
        except OSError as error:
            raise cannot_save(self.folder, error) from error
        if options.parent:
            status.parent = status.parent or Parent(server="")
            status.parent.server = options.parent
            status.parent.online = False
        else:
            status.parent = None
            state.owed = {}
            state.sent = {}
        self.bundle = bundle
        status.name = bundle.job.name
        job = as_child(bundle.job) if options.parent else bundle.job
        status.settings.in_force = bundle.settings
        failure = status.note if status.phase == "failed" else None
        self.coordinator = Coordinator(job, bundle.card, bundle.graphs, state, options, self._chunk)
        if failure and options.orders_only:  # Only a start tries a failed job again.
            status.phase = "failed"
            status.note = failure
        self._shelf = ModelFolders(self.folder, status.run)
        self._own: Catalog | None = None
        """The promoted models, as it wrote them."""
        self.save()  # Task ids hold the count of starts, and must never repeat.
        install_bundle(self.folder, status.bundles)

    def _release(self, new: bool) -> None:
        state = self.coordinator.state
        status = self.status
        if status.privacy and self.checkpoints:  # No model may be on disk before its cost is.
            self._store.save(state, True, self.checkpoints.rows(status))
        try:
            if new:
                barred = [name for name, one in status.devices.items() if one.excluded or one.quarantine]
                write_copy(version_file(self.folder, status.run, status.rounds), state, barred)
            with replacing_models(self.folder / MODELS):
                self._own = write_models(self.bundle, state.as_written(), self.folder / MODELS)
            self._released = True
        except OSError as error:
            raise cannot_save(self.folder, error) from error

    def _restock(self, now: float) -> list[Packet]:
        if not (stock := self._shelf.news()):
            return []
        state = self.coordinator.state
        state = state.promoted() if state.served or state.status.versions else state
        if self._own and self.bundle.job.compress.weight_bits < FLOAT_BITS:
            stock = in_parts(stock, self._own, self.bundle, state)
        return self.coordinator.restock(replace(stock, for_tables=for_tables(self.bundle, state)), now)


def _version_files(folder: Path, status: Status) -> set[Path]:
    return {version_file(folder, status.run, one.round) for one in status.versions}
