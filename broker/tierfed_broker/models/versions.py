"""The versions that are kept, one for each end of the job, and rolling back to one."""

from tierfed.errors import UsageError
from tierfed.job.tables.operations import VersionsTable
from tierfed_broker.state.gateway_state import GatewayState
from tierfed_broker.state.records import RunRecord
from tierfed_broker.status import Candidacy, Version


def add_version(state: GatewayState, rules: VersionsTable, tiers: dict[str, Candidacy]) -> None:
    record = state.record
    record.versions = [one for one in record.versions if one.round != record.rounds]
    version = Version(round=record.rounds, seconds=record.seconds, tiers=tiers)
    while len(record.versions) >= rules.keep:
        record.versions.remove(next((one for one in record.versions if not _promoted(one)), record.versions[0]))
    record.versions.append(version)


def _promoted(version: Version) -> bool:
    return any(not one.held_back for one in version.tiers.values())


def to_roll_back_to(record: RunRecord, round: int | None) -> Version:
    promoted = [one for one in record.versions if _promoted(one)]
    found = promoted[-2:-1] if round is None else [one for one in promoted if one.round == round]
    if found:
        return found[0]
    if not promoted:
        raise UsageError("no version has been promoted yet; one is kept whenever the job, or a cycle of it, ends")
    lack = "no earlier version is kept" if round is None else f"no promoted version of round {round} is kept"
    raise UsageError(f"{lack}; the promoted ones are of round {', '.join(str(one.round) for one in promoted)}")


def roll_back(state: GatewayState, earlier: GatewayState, era: str) -> None:
    """The count of rounds goes on, and whatever was learnt since that version is forgotten."""
    record = state.record
    round = earlier.record.rounds
    state.weights = earlier.weights
    state.served = earlier.served
    state.usable = earlier.usable | earlier.served
    state.moments = earlier.moments
    state.traces = earlier.traces
    state.finishing = earlier.finishing
    state.personal = earlier.personal
    record.era = era
    record.reached = None
    for name, tier in record.tiers.items():
        then = earlier.record.tiers[name]
        written = earlier.as_written().record.tiers[name]
        tier.version = written.version
        tier.scored = written.scored
        tier.score = written.score
        tier.promoted = then.promoted
        tier.promoted_score = then.promoted_score
        tier.decline = 0.0
        record.accuracy[name] = tier.score.accuracy
        record.rmse[name] = tier.score.rmse
    for version in record.versions:
        for one in version.tiers.values():
            if version.round > round and not one.held_back:
                one.held_back = f"withdrawn by a rollback to round {round}"
