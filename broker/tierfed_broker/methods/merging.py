"""The methods that only put another aggregator in place of the partitioned average."""

from dataclasses import dataclass, replace

from tierfed.job.tables.server import FEWEST_HOLDERS
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation import Aggregator
from tierfed_broker.aggregation.tier_heads import TierHeads
from tierfed_broker.aggregation.trimmed_mean import TrimmedMean
from tierfed_broker.methods.method import Admission, Method
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.stage import Stage


@dataclass
class RobustRule(Method):
    """Merges by the trimmed mean or the median, which need several updates to choose among."""

    context: RunContext

    def admit(self, stage: Stage, admission: Admission) -> Admission:
        return replace(admission, needed=max(admission.needed, FEWEST_HOLDERS)) if stage.trains else admission

    def aggregator(self, stage: Stage, weights: Floats, sent: Floats) -> Aggregator:
        context = self.context
        return TrimmedMean(context.model, weights, sent, context.job.server, context.record.devices)

    def quorum(self, round: Round, quorum: int) -> int:
        return max(quorum, FEWEST_HOLDERS) if round.stage.trains else quorum


@dataclass
class PerTierHeads(Method):
    """Gives each tier a head that only its own devices train."""

    context: RunContext

    def aggregator(self, stage: Stage, weights: Floats, sent: Floats) -> Aggregator | None:
        context = self.context
        if stage.tier:
            return None
        return TierHeads(context.model, weights, context.job.round.shares, sent, context.state.personal)
