"""The versions that are kept, one for each end of the job, and rolling back to one."""

from tierfed.errors import UsageError
from tierfed.job.tables.operations import VersionsTable
from tierfed_broker.state.gateway_state import GatewayState
from tierfed_broker.status import Candidacy, Status, Version


def add_version(state: GatewayState, rules: VersionsTable, tiers: dict[str, Candidacy]) -> None:
    status = state.status
    status.versions = [one for one in status.versions if one.round != status.rounds]
    version = Version(round=status.rounds, seconds=status.seconds, tiers=tiers)
    while len(status.versions) >= rules.keep:
        status.versions.remove(next((one for one in status.versions if not _promoted(one)), status.versions[0]))
    status.versions.append(version)


def _promoted(version: Version) -> bool:
    return any(not one.held_back for one in version.tiers.values())


def to_roll_back_to(status: Status, round: int | None) -> Version:
    promoted = [one for one in status.versions if _promoted(one)]
    found = promoted[-2:-1] if round is None else [one for one in promoted if one.round == round]
    if found:
        return found[0]
    if not promoted:
        raise UsageError("no version has been promoted yet; one is kept whenever the job, or a cycle of it, ends")
    lack = "no earlier version is kept" if round is None else f"no promoted version of round {round} is kept"
    raise UsageError(f"{lack}; the promoted ones are of round {', '.join(str(one.round) for one in promoted)}")


def roll_back(state: GatewayState, earlier: GatewayState, era: str) -> None:
    """The count of rounds goes on, and whatever was learnt since that version is forgotten."""
    status = state.status
    round = earlier.status.rounds
    state.weights = earlier.weights
    state.served = earlier.served
    state.usable = earlier.usable | earlier.served
    state.moments = earlier.moments
    state.traces = earlier.traces
    state.finishing = earlier.finishing
    state.personal = earlier.personal
    status.era = era
    status.reached = None
    for name, tier in status.tiers.items():
        then = earlier.status.tiers[name]
        written = earlier.as_written().status.tiers[name]
        tier.version = written.version
        tier.scored = written.scored
        tier.score = written.score
        tier.promoted = then.promoted
        tier.promoted_score = then.promoted_score
        tier.decline = 0.0
        status.accuracy[name] = tier.score.accuracy
        status.rmse[name] = tier.score.rmse
    for version in status.versions:
        for one in version.tiers.values():
            if version.round > round and not one.held_back:
                one.held_back = f"withdrawn by a rollback to round {round}"
