"""Norm clipping (Sun et al., 2019), with a bound that follows the fleet, so that no job has to be told one."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from math import inf, sqrt
from statistics import median

from tierfed.job import Job
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation import Update
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.waiting_update import WaitingUpdate
from tierfed_broker.state.records import RunRecord

FEWEST_CLIENTS = 3
"""The least number of clients whose median L2 norm can set a bound."""
FIRST_CLIENTS = 9
"""While there is no bound, updates wait until this number of clients has sent one."""
MOST_CLIENTS = 64
"""The number of clients whose latest L2 norms are remembered."""
FLOOR = 0.25
"""The usual L2 norm is taken to be at least this share of the greatest that it has been.

Once the others have converged, a device with new data is then still heard.
"""
GROSS = 2.0
"""An update of so many times the bound is a bad one."""
STEPS_POWER = 0.75
"""An update grows with the root of its steps if they are noise, and in proportion if they agree."""
GRADIENT_ROOM = 4.0
"""A gradient gets so many times the room of an update, since a class that is hard to fit has a far longer one."""

Ready = tuple[Update, Assignment]
"""An update that is within the bound and can be aggregated, with its task."""


class Clipping:
    """The norm clipping of one round's updates.

    While the gateway knows too few L2 norms, the first updates wait to be compared with each other.
    """

    def __init__(self, record: RunRecord, job: Job) -> None:
        self.excess: dict[str, float] = {}
        """For each update that was clipped, its L2 norm divided by the bound."""
        self._record = record
        self._job = job
        self._l2_norms: dict[str, float] = {}
        self._bound = self._bound_from(record.lengths) if job.limits.clip else inf
        self._waiting: list[tuple[WaitingUpdate, Assignment]] = []

    def take(self, update: Update, assignment: Assignment) -> Iterable[Ready]:
        """Take in an update, and return those that are now ready."""
        self._l2_norms[update.device] = self._l2_norm(update, assignment)
        if self._bound is not None:
            return [(self._clipped(update, self._bound), assignment)]
        self._waiting.append((WaitingUpdate(update), assignment))
        return self.release() if len(self._waiting) >= FIRST_CLIENTS else []

    def release(self) -> Iterator[Ready]:
        """Yield every waiting update, clipped. If there is no bound yet, the L2 norms known so far settle it."""
        if not self._bound:
            self._bound = self._bound_from(self._record.lengths | self._l2_norms) or inf
        while self._waiting:
            waiting, assignment = self._waiting.pop(0)
            yield self._clipped(waiting.decoded(), self._bound), assignment

    def remember(self) -> None:
        """Save the round's L2 norms, once it is merged. Each device counts once toward what is usual."""
        record = self._record
        earlier = [(name, norm) for name, norm in record.lengths.items() if name not in self._l2_norms]
        oldest_first = earlier + sorted(self._l2_norms.items())
        record.lengths = dict(oldest_first[-MOST_CLIENTS:])
        if len(record.lengths) >= FEWEST_CLIENTS:
            record.longest_usual = max(record.longest_usual, median(record.lengths.values()))

    def is_bad(self, device: str) -> bool:
        """Say whether a device's update was so long that it counts toward quarantine."""
        return self.excess.get(device, 0.0) >= GROSS

    def _clipped(self, update: Update, bound: float) -> Update:
        excess = self._l2_norms[update.device] / bound
        if excess <= 1:
            return update
        self.excess[update.device] = excess
        self._l2_norms[update.device] = bound
        return replace(update, change=update.change.with_values(self._cut(update)))

    def _cut(self, update: Update) -> Floats:
        """Return what is used of an update that is beyond the bound."""
        return update.change.values / self.excess[update.device]

    def _bound_from(self, l2_norms: Mapping[str, float]) -> float | None:
        """Return the bound that these L2 norms give, or None if they are too few or would give zero."""
        if len(l2_norms) < FEWEST_CLIENTS:
            return None
        usual = max(median(l2_norms.values()), FLOOR * self._record.longest_usual)
        bound = self._job.limits.clip * usual
        return bound or None

    def _l2_norm(self, update: Update, assignment: Assignment) -> float:
        """Return an update's L2 norm for a unit of planned work.

        A fall in the learning rate is not divided out, since error feedback carries changes from before it fell.
        """
        task = assignment.task
        train = self._job.train
        if train.optimizer == "adam":  # Each weight moves by up to the rate, so a wider tier has a longer update.
            rate = max(task.lr, train.lr) * sqrt(assignment.member.plan.tier.parameters)
        else:
            rate = max(task.lr / (1 - task.momentum), train.lr / (1 - train.momentum))
        return float(update.change.magnitude / (rate * max(1, assignment.steps) ** STEPS_POWER))


class GradientClipping(Clipping):
    """Clips single gradients by those of the same round, since their size changes with each solved head."""

    def remember(self) -> None:
        """Keep nothing for the next round."""

    def is_bad(self, device: str) -> bool:
        """The one machine with a fault may have all that is left to learn, while the others' gradients vanish."""
        devices = self._record.devices
        others = {label for name in self._record.probed if name != device for label in devices[name].classes}
        return super().is_bad(device) and others.issuperset(devices[device].classes)

    def _cut(self, update: Update) -> Floats:
        """Drop a bad gradient. Even at the bound it would outweigh the others, which mostly cancel."""
        return 0 * update.change.values if self.is_bad(update.device) else super()._cut(update)

    def _bound_from(self, l2_norms: Mapping[str, float]) -> float | None:
        """Go by the second longest. A device with a rare class balances all the others, so a median is too low."""
        own = sorted(norm for norm in self._l2_norms.values() if norm)
        return GRADIENT_ROOM * self._job.limits.clip * own[-2] if len(own) >= FEWEST_CLIENTS else None

    def _l2_norm(self, update: Update, assignment: Assignment) -> float:
        return update.change.magnitude
