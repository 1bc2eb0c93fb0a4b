"""Entering a closed round into the gateway's state: the new weights, the history and each tier's score."""

from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from tierfed.card import MAIN, Card, Tier
from tierfed.compression.quantization import FINAL_BITS, quantize
from tierfed.schema import Schema
from tierfed.scoring import Score, Tally
from tierfed.scoring.metric import Metric, class_names
from tierfed.submodels import slices
from tierfed.util.arrays import Array, Floats, Mask
from tierfed_broker.aggregation.fedopt import ServerOptimizer
from tierfed_broker.aggregation.tier_heads import with_head
from tierfed_broker.aggregation.update_sketches import UpdateSketches
from tierfed_broker.methods.dp.budget import Budget
from tierfed_broker.methods.dp.dp_fedavg import DPFedAvg
from tierfed_broker.models.promotion import Evaluate, Promotion, meets_target
from tierfed_broker.rounds.round import Round
from tierfed_broker.stages.forecast import forecast
from tierfed_broker.stages.plan import Agenda, Stage
from tierfed_broker.state.gateway_state import GatewayState, TierModel
from tierfed_broker.status import RoundStatus

LARGEST_LOSS = 1e30
"""A device's word for its loss is kept within this, so that sums of them stay finite."""


@dataclass(frozen=True)
class Ledger:
    state: GatewayState
    agenda: Agenda
    card: Card
    evaluate: Evaluate | None
    budget: Budget | None

    @property
    def traces(self) -> UpdateSketches:
        return UpdateSketches(self.agenda.job, self.agenda.model, self.state.traces)

    @property
    def promotion(self) -> Promotion:
        return Promotion(self.state, self.agenda.job, self.card, self.evaluate)

    def model_to_score(self, stage: Stage) -> TierModel:
        assert stage.tier
        return self.agenda.in_use(self.state, stage.tier) if stage.in_use else self.state.usable[stage.tier.name]

    def weights_for(self, stage: Stage) -> Floats:
        """The whole model, with the stage's tier in it as that now stands."""
        state = self.state
        tier = stage.tier
        if tier is None:
            return state.weights
        weights = state.weights.copy()
        own = self.model_to_score(stage).weights if stage.kind == "evaluate" else self._own(tier)
        weights[slices.prefix(self.agenda.model, tier)] = own
        return weights

    def as_sent(self, weights: Floats, stage: Stage) -> Floats:
        """A model that is evaluated has already been rounded, and one that is measured is about to be kept."""
        if stage.kind == "evaluate":
            return weights
        bits = self.agenda.job.compress.weight_bits
        return self._as_kept(weights) if stage.kind == "measure" else quantize(weights, self.agenda.model, bits)

    def _as_kept(self, weights: Floats) -> Floats:
        return quantize(weights, self.agenda.model, max(FINAL_BITS, self.agenda.job.compress.weight_bits))

    def enter(self, closed: Round) -> None:
        """Devices take norm statistics at the weights that they were sent, which saves a second download. So a
        tier with batch norm becomes usable, and is scored, one round behind the model. If that score meets the
        target, the round's updates are left out, so that the job ends with the weights that met it.
        """
        state = self.state
        status = self.state.status
        model = self.agenda.model
        stage = closed.stage
        for (version, name), (statistics, base) in sorted(closed.norms.items(), key=lambda item: item[0]):
            if version >= (status.tiers[name].version or 0):
                weights = base if stage.tier else with_head(base, model, model.tier(name), state.personal)
                self._make_usable(model.tier(name), weights, version, statistics.moments.astype(np.float32))
        if status.reached and not stage.tier:
            return
        for name, assignment in closed.accepted.items():
            device = status.devices[name]
            loss = assignment.result.loss if assignment.result else None
            device.last_used = assignment.task.id
            if not stage.tier and stage.kind != "keep":
                device.loss = None if loss is None else min(max(loss, -LARGEST_LOSS), LARGEST_LOSS)
        if stage.kind == "train":
            self._merge(closed)
            closed.clipping.remember()
            for name in closed.clipping.excess:
                status.clipped = status.clipped + 1
                status.devices[name].clipped = status.devices[name].clipped + 1
        elif stage.kind == "keep":
            self._add_own_scores(closed)
        elif stage.in_use and stage.tier:
            self.promotion.note_rescoring(stage.tier.name, closed.tally.score(self.card.data))
        elif stage.kind == "evaluate" and stage.tier:
            if closed.ranges is not None:
                state.usable[stage.tier.name] = replace(state.usable[stage.tier.name], ranges=closed.ranges)
            if not self.evaluate and (score := closed.tally.score(self.card.data)) != Score():
                self._add_score(stage.tier, score)

    def _merge(self, closed: Round) -> None:
        state = self.state
        status = self.state.status
        model = self.agenda.model
        alone = closed.stage.tier
        if alone:
            merged = closed.aggregator.merge()
            state.finishing[alone.name] = merged[slices.prefix(model, alone)]
        else:
            merged = closed.aggregator.merge(self._step)
            state.traces |= closed.traced
            state.weights = merged
            state.finishing = {}
            status.closing = 0
            self._add_history(closed)
        if self.budget and closed.terms and isinstance(closed.aggregator, DPFedAvg):
            self.budget.spent.clip = closed.aggregator.next_clip()
            if self.agenda.job.privacy.noise_on == "gateway":
                self.budget.charge(closed.terms, closed.assignments)
        if alone and not alone.norm_channels:
            self._make_usable(alone, self._as_kept(merged), status.rounds, None)
        elif not alone and self.agenda.wants_model(status.rounds):
            self.make_models()

    def make_models(self) -> None:
        """From the shared weights, for the tiers that need no norm statistics."""
        state = self.state
        model = self.agenda.model
        for tier in model.tiers if not state.status.personal else ():
            if not tier.norm_channels:
                weights = with_head(state.weights, model, tier, state.personal)
                self._make_usable(tier, self._as_kept(weights), state.status.rounds, None)

    def _add_own_scores(self, closed: Round) -> None:
        """A tier's score pools its devices' samples, of the groups whose task is that of the first."""
        status = self.state.status
        pooled = dict[str, tuple[Tally, Schema]]()
        for name, one in sorted(closed.accepted.items(), key=lambda item: (item[1].task.model != MAIN, item[0])):
            device = status.devices[name]
            tally = closed.found[name].tally
            device.model = one.task.tier
            device.own = tally.score(one.schema).brief()
            total, schema = pooled.get(one.task.tier, (Tally(), one.schema))
            is_alike = (schema.task, schema.outputs) == (one.schema.task, one.schema.outputs)
            pooled[one.task.tier] = total + (tally if is_alike else Tally()), schema
        for name, (tally, schema) in pooled.items():
            if tally.count:
                self._add_score(self.agenda.model.tier(name), tally.score(schema))

    def _step(self, change: Array, active: Mask) -> Array:
        self.traces.follow(change, active)
        return ServerOptimizer(self.agenda.job.server, self.state.moments)(change, active)

    def _own(self, tier: Tier) -> Floats:
        if tier.name in self.state.finishing:
            return self.state.finishing[tier.name]
        model = self.agenda.model
        return with_head(self.state.weights, model, tier, self.state.personal)[slices.prefix(model, tier)]

    def _add_history(self, closed: Round) -> None:
        status = self.state.status
        accepted = dict(sorted(closed.accepted.items()))
        status.rounds += 1
        for name in accepted:
            device = status.devices[name]
            device.updates = device.updates + 1
            device.trained = status.rounds
        for tier, influence in closed.aggregator.influence().items():
            known = status.tiers[tier]
            slowest = max((one.seconds for one in accepted.values() if one.task.tier == tier or one.site), default=0.0)
            known.influence = known.influence + influence
            known.seconds = (slowest + (known.seconds or slowest)) / 2
        losses = {name: loss for name in accepted if (loss := status.devices[name].loss) is not None}
        prices = [one.joules for one in closed.assignments.values() if not (closed.asynchronous and one.open)]
        status.add_entry(
            RoundStatus(
                round=status.rounds,
                seconds=status.seconds,
                bytes_up=status.bytes_up,
                bytes_down=status.bytes_down,
                joules=status.joules,
                battery_joules=status.battery_joules,
                priced=None if None in prices else sum(filter(None, prices)),
                loss=fmean(losses.values()) if losses else None,
                utility=sum(accepted[name].samples * loss for name, loss in losses.items()),
                values=status.traffic.values,
                accuracy=dict.fromkeys(status.tiers),
                rmse=dict.fromkeys(status.tiers),
                devices=list(accepted),
                tiers=[one.task.tier for one in accepted.values()],
            ),
            self.agenda.job.limits.history,
        )
        status.history[-1].forecast = forecast(status, self.agenda)
        self.state.unsaved.add(status.rounds)

    def _make_usable(self, tier: Tier, weights: Floats, version: int, norm: Floats | None) -> None:
        self.state.usable[tier.name] = usable = TierModel(weights[slices.prefix(self.agenda.model, tier)], norm)
        self.state.status.tiers[tier.name].version = version
        if self.evaluate:
            self._add_score(tier, self.evaluate(tier, usable))

    def _add_score(self, tier: Tier, score: Score) -> None:
        status = self.state.status
        name = tier.name
        version = status.tiers[name].version or status.rounds
        status.tiers[name].score = score
        status.scored_by = "gateway" if self.evaluate else "devices"
        status.tiers[name].scored = status.tiers[name].version
        for figures in (status, status.entry(version) or status):
            figures.accuracy[name] = score.accuracy
            figures.rmse[name] = score.rmse
        metric = Metric.of(self.agenda.job.metric, self.card.data, score)
        status.metric = metric.name
        names = class_names(self.card.data) if score.confusion else ()
        status.classes = names if len(names) == len(score.confusion or ()) else ()  # A group may have other classes.
        if not version:
            status.tiers[name].first_score = score
            return
        if (entry := status.entry(version)) and metric.name not in ("accuracy", "rmse"):
            entry.metric = entry.metric | {name: metric.value(score)}
        self.state.unsaved.add(version)
        if tier == self.agenda.model.tiers[0] and meets_target(score, self.agenda.job, self.card.data):
            status.reached = status.reached or version
