"""The orders that need the state folder's files. Each is checked before anything changes, and builds no coordinator."""

import logging
from collections.abc import Callable
from pathlib import Path

from tierfed.card import MAIN
from tierfed.errors import UsageError
from tierfed.scoring import Score
from tierfed.util.sqlite import saving_to
from tierfed_broker.gateway.backups import back_up
from tierfed_broker.gateway.run_folder import RunFolder
from tierfed_broker.gateway.switching import Check, switch
from tierfed_broker.methods.dp.budget import Budget
from tierfed_broker.models.folders import withdraw
from tierfed_broker.models.promotion import promote
from tierfed_broker.models.versions import roll_back, to_roll_back_to
from tierfed_broker.orders import Backup, Order, Promote, Rollback, Spent, Switch
from tierfed_broker.state.database import new_era, read_copy, version_file, write_copy

MOST_EPSILON = 1000
log = logging.getLogger(__name__)

FolderOrder = Backup | Promote | Rollback | Spent | Switch


def operate(order: FolderOrder, run: RunFolder, check: Check, restart: Callable[[], None]) -> tuple[str, bool]:
    """Carry out an order. Return what was done, and whether the run has changed.

    `check` refuses a bundle that could not run, and `restart` saves the changed run and goes on with it.
    """
    match order:
        case Backup():
            back_up(run.path, run.state, Path(order.folder))
            return f"Backed up round {run.record.rounds} to {order.folder}", False
        case Switch():
            return switch(run, order, check, restart), True
        case Promote():
            said = _promote(run, order.tier)
        case Rollback():
            said = _roll_back(run, order.round)
        case Spent():
            said = _declare_spent(run, order.epsilon)
    restart()
    return said, True


def log_order(order: Order, said: str) -> None:
    log.info("%s", said, extra={"facts": {"order": type(order).__name__.lower()}})


def _promote(run: RunFolder, only: str | None) -> str:
    state = run.state
    record = run.record
    if only is not None:
        run.bundle.card.models[MAIN].tier(only)
    if not record.versions:
        raise UsageError("there is no version yet; one is kept whenever the job, or a cycle of it, ends")
    version = record.versions[-1]
    names = [name for name, candidacy in version.tiers.items() if candidacy.held_back and only in (None, name)]
    if not names:
        raise UsageError(f"{only or 'every model'} of round {version.round} is promoted already")
    file = version_file(run.path, record.run, version.round)
    as_made = read_copy(file)
    for name in names:
        candidacy = version.tiers[name]
        known = as_made.record.tiers[name]
        score = known.score if known.scored == known.version else Score()
        for changed in (state, as_made):
            promote(changed, name, as_made.usable[name], candidacy.round, score)
            changed.record.versions[-1].tiers[name].held_back = None
    with saving_to(run.path):
        write_copy(file, as_made, as_made.record.devices)
    return f"Promoted {', '.join(names)} of round {version.round}"


def _roll_back(run: RunFolder, round: int | None) -> str:
    state = run.state
    record = run.record
    if record.parent:
        raise UsageError("a child gateway's model is its parent's; roll that back")
    if round is not None:
        _reinstate(run, round)
    version = to_roll_back_to(record, round)
    earlier = read_copy(version_file(run.path, record.run, version.round))
    with saving_to(run.path):
        withdraw(run.path, version.round)
    roll_back(state, earlier, new_era())
    return f"Rolled back to round {version.round}"


def _reinstate(run: RunFolder, round: int) -> None:
    """Undo a rollback's withdrawal of that version. Its own file says which tiers were promoted when it was made."""
    record = run.record
    for version in record.versions:
        if version.round == round:
            as_made = read_copy(version_file(run.path, record.run, round)).record.versions[-1]
            for name, candidacy in as_made.tiers.items():
                if not candidacy.held_back:
                    version.tiers[name].held_back = None


def _declare_spent(run: RunFolder, epsilon: float) -> str:
    if not run.record.privacy:
        raise UsageError("this job has no privacy.epsilon, so it keeps no privacy ledger")
    if not 0 <= epsilon <= MOST_EPSILON:
        raise UsageError(f"the epsilon that was spent must be from 0 to {MOST_EPSILON:,}")
    budget = Budget(run.record, run.bundle.job)
    before = budget.spent.epsilon
    budget.declare(epsilon)
    return f"Epsilon spent: {before:.3g} -> {budget.spent.epsilon:.3g} of {budget.spent.budget:g}"
