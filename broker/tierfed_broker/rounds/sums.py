"""Adding up a round's uploads: each update is screened, clipped and weighed, and the rest is pooled at the end."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from tierfed.heads.census import Census
from tierfed.heads.features import FeatureSums
from tierfed.heads.fit import FitSums
from tierfed.privacy.pass_sums import PassSums
from tierfed.scoring import Tally
from tierfed.screening.findings import Severity
from tierfed.training.norm_statistics import NormStatistics
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation import Aggregator, Update
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.clipping import Clipping, Ready
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.screening.outsized import restrained
from tierfed_broker.rounds.screening.pooling import Pooling
from tierfed_broker.rounds.screening.suspects import Suspects
from tierfed_broker.rounds.uploads import DecodedUpload
from tierfed_broker.rounds.waiting_update import WaitingUpdate
from tierfed_broker.rounds.weighting import MOST_GROWTH

Summed = TypeVar("Summed", Census, FeatureSums, FitSums)


class RoundSums:
    """All that a round has taken in. An update streams into the aggregator, unless a check must hold it back."""

    def __init__(
        self,
        context: RunContext,
        aggregator: Aggregator,
        suspects: Suspects,
        assignments: Mapping[str, Assignment],
        weigh: Callable[[Update, Assignment], Update],
        clipping: Clipping,
    ) -> None:
        self.clipping = clipping
        self.uploads: dict[str, DecodedUpload] = {}
        """What each device sent, apart from its update."""
        self.sketched: dict[str, Floats] = {}
        """What the updates leave in the gateway's sketches, if they are used."""
        self.norms: dict[tuple[int, str], tuple[NormStatistics, Floats]] = {}
        """By version and tier: the pooled batch-norm statistics, and the model at which they were taken."""
        self.masked_tally: Tally | None = None
        """The fleet's tally, if it came as one sum."""
        self.masked_passes = PassSums()
        """The same for its census, feature sums and fit."""
        self._context = context
        self._aggregator = aggregator
        self._suspects = suspects
        self._assignments = assignments
        self._weigh = weigh
        self._unjudged: dict[str, WaitingUpdate] = {}

    def add(self, device: str, decoded: DecodedUpload, staleness_discount: float) -> None:
        """Take in one upload. Its update and its partials are taken out of it, so that their memory is freed."""
        assignment = self._assignments[device]
        self._count_traffic(decoded)
        for partial in decoded.partials:
            self._aggregator.add_partial(partial, assignment.factor, staleness_discount)
        ready: Iterable[Ready] = []
        if decoded.update and self._suspects.must_wait(device, decoded, assignment):
            self._unjudged[device] = WaitingUpdate(decoded.update)
        elif decoded.update:
            ready = self.clipping.take(decoded.update, assignment)
        decoded.update = None
        decoded.partials = []
        self.uploads[device] = decoded
        self._aggregate(ready)

    def close(self, can_do_without_norms: bool) -> list[str]:
        """Complete the sums, now that all the evidence is in. Return the devices whose updates are refused."""
        self._suspects.review(self._assignments, self.uploads)
        refused = self._judge_waiting_updates()
        for device in refused:
            del self.uploads[device]
        self._pool_norms(last_resort=not can_do_without_norms)
        self._aggregate(self.clipping.release())
        for device, excess in self.clipping.excess.items():
            if self.clipping.is_bad(device):
                times = excess * self._context.job.limits.clip
                self._assignments[device].bad = f"{times:.3g} times as long as the fleet's"
        for device, reason in self._aggregator.close().items():
            self._assignments[device].bad = self._assignments[device].bad or reason
        return refused

    def tally(self) -> Tally:
        """Return the devices' pooled tally."""
        if self.masked_tally:
            return self.masked_tally
        tallies = {device: decoded.tally for device, decoded in self.uploads.items()}
        return self._pooling().tally(tallies, self._context.card.data, self._context.job.limits.share)

    def census(self) -> Census | None:
        """Return the devices' pooled counts of their classes."""
        sent = self._weighted({device: decoded.census for device, decoded in self.uploads.items()})
        senders = {device: self._assignments[device] for device in sent}
        reported = {device: MOST_GROWTH * sender.factor * sender.samples for device, sender in senders.items()}
        return self.masked_passes.census or self._pooling().census(sent, reported)

    def features(self, tier: str) -> FeatureSums | None:
        """Return the pooled sums of a tier's features."""
        sent = self._weighted({device: decoded.features.get(tier) for device, decoded in self.uploads.items()})
        return self.masked_passes.features.get(tier) or self._pooling().features(sent)

    def fit(self) -> FitSums | None:
        """Return how well the head that was sent fits the devices' samples."""
        sent = self._weighted({device: decoded.fit for device, decoded in self.uploads.items()})
        return self.masked_passes.fit or self._pooling().fit(sent)

    def ranges(self) -> Floats | None:
        """Return the pooled ranges of the devices' activations."""
        sent = {device: decoded.ranges for device, decoded in self.uploads.items() if decoded.ranges is not None}
        return self._pooling().ranges(sent)

    def _weighted(self, sent: Mapping[str, Summed | None]) -> dict[str, Summed]:
        """Return the sums of those who sent any. A child gateway's count as many times as its gradient does."""
        return {device: sums.scaled(self._assignments[device].factor) for device, sums in sent.items() if sums}

    def _judge_waiting_updates(self) -> list[str]:
        refused = []
        for device in sorted(self._unjudged):
            waiting = self._unjudged.pop(device)
            if self._suspects.severity(device) == Severity.WRONG:
                refused.append(device)
            else:
                self._aggregate(self._admit(waiting.decoded(), self._assignments[device]))
        return refused

    def _admit(self, update: Update, assignment: Assignment) -> Iterable[Ready]:
        """Pass an update that has been judged on to clipping, and return those that are now ready."""
        update = restrained(update, assignment, self.uploads, self._context.job.limits.share)
        return self.clipping.take(update, assignment)

    def _pool_norms(self, last_resort: bool) -> None:
        by_model = defaultdict[tuple[int, str], dict[str, NormStatistics]](dict)
        for device, decoded in self.uploads.items():
            assignment = self._assignments[device]
            factor = assignment.factor if assignment.task.moments else 1.0
            for tier, statistics in decoded.norms.items():
                samples = max(1, round(factor * statistics.samples))
                by_model[assignment.task.version, tier][device] = replace(statistics, samples=samples)
        for key, by_device in by_model.items():
            if pooled := self._pooling().norms(by_device, last_resort):
                self.norms[key] = (pooled, self._assignments[next(iter(by_device))].base)

    def _pooling(self) -> Pooling:
        senders = {device: self._assignments[device] for device in self.uploads}
        fleets = {device for device, assignment in senders.items() if not assignment.reader.is_one_device}
        surveyed = {device for device, decoded in self.uploads.items() if decoded.survey}
        counted = {device: assignment.counted for device, assignment in senders.items()}
        return Pooling(self._suspects, frozenset(fleets | surveyed), counted, self._context.job.limits.screen)

    def _aggregate(self, ready: Iterable[Ready]) -> None:
        for update, assignment in ready:
            self._aggregator.add(self._weigh(update, assignment))
            if not assignment.task.alone:
                self.sketched |= self._context.sketches.left_by(update)
            del update  # The next one may yet have to be decoded, and would need room beside it.

    def _count_traffic(self, decoded: DecodedUpload) -> None:
        traffic = self._context.record.traffic
        changes = [decoded.update.change] if decoded.update else [partial.mean for partial in decoded.partials]
        traffic.values += sum(len(change.values) for change in changes)
        traffic.updates_float32 += sum(4 * change.length for change in changes)
        traffic.updates += decoded.update_bytes
        traffic.norm += decoded.norm_bytes
        traffic.sums += decoded.sums_bytes
