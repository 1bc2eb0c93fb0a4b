"""Where differential privacy meets the round: who can still pay, what tasks add, and when the budget is charged."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from tierfed.protocol.messages import Hello, Task
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation import Aggregator
from tierfed_broker.methods.dp.budget import Budget, DPRoundParams
from tierfed_broker.methods.dp.dp_fedavg import DPFedAvg
from tierfed_broker.methods.method import Admission, Method, Outcome, Save
from tierfed_broker.rounds.assignment import Assignment
from tierfed_broker.rounds.context import RunContext
from tierfed_broker.rounds.round import Round
from tierfed_broker.rounds.stage import Stage
from tierfed_broker.selection.candidate import Candidate, Demand, Ineligible
from tierfed_broker.state.records import DeviceRecord

SPENT = Ineligible("its privacy budget is spent", lasting=True)


class DifferentialPrivacy(Method):
    """DP-FedAvg, with the noise on the gateway or on each device."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._budget = Budget(context.record, context.job)
        self._devices_add_noise = context.job.privacy.noise_on == "device"
        self._params: DPRoundParams | None = None
        """Those of the open round, if it is one of the job's rounds."""
        self._aggregator: DPFedAvg | None = None

    def greet(self, hello: Hello) -> Hello:
        """Announce the noise that devices add. The gateway's own is left out, since no device can check it."""
        privacy = self._context.job.privacy
        if not self._devices_add_noise:
            return hello
        return replace(hello, epsilon=privacy.epsilon, delta=privacy.delta, noise=privacy.noise or 0.0)

    def objection(self, name: str, device: DeviceRecord, demand: Demand) -> Ineligible | None:
        if self._devices_add_noise and not device.report.knows("noise"):
            return Ineligible("its client cannot add noise", lasting=True)
        return None

    def admit(self, stage: Stage, admission: Admission) -> Admission:
        if not (stage.is_numbered and admission.candidates):
            return admission
        able = self._budget.within_budget(admission.candidates)
        spent = {candidate.device for candidate in admission.candidates} - {candidate.device for candidate in able}
        if self._budget.spent.exhausted:
            self._context.tier_models.make_from_shared()
        return dataclasses.replace(
            admission,
            candidates=able,
            turned_away=admission.turned_away | dict.fromkeys(spent, SPENT),
            sampling_rate=self._budget.rate(len(able)) if able else None,
        )

    def prepare(self, stage: Stage, candidates: Sequence[Candidate], cohort: Sequence[Candidate]) -> None:
        self._params = self._budget.round_params(candidates, cohort) if stage.is_numbered else None

    def aggregator(self, stage: Stage, weights: Floats, sent: Floats) -> Aggregator | None:
        context = self._context
        self._aggregator = DPFedAvg(context.model, weights, sent, context.job, self._params) if self._params else None
        return self._aggregator

    def quorum(self, round: Round, quorum: int) -> int:
        """Under Poisson sampling a round is merged whoever answers, or its failing would tell who was drawn."""
        return 0 if self._context.job.round.selection == "poisson" else quorum

    def configure(self, round: Round, assignments: Sequence[Assignment]) -> None:
        for assignment in assignments:
            task = replace(assignment.task, classes=False) if not assignment.task.masked else assignment.task
            assignment.task = self._with_clipping(task, self._params) if self._params else task

    def opened(self, round: Round) -> Sequence[Save]:
        """Charge for noise that devices add. It is spent once they upload, even if the round then fails."""
        if not (self._params and self._devices_add_noise):
            return ()
        self._budget.charge(self._params, round.assignments)
        return [Save()]

    def closed(self, round: Round, outcome: Outcome) -> None:
        """Adapt the clipping bound, and charge for the gateway's noise, which is spent only with a new model."""
        if outcome != "committed" or not (self._params and self._aggregator):
            return
        self._budget.spent.clip = self._aggregator.next_clip()
        if not self._devices_add_noise:
            self._budget.charge(self._params, round.assignments)

    def _with_clipping(self, task: Task, params: DPRoundParams) -> Task:
        task = replace(task, quiet=True)
        if self._devices_add_noise:
            return replace(task, bound=params.clip, noise=params.update_noise, count_noise=params.count_noise)
        return replace(task, bound=params.clip) if task.masked else task  # The gateway cannot clip a masked update.
