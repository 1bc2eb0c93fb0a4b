"""Carrying out orders. Each is checked before anything changes, and is on disk when it returns."""

import logging
from pathlib import Path

from tierfed.card import MAIN
from tierfed.errors import UsageError
from tierfed.scoring import Score
from tierfed.screening.findings import Severity
from tierfed.util.names import suggest
from tierfed_broker.gateway.backups import back_up
from tierfed_broker.gateway.gateway import Gateway
from tierfed_broker.gateway.switching import switch
from tierfed_broker.methods.dp.budget import Budget
from tierfed_broker.models.folders import withdraw
from tierfed_broker.models.promotion import promote
from tierfed_broker.models.versions import roll_back, to_roll_back_to
from tierfed_broker.orders import Backup, Exclude, Include, Order, Pause, Promote, Resume, Rollback, Spent, Switch
from tierfed_broker.state.database import new_era, read_copy, version_file, write_copy

MOST_EPSILON = 1000
log = logging.getLogger(__name__)


def obey(gateway: Gateway, order: Order) -> str:
    match order:
        case Pause() | Resume():
            said = _pause(gateway, isinstance(order, Pause))
        case Exclude() | Include():
            said = _exclude(gateway, order.device, isinstance(order, Exclude))
        case Promote():
            said = _promote(gateway, order.tier)
        case Rollback():
            said = _roll_back(gateway, order.round)
        case Backup():
            back_up(gateway.folder, gateway.coordinator.state, Path(order.folder))
            said = f"Backed up round {gateway.status.rounds} to {order.folder}"
        case Switch():
            said = switch(gateway, order)
        case Spent():
            said = _declare_spent(gateway, order.epsilon)
    gateway.coordinator.reconsider(gateway.now())
    gateway.save()
    log.info("%s", said, extra={"facts": {"order": type(order).__name__.lower()}})
    return said


def _pause(gateway: Gateway, paused: bool) -> str:
    if paused and gateway.coordinator.ended:
        raise UsageError("the job has ended, so there is nothing to pause")
    gateway.status.paused = paused
    closing = gateway.coordinator.describe_round(gateway.now())
    return ("Pausing once the open round has closed" if closing else "Paused") if paused else "Resumed"


def _exclude(gateway: Gateway, name: str, excluded: bool) -> str:
    devices = gateway.status.devices
    if name not in devices:
        raise UsageError(
            f"the gateway knows no device {name[:80]!r}" + f"; {suggest(name, list(devices)[:50])}" * bool(devices)
        )
    device = devices[name]
    if excluded:
        device.excluded = True
        device.reason = "excluded by an order"
        device.reason_round = gateway.status.rounds + 1
        device.trusted = False
        return f"{name} is excluded"
    if name in gateway.bundle.job.round.exclude:
        raise UsageError(f"{name} is in the job's round.exclude; change that key")
    if not (device.excluded or device.quarantine) and device.doubt and device.doubt.severity >= Severity.ODD:
        device.trusted = True
        return f"{name} counts in full, although {device.suspect}"
    if device.excluded or device.quarantine:
        device.reason = device.reason_round = None
    device.excluded = False
    device.strikes = 0
    device.quarantine = None
    device.quarantine_ends = None
    device.agreement = 0.0
    return f"{name} may train"


def _promote(gateway: Gateway, only: str | None) -> str:
    state = gateway.coordinator.state
    status = gateway.status
    if only is not None:
        gateway.bundle.card.models[MAIN].tier(only)
    if not status.versions:
        raise UsageError("there is no version yet; one is kept whenever the job, or a cycle of it, ends")
    version = status.versions[-1]
    names = [name for name, candidacy in version.tiers.items() if candidacy.held_back and only in (None, name)]
    if not names:
        raise UsageError(f"{only or 'every model'} of round {version.round} is promoted already")
    file = version_file(gateway.folder, status.run, version.round)
    as_made = read_copy(file)
    for name in names:
        candidacy = version.tiers[name]
        known = as_made.status.tiers[name]
        score = known.score if known.scored == known.version else Score()
        for changed in (state, as_made):
            promote(changed, name, as_made.usable[name], candidacy.round, score)
            changed.status.versions[-1].tiers[name].held_back = None
    write_copy(file, as_made, as_made.status.devices)
    gateway.restart(gateway.bundle, state)
    return f"Promoted {', '.join(names)} of round {version.round}"


def _roll_back(gateway: Gateway, round: int | None) -> str:
    state = gateway.coordinator.state
    status = gateway.status
    if status.parent:
        raise UsageError("a child gateway's model is its parent's; roll that back")
    if round is not None:
        _reinstate(gateway, round)
    version = to_roll_back_to(status, round)
    earlier = read_copy(version_file(gateway.folder, status.run, version.round))
    withdraw(gateway.folder, version.round)
    roll_back(state, earlier, new_era())
    gateway.restart(gateway.bundle, state)
    return f"Rolled back to round {version.round}"


def _reinstate(gateway: Gateway, round: int) -> None:
    """Undo a rollback's withdrawal of that version. Its own file says which tiers were promoted when it was made."""
    status = gateway.status
    for version in status.versions:
        if version.round == round:
            as_made = read_copy(version_file(gateway.folder, status.run, round)).status.versions[-1]
            for name, candidacy in as_made.tiers.items():
                if not candidacy.held_back:
                    version.tiers[name].held_back = None


def _declare_spent(gateway: Gateway, epsilon: float) -> str:
    if not gateway.status.privacy:
        raise UsageError("this job has no privacy.epsilon, so it keeps no privacy ledger")
    if not 0 <= epsilon <= MOST_EPSILON:
        raise UsageError(f"the epsilon that was spent must be from 0 to {MOST_EPSILON:,}")
    budget = Budget(gateway.status, gateway.bundle.job)
    before = budget.spent.epsilon
    budget.declare(epsilon)
    gateway.restart(gateway.bundle, gateway.coordinator.state)  # The open round may no longer fit the budget.
    return f"Epsilon spent: {before:.3g} -> {budget.spent.epsilon:.3g} of {budget.spent.budget:g}"
