"""Training all of a run's baselines, and scoring them and the fleet's own models on the same samples."""

import logging
from collections.abc import Mapping
from statistics import fmean

from tierfed.bundle import Bundle
from tierfed.card import MAIN
from tierfed.data import Dataset
from tierfed.errors import RunError
from tierfed.scoring import Score
from tierfed.scoring.metric import Metric
from tierfed_broker.models.evaluation import Evaluator
from tierfed_broker.state.gateway_state import GatewayState
from tierfed_emulator.baselines.jobs import baseline_job, pooled_steps
from tierfed_emulator.baselines.results import Alone, Baselines, TierBaselines
from tierfed_emulator.baselines.samples import Samples
from tierfed_emulator.baselines.training import train_by_itself
from tierfed_emulator.holdings import devices_by_tier, sample_of

MOST_ALONE = 20
"""The most devices that are trained alone, which bounds the cost for a large fleet."""
POOLED = "pooled"
log = logging.getLogger(__name__)


def measure_baselines(bundle: Bundle, fleet: GatewayState, samples: Samples) -> Baselines:
    """Set the models of a fleet that has finished between its devices alone and its pooled data."""
    job = bundle.job
    model = bundle.card.models[MAIN]
    evaluate = Evaluator(bundle, samples.scoring)
    rounds = max(1, fleet.record.rounds)
    steps = pooled_steps(job, fleet.record, {name: len(rows) for name, rows in samples.rows.items()})
    sampled = sample_of(devices_by_tier(bundle, fleet.record, list(samples.rows)), MOST_ALONE, job.seed)
    unscored = {}

    def train_and_score(title: str, name: str, tier: str, data: Dataset, steps: int | None = None) -> Score:
        try:
            trained = train_by_itself(bundle, baseline_job(job, tier, rounds, steps), name, tier, data)
        except RunError as error:
            unscored[title] = str(error)
            return Score()
        score = evaluate(model.tier(tier), trained)
        if score == Score():
            unscored[title] = "its outputs are not finite"
        return score

    pooled_data = Dataset.join(samples.training(name) for name in samples.rows)
    pooled = {}
    for tier in fleet.record.tiers:
        log.info("Training %s on the pooled data", tier)
        pooled[tier] = train_and_score(f"{tier} on the pooled data", POOLED, tier, pooled_data, steps)
    alone = {}
    for number, (name, tier) in enumerate(sampled.items(), 1):
        log.info("Training %s alone, %d of %d", name, number, len(sampled))
        alone[name] = train_and_score(f"{name} alone", name, tier, samples.training(name))
    # The fleet is scored again, since its devices scored a wide tier only on the samples of the wide ones.
    federated = {tier: evaluate(model.tier(tier), usable) for tier, usable in fleet.as_written().usable.items()}

    scores = (*federated.values(), *pooled.values(), *alone.values())
    metric = Metric.of(job.metric, bundle.card.data, next((score for score in scores if score != Score()), Score()))
    tiers = {
        tier: TierBaselines(
            alone=_summarise({name: score for name, score in alone.items() if sampled[name] == tier}, metric),
            fleet=metric.value(federated.get(tier, Score())),
            pooled=metric.value(pooled[tier]),
        )
        for tier in fleet.record.tiers
    }
    return Baselines(
        metric=metric.name,
        scored_on="test" if samples.is_test_data else "held-out",
        samples=len(samples.scoring),
        rounds=rounds,
        pooled_steps=steps,
        devices=len(samples.rows),
        sampled=len(sampled),
        unscored=unscored,
        tiers=tiers,
    )


def _summarise(scores: Mapping[str, Score], metric: Metric) -> Alone | None:
    """Give the mean and the range of some devices' scores, or None if none of them has one."""
    values = {name: value for name, score in scores.items() if (value := metric.value(score)) is not None}
    if not values:
        return None
    return Alone(mean=fmean(values.values()), min=min(values.values()), max=max(values.values()), devices=values)
