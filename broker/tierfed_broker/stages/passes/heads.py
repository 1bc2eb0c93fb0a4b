"""Solving a tier's head from the fleet's sums, judging it against the trained one, and calibrating it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from msgspec.structs import replace

from tierfed.card import Tier
from tierfed.heads.features import FeatureSums
from tierfed.heads.layout import HeadLayout
from tierfed.protocol.messages import Task
from tierfed.scoring.metric import class_names
from tierfed.util.arrays import Array, Floats
from tierfed_broker.aggregation.solved_heads import beats_trained_head, calibrated_scale, discriminant_head
from tierfed_broker.models.promotion import meets_target
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.stage import Scoring
from tierfed_broker.selection.candidate import Candidate, Pass
from tierfed_broker.stages.blobs import offered
from tierfed_broker.stages.passes.base import (
    FinishedPassStage,
    PassStage,
    all_can_sum,
    has_met_target,
)
from tierfed_broker.stages.passes.census import class_priors, class_shares, fleet_size, rare_classes
from tierfed_broker.state.device_registry import DeviceRegistry
from tierfed_broker.state.gateway_state import TierModel
from tierfed_broker.state.records import RunRecord


@dataclass(frozen=True, eq=False, kw_only=True)
class FeaturePass(PassStage):
    """A pass in which devices sum the features of a tier."""

    def __str__(self) -> str:
        return f"solving the head of {self.tier.name}"

    def work(self, context: RunContext) -> Pass:
        return Pass(self.samples(context), by_class=True, masked=context.summing.is_masked)

    def configure(self, round: Round, member: Candidate, task: Task) -> Task:
        return replace(super().configure(round, member, task), features=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class MakeModel(FeaturePass):
    """Makes a tier's model after gradient rounds, which train no head."""

    every: int = 1
    """Between rounds, it waits until the tier's newest model is so many rounds old."""

    def is_needed(self, record: RunRecord) -> bool:
        if self.closing:
            return not has_met_target(record, self.tier)
        # The sums for a round may give a model for nothing, so this waits until they are in.
        return bool(record.probed) and (record.tiers[self.tier.name].version or 0) + self.every <= record.rounds

    def commit(self, round: Round, registry: DeviceRegistry) -> None:
        if sums := round.sums.features(self.tier.name):
            keep_solved(round.context, self.tier, self.model_sent(round), sums)
            _note_missing_classes(round.context, self.tier, sums.counts)


class HeadPreview:
    """Finds out on the gateway alone whether the fleet's sums are worth their bytes, which may be those of many rounds.

    It solves a head on the test samples themselves. That flatters the head, so if it misses the target, the fleet's
    would too. This head is never kept.
    """

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._round = 0
        self._is_promising = False

    def is_promising(self, tier: Tier) -> bool:
        if self._round != self._context.record.rounds:
            self._round = self._context.record.rounds
            self._is_promising = self._meets_target(tier)
        return self._is_promising

    def _meets_target(self, tier: Tier) -> bool:
        context = self._context
        model = context.state.usable[tier.name]
        sums = context.evaluate.feature_sums(tier, model) if context.evaluate else None
        return sums is not None and _would_meet_target(context, tier, model, sums)


@dataclass(frozen=True, eq=False, kw_only=True)
class TryHead(FeaturePass, FinishedPassStage):
    """Sees whether a solved head meets the job's target already. It is often many rounds ahead of the trained one."""

    preview: HeadPreview

    def is_needed(self, record: RunRecord) -> bool:
        return super().is_needed(record) and self.preview.is_promising(self.tier)

    def commit(self, round: Round, registry: DeviceRegistry) -> None:
        context = round.context
        sums = round.sums.features(self.tier.name)
        sent = self.model_sent(round)
        if sums and sums.counts.all() and _would_meet_target(context, self.tier, sent, sums):
            keep_solved(context, self.tier, sent, sums)


