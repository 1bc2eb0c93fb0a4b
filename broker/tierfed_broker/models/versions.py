"""The versions that are kept, one for each end of the job, and rolling back to one."""

from tierfed.errors import UsageError
from tierfed.job.tables.operations import VersionsTable
from tierfed_broker.state.gateway_state import GatewayState
from tierfed_broker.state.records import RunRecord
from tierfed_broker.status import Candidacy, Version


def add_version(state: GatewayState, rules: VersionsTable, tiers: dict[str, Candidacy]) -> None:
    """Keep the present round as a version. To make room, the oldest unpromoted one goes, or else the oldest."""
    record = state.record
    record.versions = [version for version in record.versions if version.round != record.rounds]
    while len(record.versions) >= rules.keep:
        unpromoted = [version for version in record.versions if not _is_promoted(version)]
        record.versions.remove(unpromoted[0] if unpromoted else record.versions[0])
    record.versions.append(Version(round=record.rounds, seconds=record.seconds, tiers=tiers))


def _is_promoted(version: Version) -> bool:
    return any(not candidacy.held_back for candidacy in version.tiers.values())


def to_roll_back_to(record: RunRecord, round: int | None) -> Version:
    """Find the promoted version of that round, or by default the last promoted one but one."""
    promoted = [version for version in record.versions if _is_promoted(version)]
    found = promoted[-2:-1] if round is None else [version for version in promoted if version.round == round]
    if found:
        return found[0]
    if not promoted:
        raise UsageError("no version has been promoted yet; one is kept whenever the job, or a cycle of it, ends")
    lack = "no earlier version is kept" if round is None else f"no promoted version of round {round} is kept"
    raise UsageError(f"{lack}; the promoted ones are of round {', '.join(str(version.round) for version in promoted)}")


def roll_back(state: GatewayState, earlier: GatewayState, era: str) -> None:
    """Put an earlier version's models back, and forget what was learnt since. The count of rounds goes on."""
    record = state.record
    round = earlier.record.rounds
    state.weights = earlier.weights
    state.served = earlier.served
    state.usable = earlier.usable | earlier.served
    state.moments = earlier.moments
    state.traces = earlier.traces
    state.finishing = earlier.finishing
    state.personal = earlier.personal
    state.fitted = earlier.fitted
    record.gradient_rounds = earlier.record.gradient_rounds
    record.probed = {}
    record.between = 0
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
        tier.head = then.head
        tier.holds_norms = then.holds_norms
        tier.solved = None
        record.accuracy[name] = tier.score.accuracy
        record.rmse[name] = tier.score.rmse
    for version in record.versions:
        for candidacy in version.tiers.values():
            if version.round > round and not candidacy.held_back:
                candidacy.held_back = f"withdrawn by a rollback to round {round}"
