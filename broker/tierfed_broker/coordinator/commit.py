"""Entering a closed round into the gateway's state."""

import numpy as np

from tierfed_broker.aggregation.tier_heads import with_head
from tierfed_broker.methods.method import Outcome
from tierfed_broker.rounds.round import Round
from tierfed_broker.state.device_registry import DeviceRegistry


def commit(round: Round, registry: DeviceRegistry) -> Outcome:
    """Use the round's results if it had its quorum, and note how each of its devices did."""
    registry.mark_for_saving(round.assignments)
    for name, assignment in round.assignments.items():
        if assignment.failure:
            registry.blame(name, assignment.failure)
    outcome = _use_results(round, registry)
    for name, assignment in round.assignments.items():
        if assignment.bad or (assignment.accepted and round.stage.trains):
            registry.judge(name, assignment.bad)
    return outcome


def _use_results(round: Round, registry: DeviceRegistry) -> Outcome:
    record = round.context.record
    if len(round.accepted) < round.quorum:
        record.rounds_failed += 1
        round.stage.fail(record)
        return "failed"
    if round.stage.calibrates:
        _keep_calibrated_models(round)
    if not round.stage.takes_effect(record):
        return "discarded"
    for name, assignment in round.accepted.items():
        registry.used(name, assignment.task.id)
    round.stage.commit(round, registry)
    return "committed"


def _keep_calibrated_models(round: Round) -> None:
    """Make a usable model of each tier for which the round brought batch-norm statistics.

    Devices take those at the weights that they were sent, which saves a second download. So a tier with batch norm
    becomes usable, and is scored, one round behind the shared model.
    """
    context = round.context
    for (version, name), (statistics, base) in sorted(round.sums.norms.items(), key=lambda item: item[0]):
        if version >= (context.record.tiers[name].version or 0):
            tier = context.model.tier(name)
            weights = base if round.stage.tier else with_head(base, context.model, tier, context.state.personal)
            context.tier_models.make_usable(tier, weights, version, statistics.moments.astype(np.float32))