@dataclass(frozen=True, eq=False, kw_only=True)
class SolveHead(FeaturePass, FinishedPassStage):
    """Solves a head for a model that local steps have trained, and measures the trained head that it must beat."""

    @classmethod
    def at_end(cls, tier: Tier, context: RunContext, scoring: Scoring, rounds: int) -> list[Self]:
        return [cls(tier=tier)] if context.summing.is_allowed and context.model.head and context.job.train.refit else []

    def is_needed(self, record: RunRecord) -> bool:
        is_trained = record.tiers[self.tier.name].head == "trained"
        return is_trained and super().is_needed(record) and not has_met_target(record, self.tier)

    def weights(self, context: RunContext) -> Floats:
        """The trained head has learnt how common each class is. Its bias is moved to how much each should count."""
        shares = class_shares(context)
        present = shares > 0
        layout = HeadLayout.of(context.model, self.tier)
        logs = np.log(class_priors(context)[present] / shares[present])
        shifts = np.zeros(len(shares))
        shifts[present] = logs - logs.min()
        own = context.state.usable[self.tier.name].weights.copy()
        own[layout.bias] += layout.by_row(shifts)
        return context.tier_models.with_tier(self.tier, own)

    def configure(self, round: Round, member: Candidate, task: Task) -> Task:
        return replace(super().configure(round, member, task), fit=True)

    def commit(self, round: Round, registry: DeviceRegistry) -> None:
        context = round.context
        known = context.record.tiers[self.tier.name]
        sent = self.model_sent(round)
        if not np.array_equal(sent.weights, context.state.usable[self.tier.name].weights):
            context.tier_models.keep(self.tier, sent, round.version, "trained")
        sums = round.sums.features(self.tier.name)
        fit = round.sums.fit()
        if not fit:
            return
        if all_can_sum(context.record):
            _note_missing_classes(context, self.tier, fit.counts)
        if sums and sums.counts.all():  # The trained head may know a class that is not in the sums.
            context.state.fitted[f"head/{self.tier.name}"] = _solved(context, sums).ravel()
            known.solved = round.version
            known.trained_accuracy = fit.accuracy(class_priors(context))


@dataclass(frozen=True, eq=False, kw_only=True)
class JudgeHead(FinishedPassStage):
    """Has the devices try a solved head. If it beats the trained one, it is calibrated and takes that one's place."""

    def __str__(self) -> str:
        return f"calibrating the head of {self.tier.name}"

    @classmethod
    def at_end(cls, tier: Tier, context: RunContext, scoring: Scoring, rounds: int) -> list[Self]:
        return [cls(tier=tier)] if context.summing.is_allowed and context.model.head and _may_solve(context) else []

    def is_needed(self, record: RunRecord) -> bool:
        return record.tiers[self.tier.name].solved == record.rounds and super().is_needed(record)

    def work(self, context: RunContext) -> Pass:
        return Pass(self.samples(context), by_class=True, masked=context.summing.is_masked)

    def configure(self, round: Round, member: Candidate, task: Task) -> Task:
        head = round.context.state.fitted[f"head/{self.tier.name}"]
        return replace(super().configure(round, member, task), fit=True, head=offered(round, [head]))

    def commit(self, round: Round, registry: DeviceRegistry) -> None:
        context = round.context
        known = context.record.tiers[self.tier.name]
        head = context.state.fitted.pop(f"head/{self.tier.name}")
        known.solved = None
        fit = round.sums.fit()
        priors = class_priors(context)
        if not fit:
            return
        features = HeadLayout.of(context.model, self.tier).folded
        if known.trained_accuracy is not None:
            _, fleet_samples = fleet_size(context.record)
            if not beats_trained_head(fit, priors, features, known.trained_accuracy, fleet_samples):
                return
        scale = calibrated_scale(fit, priors, features)
        model = _with_head(context, self.tier, self.model_sent(round), scale * head)
        context.tier_models.keep(self.tier, model, round.version, "solved")


def keep_solved(context: RunContext, tier: Tier, model: TierModel, sums: FeatureSums) -> None:
    """Make the tier's newest model from these weights and a head that is solved from their sums."""
    record = context.record
    known = record.tiers[tier.name]
    head = _solved(context, sums)
    had_reached = record.reached
    context.tier_models.keep(tier, _with_head(context, tier, model, head), record.rounds, "solved")
    context.state.fitted[f"head/{tier.name}"] = head.ravel()
    known.solved = record.rounds
    known.trained_accuracy = None
    entry = record.entry(record.rounds)
    if entry and record.reached and not had_reached:  # What it took to meet the target includes the sums.
        for total in ("seconds", "bytes_up", "bytes_down", "joules", "battery_joules"):
            setattr(entry, total, getattr(record, total))


def _solved(context: RunContext, sums: FeatureSums) -> Floats:
    return discriminant_head(sums, class_priors(context), rare_classes(context))


def _would_meet_target(context: RunContext, tier: Tier, model: TierModel, sums: FeatureSums) -> bool:
    """Say whether the model ends the job, with a head that is solved from these sums."""
    assert context.evaluate
    solved = _with_head(context, tier, model, _solved(context, sums))
    return meets_target(context.evaluate(tier, solved), context.job, context.card.data)


def _may_solve(context: RunContext) -> bool:
    return context.job.train.refit or context.record.gradient_rounds


def _with_head(context: RunContext, tier: Tier, model: TierModel, head: Floats) -> TierModel:
    return TierModel(HeadLayout.of(context.model, tier).with_head(model.weights, head), model.norm)


def _note_missing_classes(context: RunContext, tier: Tier, counts: Array) -> None:
    """Name the classes that the census found, and of which none of this tier's passes had a sample."""
    census = context.record.census
    found = zip(class_names(context.card.data), census.counts if census else (), counts, strict=False)
    context.record.tiers[tier.name].missing_classes = tuple(name for name, held, seen in found if held and not seen)
