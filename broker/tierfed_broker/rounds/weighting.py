"""An update's weight in the average. What a device says of its own work counts only up to what it was asked for."""

from dataclasses import replace

from tierfed.job import Job
from tierfed.protocol.messages import Task
from tierfed.training.batches import count_steps
from tierfed_broker.aggregation import Update
from tierfed_broker.rounds.assignment import Assignment

MOST_GROWTH = 2
"""A device's samples may have grown by this factor since the report on which its task was planned."""
MOST_MAGNIFIED = 10
"""The most that FedNova scales an update up. It would otherwise blow up the noise of a device that took one step."""


def weighed(update: Update, assignment: Assignment, job: Job, rule: str, longest: float) -> Update:
    """Return the update with the weight that this rule of `round.weighting` gives it.

    `longest` is the greatest `reach` that was planned in the round.
    """
    task = assignment.task
    result = assignment.result
    assert result
    samples = min(result.samples, MOST_GROWTH * assignment.samples)
    steps = min(result.steps, count_steps(samples, task.batch, task.epochs, task.steps))
    counted = min(samples, assignment.counted)
    if rule == "equal":
        return replace(update, weight=1.0)
    if rule == "score":  # Never quite zero, so that a cohort of the lowest scorers counts equally.
        return replace(update, weight=max(assignment.member.score, job.score.floor, 1e-9))
    if rule == "work":  # HeteroFA. Under fixed epochs steps grow with the samples, so it takes their share.
        return replace(update, weight=counted * assignment.work * min(1.0, steps / assignment.steps))
    if rule == "fednova" and longest > 0:
        own = max(reach(task, steps), longest / MOST_MAGNIFIED)
        effective = own
        if task.proximal and not task.momentum:
            effective = max(task.lr * steps, own)
        return replace(update, weight=counted, scale=longest / own, stretch=effective / longest)
    return replace(update, weight=counted)


def reach(task: Task, steps: int) -> float:
    """Return how far so many steps go on a constant gradient of 1: FedNova's `a` (Wang et al., 2020), times `lr`."""
    if task.optimizer == "adam":
        return task.lr * steps
    rho = task.momentum
    if rho:
        return task.lr * (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
    pull = task.lr * task.proximal
    if 0 < pull < 1:
        return task.lr * (1 - (1 - pull) ** steps) / pull
    return task.lr * steps
