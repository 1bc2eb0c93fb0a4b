"""The rounds, time and energy that a job still needs, from its recent rounds."""

from collections.abc import Sequence
from math import ceil, exp, log
from statistics import fmean, linear_regression

from tierfed_broker.stages.plan import Agenda
from tierfed_broker.status import Forecast, RoundStatus, Status

RECENT = 20
FEWEST_SCORES = 4


def forecast(status: Status, agenda: Agenda) -> Forecast | None:
    """A closing stage takes as long as its tier's tasks, and costs a round's energy, scaled by its operations."""
    if not (recent := status.history[-RECENT:]) or status.parent:
        return None
    job = agenda.job
    model = agenda.model
    before = status.history[-RECENT - 1].seconds if status.rounds > RECENT else 0.0
    seconds = (recent[-1].seconds - before) / len(recent)
    rounds = 0 if agenda.rounds_are_over(status) else status.rounds_planned - status.rounds
    if job.target and rounds:
        rounds = min(rounds, rounds_to(job.target, status.history, model.tiers[0].name) or rounds)
    stages = agenda.closing(status.rounds + rounds)[0 if rounds else status.closing :]
    usual = fmean([model.tier(name).train_operations for one in recent for name in one.tiers] or [0]) or 1.0
    closing_rounds = closing_seconds = 0.0
    for stage in stages:
        assert stage.tier
        operations = stage.tier.train_operations if stage.kind == "train" else stage.tier.infer_operations
        closing_rounds += operations / usual
        closing_seconds += (status.tiers[stage.tier.name].seconds or seconds) * operations / stage.tier.train_operations
    prices = [one.priced for one in recent if one.priced is not None]
    return Forecast(
        rounds=rounds,
        seconds=seconds * rounds + closing_seconds,
        joules=fmean(prices) * (rounds + closing_rounds) if prices else None,
    )


def rounds_to(target: float, history: Sequence[RoundStatus], tier: str) -> int | None:
    """Fits a power law to the error of the later scores. None while that does not lead to the target."""
    scored = [(one.round, accuracy) for one in history if (accuracy := one.merit(tier)) is not None]
    points = [(log(round), log(max(1 - accuracy, 1e-6))) for round, accuracy in scored[len(scored) // 4 :]]
    if len(points) < FEWEST_SCORES or target >= 1:
        return None
    slope, intercept = linear_regression([x for x, _ in points], [y for _, y in points])
    if slope >= 0:
        return None
    return max(1, ceil(exp(min(20, (log(1 - target) - intercept) / slope))) - history[-1].round)
